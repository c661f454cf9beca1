"""The columns of a transition. This one table drives checking, buffering, the wire, files and HTTP."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tdstream.data.numbers import LARGEST

ColumnType = Literal["state", "reward", "flag", "label", "choice", "number"]


@dataclass(frozen=True)
class Column:
    """Code that handles columns branches on `type`, so a new column of a known type needs only its entry.

    `default` is what an absent column stands for. A "number" must lie between 0 and `largest`.
    """

    name: str
    type: ColumnType
    meaning: str
    default: bool | int | float | None = None
    largest: float = LARGEST


# The order is that of positional arguments, so new columns go last.
COLUMNS = {
    column.name: column
    for column in (
        Column("state", "state", "The state that the step starts from"),
        Column("reward", "reward", "The reward for the step, or one for each signal"),
        Column("next_state", "state", "The state that the step leads to; ignored after a termination"),
        Column("terminated", "flag", "The episode ended, and nothing follows", default=False),
        Column("truncated", "flag", "The episode was cut off, and the next state still has a value", default=False),
        Column("trajectory", "label", "The lane that the row belongs to", default=0),
        Column("action", "choice", "The action taken, counted from 0"),
        Column("duration", "number", "How long the step took: the next state is discounted by γ^duration", default=1.0),
        Column("ratio", "number", "The importance ratio π(a|s) / μ(a|s)", default=1.0, largest=1e12),
        Column("weight", "number", "How many copies of itself the row counts as", default=1.0, largest=1e12),
    )
}
# A batch always holds the first four. It holds None for any of the others that it was not given.
OPTIONAL = tuple(COLUMNS.values())[4:]
# Entries and exports with only these are written as format 1, which 0.1 can still read.
FORMAT_1_COLUMNS = frozenset(list(COLUMNS)[:9])
