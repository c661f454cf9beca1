"""What the incremental estimators' loops share: cutting a chunk into runs, upkeep, and the watch for a runaway."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats, read_only
from tdstream.features.base import Rows
from tdstream.jit import aside, kernel, leaf
from tdstream.jit.primitives import Buffers, aligned_zeros, record_type, unsigned
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.lanes import Lanes
from tdstream.numerics.scaling import note_moments, retransform, standardise
from tdstream.numerics.step_sizes import RATE_ROWS, StepRule, update_rate
from tdstream.numerics.steps import Steps
from tdstream.numerics.traces import Trace, load, normalise, predict, release_updates, stored_size, unload
from tdstream.numerics.vectors import value_at
from tdstream.numerics.weights import Weights

# As multiples of the largest value that the rewards could add up to.
_RUNAWAY, _SOUND = 1000.0, 2.0
_EVERY_ROW_UNTIL, _RECENT_ROWS = 256, 1024
_SCALED_NUMBERS = 2048  # held at a time, so that they stay in the nearest cache
_SURPRISE = 64.0  # the mean square of a row's scaled features that has the moments looked at again

_SIGNAL = record_type(
    now="f8",  # the value of s
    limit="f8",  # a squared value past this, plus `slack` × φ·φ, has run away
    slack="f8",
    peak="f8",  # the largest value met
    visited="f8",  # as `Weights.visited_values`
)


class Runaway(Exception):
    """The weights ran away at this row of a chunk."""


class Learning(NamedTuple):
    """What an update works on, for S signals."""

    w: Floats  # (S, K)
    z: Trace
    signals: Array
    rule: StepRule
    tally: Array
    h: Floats  # (S, K) the second weights of the gradient correction
    upkeep: Array


class Run(NamedTuple):
    """Successive steps of one episode. Each leads to the next row of `phi`, and the last to `last`."""

    phi: Rows
    last: Rows
    rewards: Floats  # (n, S)
    factors: Floats  # (n, 4) as in `Steps`: keep, gain, discount and interest
    carried: Floats  # what the lane carries beside its trace
    clock: int  # rows before these
    starts: bool
    ends: bool


class Source(NamedTuple):
    """What runs are cut from."""

    phi: Rows
    tails: Rows
    rewards: Floats
    factors: Floats
    slot: Array  # (n,)
    following: Array
    starts: Array
    ends: Array
    carried: Floats
    clock: int
    scaled: Floats  # a run's φ once scaled, then its last φ'; empty if features are taken as they are
    scaled_to_read: Floats


class _Kept(NamedTuple):
    """The rest of `Weights`, which only upkeep touches."""

    seen: Array
    moments: Floats
    anchor: Array
    average: Floats
    average_every: int


def learn(
    update: Callable[..., int], z: Trace, weights: Weights, lanes: Lanes, rule: StepRule, chunk: Chunk, steps: Steps,
    rows: range, clock: int,
) -> None:  # fmt: skip
    """Run an update on some rows of a chunk, which `clock` rows came before. Raises Runaway."""
    links, (count, size), width = chunk.links, weights.w.shape, chunk.phi.values.shape[1]
    bounds = weights.value_bounds(chunk.rewards, rule.gamma, chunk.column("duration"), clock + len(chunk))
    signals = np.zeros(count, _SIGNAL)
    signals["limit"], signals["slack"] = np.square(_RUNAWAY * bounds), _RUNAWAY**2 * weights.slack
    rewards, factors = _by_row(chunk.rewards, steps, count, weights.has_unit)
    scaled = aligned_zeros(2 + min(RATE_ROWS, _SCALED_NUMBERS // width) if weights.moments.size else 0, width)
    # Averaging touches every weight, so with sparse features it comes less often.
    every = RATE_ROWS * (1 + size // (rule.active or size) // RATE_ROWS) if rule.averages else 0
    row = update(
        Learning(weights.w, z, signals, rule, weights.tally, weights.h, weights.upkeep),
        _Kept(weights.seen, weights.moments, weights.anchor, weights.average, every),
        Source(
            chunk.phi, chunk.tails, rewards, factors, steps.slots.take(links.lane), links.following, links.starts,
            links.ends, lanes.carried, clock, scaled, read_only(scaled),
        ),
        lanes.traces, rows.start, rows.stop,
    )  # fmt: skip
    if row >= 0:
        raise Runaway(row)
    weights.visited_values += signals["visited"]
    weights.is_sound = bool((signals["peak"] <= _SOUND * (bounds + np.sqrt(weights.slack))).all())


@kernel
def _by_row(rewards: Floats, steps: Steps, signals: int, has_unit: bool) -> tuple[Floats, Floats]:
    padded, factors = np.zeros((len(rewards), signals)), np.empty((len(rewards), 4))
    for signal in range(rewards.shape[1]):
        for t in range(len(rewards)):
            padded[t, signal] = rewards[t, signal]
    for t in range(len(rewards)):
        padded[t, rewards.shape[1]] = (1 - steps.discount[t]) * has_unit
        factors[t, 0], factors[t, 1] = steps.keep[t], steps.gain[t]
        factors[t, 2], factors[t, 3] = steps.discount[t], steps.interest[t]
    return padded, factors


def over_runs(learn_run: Callable[[Learning, Source, int, int], int]) -> Callable[..., int]:
    """The kernel that gives `learn_run` one run after another, each with its lane's trace loaded.

    Both return the row at which the weights ran away, or -1.
    """

    def learn_rows(m: Learning, kept: _Kept, source: Source, traces: Buffers, start: int, stop: int) -> int:
        slots, is_loaded = source.slot, False
        while start < stop:
            stored = traces[slots[start]]
            end = _open_run(m, kept, source, stored, is_loaded, start, stop)
            runaway = learn_run(m, source, start, end)
            if runaway >= 0:
                return start + runaway
            is_loaded = end < stop and slots[end] == slots[start]
            size = _close_run(m, kept, source, start, end, is_loaded)
            if not is_loaded:
                if len(stored) != size:
                    stored = traces[slots[start]] = np.empty(size)
                _unload(m, stored)
            start = end
        return -1

    learn_rows.__name__ = f"{learn_run.__module__}.{learn_run.__name__}"
    return kernel(learn_rows)


# For the loops


@leaf
def _next_phi(source: Source, row: int) -> tuple[Rows, int]:
    following, count = source.following[row], len(source.slot)
    return (source.phi, int(following)) if following < count else (source.tails, following - count)


@leaf
def run_of(source: Source, start: int, end: int) -> Run:
    rows, row = _next_phi(source, end - 1)
    values, last = source.phi.values[start:end], rows.values[row : row + 1]
    if len(source.scaled):
        values, last = source.scaled_to_read[: end - start], source.scaled_to_read[end - start :]
    return Run(
        Rows(source.phi.indices[start:end], values), Rows(rows.indices[row : row + 1], last),
        source.rewards[start:end], source.factors[start:end], source.carried[source.slot[start]],
        source.clock + start, source.starts[start], source.ends[end - 1],
    )  # fmt: skip


@leaf
def look_here(m: Learning, run: Run, t: int) -> tuple[float, float]:
    """Set each signal's `now`. Returns φ·z and φ·φ."""
    overlap, square = predict(m.z, m.w, run.phi, t, run.clock + t)
    for signal in range(len(m.signals)):
        m.signals[signal].now = m.z.signals[signal].value
    m.upkeep[0].learned += (m.signals[m.rule.unit].now - m.upkeep[0].learned) * (1 / _RECENT_ROWS)
    return overlap, square


