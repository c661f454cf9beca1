"""Who has sent what, and which writer, period or single row is out of line with the rest. Nothing is dropped for it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from tdstream.data.numbers import LARGEST
from tdstream.service.entries.census import EXTREMES, FAR, HOUR_MS, RARE, Census, Extreme, Tally
from tdstream.service.entries.decoder import MINUTE_MS
from tdstream.service.entries.outliers import merged, moments, out_of_line, signals_of, writers_of
from tdstream.service.moments import spelled
from tdstream.store.log import Position

FEWEST_PERIODS, FEWEST_BESIDE_A_ROW = 5, 200
FEWEST_HITS = 3
STUCK = 0.05  # the share of rows up to which a far value of a continuous state is no part of the data
MOST_SUSPECTS = 10  # of each kind


@dataclass(frozen=True)
class Sender:
    """The rewards' figures have an item for each signal, and none just after a `forget`. Escape `name` for display."""

    name: str  # empty for plain entries that give none
    rows: int
    rate: float
    first: float | None
    last: float
    reward_mean: list[float]
    reward_sd: list[float]
    reward_low: list[float]
    reward_high: list[float]
    out_of_line: bool


@dataclass(frozen=True)
class Suspect:
    kind: str  # "writer", "period" or "row"
    detail: str
    time: float
    forget: dict[str, Any]  # the arguments with which `forget` would remove it
    command: str


def survey(stream: str, censuses: Sequence[Census], rows: int, now: float) -> tuple[list[Sender], list[Suspect]]:
    """`censuses` are by shard."""
    writers, odd = writers_of(censuses)
    blind = max(census.blind_through for census in censuses)  # nobody knows who sent the rows before
    since = {"since": (blind + 1) / 1000} if blind else {}
    found = [
        [
            ("writer", f"writer {name!r} {why}", writers[name].last, {"writer": name} | since)
            for name, why in odd.items()
        ],
        list(_periods(censuses, signals_of(censuses[0]))),
        list(_rows(censuses, rows)),
    ]
    suspects = [
        Suspect(kind, detail, moment / 1000, what, _command(stream, what))
        for alike in found
        for kind, detail, moment, what in sorted(alike, key=lambda each: each[2])[-MOST_SUSPECTS:]
    ]
    senders = [_sender(name, tally, name in odd, now) for name, tally in writers.items()]
    return sorted(senders, key=lambda each: -each.rows), suspects


def _sender(name: str, tally: Tally, is_odd: bool, now: float) -> Sender:
    (mean, _, spread), (low, high) = moments(tally), np.reshape(tally.rewards, (-1, 5)).T[3:]
    mean, spread, low, high = (each.tolist() for each in (mean, spread, low, high))
    when = tally.first / 1000 or None, tally.last / 1000
    return Sender(name, tally.rows, tally.rate_at(1000 * now), *when, mean, spread, low, high, is_odd)


_Finding = tuple[str, str, int, dict[str, Any]]


def _periods(censuses: Sequence[Census], signals: Sequence[str]) -> Iterator[_Finding]:
    """Neighbours that are both out of line make one period. Older minutes are known only by their hour."""
    minutes = merged((each.last // MINUTE_MS, each) for census in censuses for each in census.minutes)
    every = (each for census in censuses for each in (*census.hours, *census.minutes))
    hours = merged((each.last // HOUR_MS, each) for each in every)
    recent = out_of_line(minutes, signals, FEWEST_PERIODS)
    told = {minute * MINUTE_MS // HOUR_MS for minute in recent}
    older = {hour: why for hour, why in out_of_line(hours, signals, FEWEST_PERIODS).items() if hour not in told}
    for tallies, odd in ((hours, older), (minutes, recent)):
        for is_odd, run in groupby(sorted(tallies), odd.__contains__):
            if is_odd and (keys := list(run)):
                since, until = tallies[keys[0]].first / 1000, (tallies[keys[-1]].last + 1) / 1000
                detail = f"the period from {spelled(since)} to {spelled(until)} {odd[keys[len(keys) // 2]]}"
                yield "period", detail, tallies[keys[-1]].last, {"since": since, "until": until}


def _rows(censuses: Sequence[Census], rows: int) -> Iterator[_Finding]:
    """Rare values that a wide gap parts from the rest of their column."""
    columns = censuses[0].columns
    for side in range(2 * len(columns) if rows >= FEWEST_BESIDE_A_ROW else 0):
        (role, _, suffix), sign = columns[side % len(columns)], 1 if side < len(columns) else -1
        known = [(shard, each) for shard, census in enumerate(censuses) for each in census.extremes[side]]
        opposite = (each for census in censuses for each in census.extremes[side - len(columns)])
        highest, lowest = [each for _, each in known], sorted({-each.value for each in opposite})[:EXTREMES]
        is_continuous = len({*lowest, *(each.value for each in highest)}) >= 2 * EXTREMES
        # A large reward in every hundredth row is a goal or a crash.
        edge = _edge(highest, lowest, rows * (STUCK if is_continuous and role == "state" else RARE))
        if not (
            beyond := sorted(
                (Position.parse(each.entry), shard, place)
                for place, (shard, each) in enumerate(known)
                if each.value > edge
            )
        ):
            continue
        strays = [known[place][1] for *_, place in beyond]
        first, moment, hits = strays[0], beyond[0][0].milliseconds, sum(each.hits for each in strays)
        when, side_name = (
            spelled(moment / 1000) + ", and more like it since" * (hits > 1),
            "most" if sign > 0 else "least",
        )
        detail = (
            f"a {role}{suffix} of {sign * first.value:.6g} came from writer {first.writer!r} at {when}; "
            f"the rest are at {side_name} {sign * edge:.6g}"
        )
        if role == "reward" and hits == 1:
            yield "row", detail, moment, {"row": f"{beyond[0][1]}:{first.entry}:{first.row}"}
        else:  # a state is in two rows: as the next state, and as the state
            bounds = sorted([-sign * LARGEST, sign * _round_between(edge, min(each.value for each in strays))])
            yield "row", detail, moment, {"since": moment / 1000, "outside": {role + suffix: bounds}}


def _round_between(low: float, high: float) -> float:
    """Near their middle, with as few digits as will do."""
    middle, rounded = (low + high) / 2, (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 13))
    return next((each for each in rounded if abs(each - middle) < (high - low) / 4), middle)


def _edge(highest: Sequence[Extreme], lowest: Sequence[float], most_hits: float) -> float:
    """The highest of the usual values, if there are strays above it."""
    values, edge = sorted({each.value for each in highest}, reverse=True)[:EXTREMES], np.inf
    for value, rest in pairwise(values):
        if sum(each.hits for each in highest if each.value >= value) > max(FEWEST_HITS, most_hits):
            break
        inner = [low for low in lowest if low < rest]  # the other end may have strays too
        if value - rest > FAR * (rest - inner[len(inner) // 2] if inner else max(abs(rest), 1) * 1000):
            edge = rest
    return edge


def _command(stream: str, what: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            ((key, ends),) = value.items()
            return f"{key}=" + ":".join(f"{end:.12g}" if abs(end) < LARGEST else "" for end in ends)
        return value if isinstance(value, str) else spelled(value)

    return shlex.join(["tdstream", "forget", stream, *(f"--{key}={text(value)}" for key, value in what.items())])
