"""The `[columns]` table of a spec: how the rows of a file become transitions."""

from datetime import date, datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from tdstream.data.columns import COLUMNS

# The parts that a file's column can play, with their types: a transition's columns, and two that only files have.
ROLES: dict[str, str] = {name: column.type for name, column in COLUMNS.items()} | {"start": "flag", "time": "time"}
SECONDS = {"milliseconds": 0.001, "seconds": 1, "minutes": 60, "hours": 3_600, "days": 86_400, "weeks": 604_800}


def _listed(names: Any) -> Any:
    return [names] if isinstance(names, str) else names


def _plural(unit: Any) -> Any:
    return unit.strip().lower().removesuffix("s") + "s" if isinstance(unit, str) else unit


def _spelled(moment: Any) -> Any:
    """TOML dates become text, so that a spec is the same after a trip through JSON."""
    return moment.isoformat() if isinstance(moment, date | datetime) else moment


Names = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
States = Annotated[list[int | float | str | list[float]], BeforeValidator(_listed), Field(min_length=1)]
TimeUnit = Annotated[
    Literal["milliseconds", "seconds", "minutes", "hours", "days", "weeks"],
    BeforeValidator(_plural),
]


class Silence(BaseModel):
    """Time without rows is experience too: after each `every` units of it, a trajectory enters the next of `states`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    every: float = Field(gt=0)
    states: States
    until: Annotated[float | str | None, BeforeValidator(_spelled)] = None


_NAMING: dict[str, Any] = {"state": Names, "reward": Names, "label": Names}  # any other type is one column
if TYPE_CHECKING:

    class _RoleKeys(BaseModel):
        def __getattr__(self, role: str) -> Any: ...

else:
    _RoleKeys = create_model(
        "_RoleKeys", **{role: (_NAMING.get(kind, str) | None, None) for role, kind in ROLES.items()}
    )


class ColumnMapping(_RoleKeys):
    """Which column holds what, with a key for each of `ROLES`, and what a file cannot say about itself."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    time_unit: TimeUnit | None = None
    time_limit: int | None = Field(default=None, gt=0, strict=True)
    state_by_count: States | None = None
    silence: Silence | None = None

    header: Names | None = None
    time_format: str | None = None
    decimal: Literal[".", ","] | None = None
    similar_labels: Literal["same", "different"] | None = None

    def named(self) -> dict[str, list[str]]:
        """The column names that are given, by role."""
        return {role: _listed(names) for role in ROLES if (names := getattr(self, role))}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.time is None and (self.time_unit or self.time_format):
            raise ValueError("time_unit and time_format describe the time column: name it with time")
        if self.time_unit and self.duration:
            raise ValueError("time_unit takes durations from time, and duration from a column: give one of them")
        if self.silence and not self.time_unit:
            raise ValueError("silence is measured in time: give time and time_unit")
        if self.silence and (self.next_state or self.action):
            raise ValueError("silence adds rows of its own, so it cannot be used with next_state or action")
        if self.state_by_count and (self.state or self.next_state):
            raise ValueError(
                "state_by_count is for a log with no states, so it cannot be used with state or next_state"
            )
        return self