@leaf
def look_ahead(m: Learning, run: Run, t: int) -> tuple[Rows, int]:
    """Set each signal's `value` in the trace to that of s'. Returns where φ' is."""
    is_last = t + 1 == len(run.rewards)
    rows, row = (run.last, 0) if is_last else (run.phi, t + 1)
    predict(m.z, m.w, rows, row, -1 if is_last else run.clock + t + 1)
    return rows, row


@leaf
def runs_away(signal: Any, value: float, square: float, importance: float) -> bool:
    """Note a state's value, just updated, and say whether it is far past what the rewards could add up to."""
    signal.peak, signal.visited = max(signal.peak, abs(value)), signal.visited + importance * value
    return not value * value <= signal.limit + signal.slack * square


# Between runs


@leaf
def _open_run(m: Learning, kept: _Kept, source: Source, stored: Floats, is_loaded: bool, start: int, stop: int) -> int:
    """Returns where the run ends. Upkeep falls due at fixed clocks, so that batching does not matter."""
    clock, end = source.clock + start, start + 1
    if not is_loaded:
        load(m.z, stored)
    if source.starts[start]:
        release_updates(m.z, m.w)
    if clock % RATE_ROWS == 0:
        update_rate(m.rule, m.tally[0], m.upkeep[0].learned)
        if kept.average_every and clock % kept.average_every == 0 and clock >= _EVERY_ROW_UNTIL:
            _take_into_average(m, kept.average)
    limit = min(stop, start + RATE_ROWS - clock % RATE_ROWS)
    if len(source.scaled):
        limit = min(limit, end if clock < _EVERY_ROW_UNTIL else start + len(source.scaled) - 1)
    while end < limit and source.slot[end] == source.slot[start] and not source.starts[end]:
        end += 1
    return _scale_run(m, kept, source, start, end) if len(source.scaled) else end


