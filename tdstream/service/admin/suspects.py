"""Who has sent what, and which writer, period or single row is out of line with the rest. Nothing is dropped for it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from tdstream.data.numbers import LARGEST
from tdstream.service.entries.census import EXTREMES, HOUR_MS, Census, Extreme, Tally
from tdstream.service.entries.decoder import MINUTE_MS
from tdstream.service.moments import spelled
from tdstream.store.log import Position

FEWEST_ROWS, FEWEST_PERIODS, FEWEST_BESIDE_A_ROW = 30, 5, 200
DEVIATIONS = 6
SMALLEST_EFFECT = 0.05  # of the rewards' own spread: rows are not independent, so their mean's error is understated
FAR = 20  # times the range of the other values
RARE, FEWEST_HITS = 1e-3, 3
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
    writers = _merged((name, tally) for census in censuses for name, tally in census.writers.items())
    names = [suffix for role, _, suffix in censuses[0].columns if role == "reward"]
    odd = _out_of_line(writers, names, 2)
    blind = max(census.blind_through for census in censuses)  # nobody knows who sent the rows before
    since = {"since": (blind + 1) / 1000} if blind else {}
    found = [
        [
            ("writer", f"writer {name!r} {why}", writers[name].last, {"writer": name} | since)
            for name, why in odd.items()
        ],
        list(_periods(censuses, names)),
        list(_rows(censuses, rows)),
    ]
    suspects = [
        Suspect(kind, detail, moment / 1000, what, _command(stream, what))
        for alike in found
        for kind, detail, moment, what in sorted(alike, key=lambda each: each[2])[-MOST_SUSPECTS:]
    ]
    senders = [_sender(name, tally, name in odd, now) for name, tally in writers.items()]
    return sorted(senders, key=lambda each: -each.rows), suspects


def _merged(tallies: Iterator[tuple[Any, Tally]]) -> dict[Any, Tally]:
    merged: dict[Any, Tally] = {}
    for key, tally in tallies:
        merged.setdefault(key, Tally(tally.first, tally.last)).add(tally)
    return merged


def _moments(tally: Tally) -> tuple[Any, Any, Any]:
    """The mean, mean size and standard deviation of each signal."""
    mean, size, square = np.reshape(tally.rewards, (-1, 5)).T[:3] / max(1, tally.weighed)
    return mean, size, np.sqrt(np.maximum(square - mean**2, 0))


def _sender(name: str, tally: Tally, is_odd: bool, now: float) -> Sender:
    (mean, _, spread), (low, high) = _moments(tally), np.reshape(tally.rewards, (-1, 5)).T[3:]
    mean, spread, low, high = (each.tolist() for each in (mean, spread, low, high))
    when = tally.first / 1000 or None, tally.last / 1000
    return Sender(name, tally.rows, tally.rate_at(1000 * now), *when, mean, spread, low, high, is_odd)


def _out_of_line(tallies: dict[Any, Tally], signals: Sequence[str], fewest: int) -> dict[Any, str]:
    """Those whose mean reward, or mean size of reward, is far from the median's.

    Of two, the one that came first is the standard, unless it has far fewer rows.
    """
    judged = {key: tally for key, tally in tallies.items() if tally.weighed >= FEWEST_ROWS}
    if len(judged) < fewest:
        return {}
    means, sizes, spreads = np.array(list(map(_moments, judged.values()))).swapaxes(0, 1)
    counts = np.array([[tally.weighed] for tally in judged.values()])
    elder = int(np.argmin([tally.first for tally in judged.values()]))
    usual = slice(None) if len(judged) > 2 else [elder if 4 * counts[elder, 0] > counts.max() else 1 - elder]
    spread = np.median(spreads[usual], axis=0)
    noise = np.hypot(np.maximum(spreads, spread) / np.sqrt(counts), spread / np.sqrt(np.median(counts[usual])))
    found = {}
    for what, figures in (("size", sizes), ("value", means)):
        middle = np.median(figures[usual], axis=0)
        scatter = 1.4826 * np.median(abs(figures[usual] - middle), axis=0)  # a standard deviation that ignores outliers
        scale = np.maximum(noise, np.maximum(np.maximum(scatter, SMALLEST_EFFECT * spread), 1e-3 * abs(middle)))
        for place, signal in np.argwhere(abs(figures - middle) > DEVIATIONS * scale):
            found[list(judged)[place]] = (
                f"has {'a mean' if what == 'value' else 'a mean size of'} reward{signals[signal]} of "
                f"{figures[place, signal]:.4g}, where the others have about {middle[signal]:.4g}"
            )
    return found


_Finding = tuple[str, str, int, dict[str, Any]]


def _periods(censuses: Sequence[Census], signals: Sequence[str]) -> Iterator[_Finding]:
    """Neighbours that are both out of line make one period. Older minutes are known only by their hour."""
    minutes = _merged((each.last // MINUTE_MS, each) for census in censuses for each in census.minutes)
    every = (each for census in censuses for each in (*census.hours, *census.minutes))
    hours = _merged((each.last // HOUR_MS, each) for each in every)
    recent = _out_of_line(minutes, signals, FEWEST_PERIODS)
    told = {minute * MINUTE_MS // HOUR_MS for minute in recent}
    older = {hour: why for hour, why in _out_of_line(hours, signals, FEWEST_PERIODS).items() if hour not in told}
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
        edge = _edge([each for _, each in known], sorted({-each.value for each in opposite})[:EXTREMES], rows)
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


def _edge(highest: Sequence[Extreme], lowest: Sequence[float], rows: int) -> float:
    """The highest of the usual values, if there are strays above it."""
    values, edge = sorted({each.value for each in highest}, reverse=True)[:EXTREMES], np.inf
    for value, rest in pairwise(values):
        if sum(each.hits for each in highest if each.value >= value) > max(FEWEST_HITS, RARE * rows):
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
