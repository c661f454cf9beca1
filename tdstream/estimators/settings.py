"""The settings of each algorithm, checked once for both Python calls and spec files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tdstream.errors import SpecError
from tdstream.features.arguments import number, positive, whole

UPDATES = ("step", "episode", "true_online")
MOST_ACTIONS = 4096
MOST_SIGNALS = 4096
DEFAULT_LANES = 32_768


@dataclass(frozen=True)
class Settings:
    gamma: float
    lam: float = 0.0
    ridge: float = 0.0
    half_life: float | None = None
    intervals: bool | None = None
    lanes: int | None = None
    step: float | None = None
    step_decay: float | None = None
    update: str = "step"
    iterations: int = 100

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "gamma": number("gamma", self.gamma, 0, 1),
            "lam": number("lambda", self.lam, 0, 1),
            "ridge": number("ridge", self.ridge),
            "half_life": None if self.half_life is None else number("half_life", self.half_life, 1),
            "lanes": None if self.lanes is None else whole("lanes", self.lanes),
            "step": None if self.step is None else positive("step", self.step),
            "step_decay": None if self.step_decay is None else positive("step_decay", self.step_decay),
            "iterations": whole("iterations", self.iterations, most=100_000),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.update not in UPDATES:
            raise SpecError(f"update: expected one of {', '.join(UPDATES)}, got {self.update!r}")
        if self.step_decay is not None and self.step is None:
            raise SpecError("step_decay: it needs a `step` to decay from")
