"""The `[columns]` table of a spec: how the rows of a file become transitions."""

from datetime import date, datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from zoneinfo import available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    create_model,
    field_validator,
    model_validator,
)

from tdstream.data.columns import COLUMNS

# The parts that a file's column can play, with their types: a transition's columns, and three that only files have.
ROLES: dict[str, str] = {name: column.type for name, column in COLUMNS.items()}
ROLES |= {"done": "flag", "start": "flag", "time": "time"}
SKIP, ABOVE = "skip", "above"


def _listed(names: Any) -> Any:
    return [names] if isinstance(names, str) else names


def _plural(unit: Any) -> Any:
    return unit.strip().lower().removesuffix("s") + "s" if isinstance(unit, str) else unit


def _spelled(moment: Any) -> Any:
    """TOML dates become text, so that a spec is the same after a trip through JSON."""
    return moment.isoformat() if isinstance(moment, date | datetime) else moment


def _text_codec(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"expected an encoding such as utf-8, utf-16 or cp1252, got {name!r:.60}") from None
    return name


def _zone(zone: float | str) -> float | str:
    if not (zone in available_timezones() - {"localtime"} if isinstance(zone, str) else abs(zone) <= 24):
        raise ValueError(f"expected hours from -24 to 24, or a zone such as Europe/Berlin, got {zone!r:.60}")
    return zone


Names = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
States = Annotated[
    list[int | float | str | list[float] | dict[str, Any]], BeforeValidator(_listed), Field(min_length=1)
]
TimeUnit = Annotated[
    Literal["milliseconds", "seconds", "minutes", "hours", "days", "weeks", "months", "years"],
    BeforeValidator(_plural),
]


class Silence(BaseModel):
    """Time without rows is experience too: after each `every` units of it, a trajectory enters the next of `states`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    every: float = Field(gt=0)
    states: States
    until: Annotated[float | str | None, BeforeValidator(_spelled)] = None


def _role_key(kind: str) -> Any:
    """A key names its column, or is false to have none. A reward may also be a constant."""
    several = kind in ("state", "reward", "label")
    expected = "a column's name" + ", a list of names" * several + ", a number" * (kind == "reward") + " or false"

    def checked(value: Any) -> Any:
        if value is None or value is False or (kind == "reward" and type(value) in (int, float)):
            return value
        if kind == "time" and isinstance(value, list) and list(map(type, value)) == [str, str]:
            return value  # a date, and a time of day
        names = value if several and isinstance(value, list | tuple) else [value]
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"expected {expected}, got {value!r:.60}")
        return names if several else value

    return Annotated[StrictBool | float | str | list[str] | None, BeforeValidator(checked)], None


if TYPE_CHECKING:

    class _RoleKeys(BaseModel):
        def __getattr__(self, role: str) -> Any: ...

else:
    _RoleKeys = create_model("_RoleKeys", **{role: _role_key(kind) for role, kind in ROLES.items()})


class ColumnMapping(_RoleKeys):
    """Which column holds what, with a key for each of `ROLES`, and what a file cannot say about itself.

    Every default is None, so that a stored spec holds only the keys that were given.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    ignore: Names | None = None

    time_unit: TimeUnit | None = None
    time_order: Literal["sort", "newest_first", "restarts"] | None = None
    file_order: Literal["ascending", "descending", "listed"] | None = None
    time_limit: int | None = Field(default=None, gt=0, strict=True)
    last_row: Literal["terminated", "truncated"] | None = None
    state_by_count: States | None = None
    silence: Silence | None = None

    blank: dict[str, int | float | str] | None = None
    missing: Annotated[list[str], BeforeValidator(_listed)] | None = None
    padding: Literal["skip", "real"] | None = None
    placeholder_dates: Literal["skip", "real"] | None = None
    time_format: str | None = None
    time_zones: dict[str, Annotated[float | str, AfterValidator(_zone)]] | None = None
    decimal: Literal[".", ","] | None = None
    likely_decimal: Literal[".", ","] | None = None
    similar_labels: Literal["same", "different"] | None = None

    header: Names | None = None
    separator: str | None = Field(default=None, pattern=r"^[\t -~]$")
    quoting: Literal["doubled", "backslash", "none"] | None = None
    encoding: Annotated[str, AfterValidator(_text_codec)] | None = None
    table: str | None = None
    environments: int | None = Field(default=None, gt=0, strict=True)

    def named(self) -> dict[str, list[str]]:
        """The column names that are given, by role."""
        return {role: _listed(names) for role in ROLES if isinstance(names := getattr(self, role), str | list)}

    def switched_off(self) -> set[str]:
        """The roles that no column may take."""
        return {role for role in ROLES if isinstance(getattr(self, role), bool | float)}

    def skips(self, role: str) -> bool:
        """Whether a blank in this role leaves its row or its step out."""
        return (self.blank or {}).get(role) == SKIP

    @field_validator("blank")
    @classmethod
    def _meaningful(cls, blank: dict[str, Any] | None) -> dict[str, Any] | None:
        roles = [role for role, kind in ROLES.items() if kind != "flag" and role != "next_state"]
        for role, meaning in (blank or {}).items():
            if role not in roles:
                raise ValueError(f"{role} is not one of {', '.join(roles)}")
            if ROLES[role] in ("label", "time"):
                if meaning not in (SKIP, ABOVE):
                    raise ValueError(
                        f'a row with no {role} can only be left out, with "{SKIP}", or take that "{ABOVE}"'
                    )
            elif meaning != SKIP and isinstance(meaning, str) and ROLES[role] != "state":
                raise ValueError(f'expected a number or "{SKIP}" for {role}, got {meaning!r:.60}')
        return blank

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.time and (self.time_unit or self.time_format or self.time_zones):
            raise ValueError("time_unit, time_format and time_zones describe the time column: name it with time")
        if any(isinstance(zone, str) and name.upper() != "LOCAL" for name, zone in (self.time_zones or {}).items()):
            raise ValueError("in time_zones, only LOCAL takes a zone's name: give the others in hours ahead of UTC")
        if self.time_unit and self.duration:
            raise ValueError("time_unit takes durations from time, and duration from a column: give one of them")
        if self.silence and not self.time_unit:
            raise ValueError("silence is measured in time: give time and time_unit")
        if self.silence and (self.next_state or self.action):
            raise ValueError("silence adds rows of its own, so it cannot be used with next_state or action")
        if self.silence and self.last_row == "terminated":
            raise ValueError("silence goes on after a trajectory's last row, so last_row cannot end it there")
        if self.state_by_count and (self.state or self.next_state):
            raise ValueError(
                "state_by_count is for a log with no states, so it cannot be used with state or next_state"
            )
        return self
