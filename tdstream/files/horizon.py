"""Keeps the edge of a log from overstating how often episodes end.

A row that needs its successor makes no step if it is cut off, while a terminated row always makes one. Where no row
could have been seen to go on, only endings would count. So none does.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.episodes import Ends
from tdstream.files.questions import cure_for_flagged_cuts, may_be_period
from tdstream.files.roles import Header, Roles
from tdstream.files.rows import NamedArrays, count
from tdstream.files.spill import Spool
from tdstream.mapping import ColumnMapping

_TELLING_CUTS = 10
_TELLING_ENDINGS = 10  # with fewer, the chance of ending is barely known, and each one matters
_TOLERATED = 0.02  # by how much of itself the chance of ending may be overstated
_MOST_ENDINGS_A_CUT = 4  # where nearly all terminate, that is the episodes' own end and not the log's


@dataclass(frozen=True)
class Horizon:
    """`limits` has the last `time`, and the last `step` of an episode, from which a row can be seen to go on.

    `stray_cuts` counts the rows that are cut off within them, and `steps` the rows that make a step.
    """

    limits: dict[str, float]
    steps: int = 0
    stray_cuts: int = 0

    def is_past(self, rows: NamedArrays) -> Array:
        past = np.zeros(count(rows), bool)
        for clock, limit in self.limits.items():
            past |= rows[clock] > limit
        return past


def find_horizon(chunks: Iterable[Ends]) -> Horizon:
    """Episodes' steps need to be counted only if they may be cut before the log stops, as by a time limit."""
    latest, length = dict[str, float](), 0

    def ends() -> Iterator[NamedArrays]:
        nonlocal length
        for rows, _, found in chunks:
            if "time" in rows:
                going_on = ~(rows["terminated"] | rows["truncated"])
                latest["time"] = float(rows["time"].max(where=going_on, initial=latest.get("time", -np.inf)))
            if "step" in found:
                latest["step"] = max(latest.get("step", 0), float(found["step"].max(initial=0) - 1))
            length += count(rows)
            yield found

    with Spool(ends()) as spool:
        if sum(np.count_nonzero(rows["terminated"]) for rows in spool.chunks(["terminated"])) < _TELLING_ENDINGS:
            latest.pop("step", None)  # no later log gives back what this limit holds back
        horizon = Horizon({clock: limit for clock, limit in latest.items() if _is_edge(spool, clock, limit)})
        unused = stray = 0
        for rows in spool:
            past = horizon.is_past(rows)
            unused += int(np.count_nonzero(rows["truncated"] | past))
            stray += int(np.count_nonzero(rows["truncated"] & ~past))
    return Horizon(horizon.limits, length - unused, stray)


def _is_edge(ends: Iterable[NamedArrays], clock: str, limit: float) -> bool:
    cuts = endings = 0
    for rows in ends:
        past = rows[clock] > limit
        # An open episode may yet grow, so its length is no limit.
        cuts += int(np.count_nonzero(past & rows["truncated"] & ~(rows["open"] & (clock == "step"))))
        endings += int(np.count_nonzero(past & rows["terminated"]))
    return cuts >= _TELLING_CUTS and cuts * _MOST_ENDINGS_A_CUT >= endings


def held_back(rows: NamedArrays, held: Array) -> NamedArrays:
    """An ending past the horizon is cut like the rows beside it. It stays `open`, since a longer log may show it."""
    if not len(held):
        return rows
    flags = {name: rows[name].copy() for name in ("terminated", "truncated", "open")}
    flags["terminated"][held], flags["truncated"][held], flags["open"][held] = False, True, rows["last"][held]
    return rows | flags


def are_material(cuts: int, steps: int) -> bool:
    return cuts >= _TELLING_CUTS and cuts > _TOLERATED * steps


class StrayCuts:
    """Rows that are cut off within the horizon. Nothing shows which endings would have been cut in their place.

    That does no harm if such rows are only observations, which their rewards show by being blank, or all zero.
    """

    def __init__(self, header: Header, roles: Roles) -> None:
        self._header, self._roles = header, roles
        self._cuts = self._paid_cuts = self._going_on = self._paid_going_on = 0
        self._example: int | None = None

    def note(self, rows: NamedArrays, cut: Array) -> None:
        """`cut` has their places."""
        rewards = rows["reward"].reshape(count(rows), -1 if count(rows) else 1)
        cut = cut[~np.isnan(rewards[cut]).all(axis=1)]
        going_on, paid = ~(rows["terminated"] | rows["truncated"]), np.asarray(rewards.any(axis=1))
        self._cuts += len(cut)
        self._paid_cuts += int(np.count_nonzero(paid[cut]))
        self._going_on += int(np.count_nonzero(going_on))
        self._paid_going_on += int(np.count_nonzero(going_on & paid))
        if self._example is None and len(cut):
            self._example = int(rows["row"][cut[0]])

    def finish(self, steps: int, endings: int, columns: ColumnMapping) -> None:
        are_observations = not self._paid_cuts and self._cuts * self._paid_going_on > 5 * self._going_on
        if endings < _TELLING_ENDINGS or are_observations or not are_material(self._cuts, steps):
            return
        cure = cure_for_flagged_cuts(columns) or (
            f'{self._cure()}; or give the log columns for the next state; or add last_row = "truncated" if such rows'
            " are only observations, at which nothing could have ended"
        )
        raise InputError(
            f"{self._cuts:,} rows such as this have no next row, so they make no step, while every terminated row makes"
            f" one. That overstates the chance of ending by about {self._cuts / steps:.0%}. {cure}",
            row=self._example,
        )

    def _cure(self) -> str:
        taken = {name for role, names in self._roles.items() if role != "state" for name in names}
        period = next((name for name in self._header.names if name not in taken and may_be_period(name)), None)
        if "time" in self._roles:
            return (
                f"They lie throughout {self._roles['time'][0]}: give [columns] a time by which the log stops for all at"
                f" once{f', such as {period}' if period else ''}, or add [columns.silence] if rows come at uneven times"
            )
        which = "if it is" if period else "naming"
        return f'Add time = "{period or "..."}" to [columns], {which} the date or period by which the log stops'
