"""The options of every estimator, declared and checked once for both Python calls and spec files."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from typing import Any

from tdstream.errors import SpecError
from tdstream.features.arguments import number, numbers, positive, whole

MOST_ACTIONS = 4096
MOST_SIGNALS = 4096
UPDATES = ("step", "episode", "true_online")

Check = Callable[[str, Any], Any]


def _option(check: Check, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"check": check})


def _one_of(choices: Collection[Any]) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise SpecError(
                f"{name}: expected one of {', '.join(str(each).lower() for each in choices)}, got {value!r}"
            )
        return value

    return check


@dataclass(frozen=True)
class Options:
    """An estimator lists those that it takes. Where the default is None, that leaves the choice to the estimator."""

    gamma: float = _option(partial(number, high=1))
    lam: float = _option(partial(number, high=1), 0.0)
    ridge: float | None = _option(number, None)
    half_life: float | None = _option(partial(number, low=1), None)
    intervals: bool | None = _option(_one_of((True, False)), None)
    lanes: int | None = _option(whole, None)
    step: float | None = _option(positive, None)
    step_decay: float | None = _option(positive, None)
    update: str = _option(_one_of(UPDATES), "step")
    initial: tuple[float, ...] | None = _option(lambda name, value: tuple(numbers(name, value).ravel().tolist()), None)
    policy: Any = field(default=None, metadata={"check": lambda _, value: value})  # `TargetPolicy` checks it
    autoresets: bool = _option(_one_of((True, False)), True)
    # It changes no sums, so models that differ in it still add.
    censored: bool | None = field(default=None, compare=False, metadata={"check": _one_of((True, False))})
    iterations: int = _option(partial(whole, most=100_000), 100)
    samples: int | None = _option(partial(whole, most=2**62), None)

    def __post_init__(self) -> None:
        for option in fields(self):
            if (value := getattr(self, option.name)) is not None or option.default is not None:
                object.__setattr__(self, option.name, option.metadata["check"](key_of(option.name), value))
        if self.step_decay is not None and self.step is None:
            raise SpecError("step_decay: it needs a `step` to decay from")

    @staticmethod
    def of(algorithm: str, takes: Collection[str], given: Mapping[str, Any]) -> Options:
        """An option that the algorithm does not take is refused, unless it has its default."""
        defaults = {option.name: option.default for option in fields(Options)}
        for name, value in given.items():
            if name not in defaults:
                raise SpecError(f"{name}: unknown key; {algorithm} takes {', '.join(map(key_of, takes))}")
            if name not in ("gamma", *takes) and (
                value is not None if defaults[name] is None else value != defaults[name]
            ):
                raise SpecError(f"{key_of(name)}: it does not apply to {algorithm}")
        return Options(**given)


def key_of(name: str) -> str:
    """An option's name in a spec and in messages."""
    return "lambda" if name == "lam" else name