@leaf
def _scale_run(m: Learning, kept: _Kept, source: Source, start: int, end: int) -> int:
    """The run stops before a state that is far larger than the moments expect. Its first step takes such in."""
    clock, usual, place = source.clock + start, _SURPRISE * source.scaled.shape[1], 0
    is_sampled = clock < _EVERY_ROW_UNTIL or clock % RATE_ROWS == 0
    noted = 0  # of the first step's two states
    while place <= end - start:
        rows, row = (source.phi, start + place) if place < end - start else _next_phi(source, end - 1)
        is_usual = standardise(source.scaled[place], kept.moments, rows, row) <= usual
        if place > 1 and not is_usual:
            return start + place - 1
        is_new = place == 1 or source.starts[start]
        if noted <= place <= 1 and ((place == 0 and is_sampled) or (is_new and not is_usual)):
            noted = place + 1
            if note_moments(kept.moments, kept.anchor[0], rows, row):
                normalise(m.z, m.w)
                retransform(kept.moments, kept.anchor[0], m.w, rows, row)
                m.upkeep[0].averaged, place = 0, -1
        place += 1
    return end


@leaf
def _close_run(m: Learning, kept: _Kept, source: Source, start: int, end: int, stays_loaded: bool) -> int:
    """Returns the size that it takes to store the trace."""
    tally = m.tally[0]
    if tally.seen < len(kept.seen):
        tally.seen += _mark_seen(kept.seen, source.phi, start, end)
    if source.ends[end - 1]:
        release_updates(m.z, m.w)
        tally.episodes += 1
    if not stays_loaded:
        normalise(m.z, m.w)
    return stored_size(m.z)


@leaf
def _mark_seen(seen: Array, phi: Rows, start: int, end: int) -> int:
    new = 0
    for row in range(start, end):
        for place in range(phi.indices.shape[1]):
            k = phi.indices[unsigned(row), place]
            was_seen, is_used = seen[k], value_at(phi, row, place) != 0
            seen[k], new = was_seen | is_used, new + int(is_used > was_seen)
        for k in range(0 if phi.indices.shape[1] else len(seen)):
            is_new = not seen[k] and phi.values[unsigned(row), k] != 0
            seen[k], new = seen[k] | is_new, new + int(is_new)
    return new


@leaf
def _unload(m: Learning, stored: Floats) -> None:
    unload(m.z, stored)


@aside
def _take_into_average(m: Learning, average: Floats) -> None:
    """Later weights count more, as the square of their number. The gradient correction's decay also falls due."""
    upkeep = m.upkeep[0]
    normalise(m.z, m.w)
    upkeep.averaged += 1
    share, left = 3 / (upkeep.averaged + 2), np.exp(-upkeep.decay)
    for signal in range(len(m.w)):
        for k in range(m.w.shape[1]):
            average[signal, k] += share * (m.w[signal, k] - average[signal, k])
        for k in range(m.w.shape[1] if upkeep.decay else 0):
            m.h[signal, k] = left * m.h[signal, k] if abs(m.h[signal, k]) > 1e-150 else 0.0
    upkeep.decay = 0.0
