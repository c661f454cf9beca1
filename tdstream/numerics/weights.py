"""What the incremental estimators share: their weights, the walk over a chunk's lanes, and the watch for divergence."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Array, Floats
from tdstream.errors import SpecError
from tdstream.features.base import Rows
from tdstream.jit import kernel, leaf
from tdstream.jit.primitives import Buffers, aligned_zeros, unsigned
from tdstream.numerics import memory
from tdstream.numerics.layout import Layout
from tdstream.numerics.links import Links, run_end
from tdstream.numerics.step_sizes import TALLY, StepRule
from tdstream.numerics.steps import Steps
from tdstream.numerics.traces import Trace, load, predict, release_updates, unload
from tdstream.numerics.vectors import prefetch_beyond, square, value_at

# As multiples of the largest value that the rewards could add up to.
_RUNAWAY, _SOUND = 1000.0, 2.0


class Runaway(Exception):
    """The weights ran away at this row of a chunk."""


class Experience(NamedTuple):
    """A chunk as an update reads it."""

    phi: Rows
    tails: Rows
    rewards: Floats  # (n, S)
    links: Links
    steps: Steps


class Learning(NamedTuple):
    """What an update works on, for S signals."""

    w: Floats  # (S, K)
    h: Floats  # (S, K) the second weights of the gradient correction
    z: Trace
    carried: Floats  # what each lane carries beside its trace
    now: Floats  # (S,) the values of s
    ahead: Floats  # (S,) the values of s'
    seen: Array  # (K,)
    limits: Floats  # (S,) a squared value past this, plus `slack` × ‖φ‖², has run away
    slack: float
    peaks: Floats  # (S,) the largest values met
    rule: StepRule
    tally: Array


class Weights:
    """Signals are learned two at a time, so an odd number of them is padded."""

    def __init__(self, size: int, signals: int, layout: Layout, initial: tuple[float, ...] | None) -> None:
        self.check_memory(size, signals, layout)
        if initial and len(initial) not in (1, size):
            raise SpecError(f"initial: expected one weight, or {size}; got {len(initial)}")
        self.signals, self.is_sound = signals, True
        self.w, self.h = (aligned_zeros(signals + signals % 2, size) for _ in range(2))
        self.w[:signals] += initial or 0
        self.seen, self.tally = np.zeros(size, np.bool_), np.zeros(1, TALLY)
        self._reward_peaks, self._timed = np.zeros(signals), np.zeros(1, np.bool_)
        self._slack = float(np.square(self.w[0]).sum())

    @staticmethod
    def check_memory(size: int, signals: int, layout: Layout) -> None:
        memory.require(8 * size * (4 * signals + 6) * 3, f"TD on {size:,} features")

    def arrays(self) -> Arrays:
        own = {"helper": self.h[: self.signals], "reward_peaks": self._reward_peaks, "timed": self._timed}
        return self.answering() | own | {"tally": self.tally}

    def answering(self) -> Arrays:
        """The arrays that an estimate is made from."""
        return {"weights": self.w[: self.signals], "seen": self.seen}

    def solved(self) -> dict[str, Any]:
        """The fields of an estimate."""
        diagnostics = {"visited": int(np.count_nonzero(self.seen))}
        return {"weights": self.w[: self.signals].T.copy(), "visited": self.seen.copy(), "diagnostics": diagnostics}

    def copy(self) -> Weights:
        return copy.deepcopy(self)

    def learn(
        self,
        update: Callable[..., int],
        batch: Experience,
        rows: range,
        z: Trace,
        lanes: Any,
        rule: StepRule,
        horizon: float,
    ) -> None:
        """Raises Runaway. A value is at most `horizon` times the largest reward."""
        largest = np.maximum(batch.rewards.max(axis=0), -batch.rewards.min(axis=0))
        bounds = np.zeros(len(self.w))
        bounds[: self.signals] = horizon * np.maximum(self._reward_peaks, largest, out=self._reward_peaks)
        rewards = np.zeros((len(batch.rewards), len(self.w)))
        rewards[:, : self.signals] = batch.rewards
        now, ahead, peaks = np.zeros((3, len(self.w)))
        watch = np.square(_RUNAWAY * bounds), _RUNAWAY**2 * self._slack, peaks
        learning = Learning(self.w, self.h, z, lanes.carried, now, ahead, self.seen, *watch, rule, self.tally)
        if (row := update(learning, batch._replace(rewards=rewards), lanes.traces, rows.start, rows.stop)) >= 0:
            raise Runaway(row)
        self.is_sound = bool((peaks <= _SOUND * (bounds + np.sqrt(self._slack))).all())

    def horizon(self, gamma: float, durations: Floats, transitions: int) -> float:
        self._timed |= bool(len(durations) and durations.min() < 1)
        return max(1 / (1 - gamma) if gamma < 1 else 1, transitions if gamma == 1 or self._timed[0] else 0)


def over_lanes(learn_run: Callable[[Learning, Experience, int, int], int]) -> Callable[..., int]:
    """The kernel that gives `learn_run` each run of rows from one lane and episode, with that lane's trace loaded.

    Both return the row at which the weights ran away, or -1.
    """

    def learn_rows(m: Learning, batch: Experience, traces: Buffers, start: int, stop: int) -> int:
        links, slot = batch.links, -1
        while start < stop:
            end, previous, slot = run_end(links, start, stop), slot, int(batch.steps.slots[links.lane[start]])
            if slot != previous:
                if previous >= 0:
                    traces[previous] = unload(m.z, m.w, traces[previous])
                load(m.z, traces[slot])
            if links.starts[start]:
                release_updates(m.z, m.w)
            row = learn_run(m, batch, start, end)
            if row >= 0:
                return row
            if links.ends[end - 1]:
                release_updates(m.z, m.w)
                m.tally[0].episodes += 1
            start = end
        if slot >= 0:
            traces[slot] = unload(m.z, m.w, traces[slot])
        return -1

    learn_rows.__name__ = f"{learn_run.__module__}.{learn_run.__name__}"
    return kernel(learn_rows)


@leaf
def evaluate(m: Learning, x: Experience, row: int) -> tuple[float, float]:
    """Set `now` and `ahead` for a row. Returns φ·z and φ·φ."""
    t, count = unsigned(row), len(x.rewards)
    following = unsigned(x.links.following[t])
    next_phi, u = (x.phi, following) if following < count else (x.tails, unsigned(following - count))
    _mark_seen(m, x.phi, t)
    predict(m.ahead, m.z, m.w, next_phi, u)
    return predict(m.now, m.z, m.w, x.phi, t), square(x.phi, t)


@leaf
def _mark_seen(m: Learning, phi: Rows, row: int) -> None:
    tally = m.tally[0]
    for place in range(phi.indices.shape[1] if tally.seen < len(m.seen) else 0):
        if not m.seen[phi.indices[row, place]] and value_at(phi, row, place) != 0:
            m.seen[phi.indices[row, place]] = True
            tally.seen += 1
    if phi.indices.shape[1] == 0:
        prefetch_beyond(phi.values[row])
        if tally.seen < len(m.seen):
            tally.seen = 0
            for feature in range(len(m.seen)):
                m.seen[feature] |= phi.values[row, feature] != 0
                tally.seen += m.seen[feature]


@leaf
def runs_away(m: Learning, signal: int, value: float, length: float) -> bool:
    """Whether a state's value, just updated, is far past what the rewards could add up to. `length` is φ·φ."""
    m.peaks[signal] = max(m.peaks[signal], abs(value))
    return not value * value <= m.limits[signal] + m.slack * length
