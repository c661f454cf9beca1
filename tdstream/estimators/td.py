"""Temporal difference learning with accumulating traces, TD(λ).

    δ = r + γ φ'·w − φ·w        z = γλ z + φ        w += α δ z

Sutton (1988), "Learning to predict by the methods of temporal differences".
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import ClassVar

import numpy as np

from tdstream.estimators.estimate import Estimate
from tdstream.estimators.gtd import learn_gtd
from tdstream.estimators.model import Model
from tdstream.estimators.true_online import learn_true_online
from tdstream.jit import leaf
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.step_sizes import StepRule, step_size
from tdstream.numerics.steps import Steps
from tdstream.numerics.traces import Trace, add_visit, decay, step_along
from tdstream.numerics.weights import Experience, Learning, Weights, evaluate, over_lanes, runs_away


@leaf
def _td(m: Learning, x: Experience, start: int, stop: int) -> int:
    for t in range(start, stop):
        gain, discount = x.steps.gain[t], x.steps.discount[t]
        decay(m.z, m.w, x.steps.keep[t])
        overlap, square = evaluate(m, x, t)
        alpha = step_size(m.rule, m.tally[0], overlap, gain, square, False)
        add_visit(m.z, m.w, gain, x.phi, t)
        for signal in range(len(m.w)):
            delta = x.rewards[t, signal] + discount * m.ahead[signal] - m.now[signal]
            step_along(m.z, signal, alpha * delta)
            if runs_away(m, signal, m.now[signal] + alpha * delta * (overlap + gain * square), square):
                return t
        decay(m.z, m.w, discount)
    return -1


learn_td = over_lanes(_td)


class TD(Model):
    """Values that are learned a row at a time, in time and memory that grow only with the number of features.

        model = TD(Tiles(low, high, tilings=8, tiles=10), gamma=0.99, lam=0.9)

    `update` is "step", "true_online", or "episode", which applies an episode's updates at its end.
    With no `step`, α is automatic. With `step_decay` n₀, episode n has α = step × (n₀ + 1) / (n₀ + n).
    From the first ratio other than 1 on, the update has a gradient correction.
    """

    algorithm = "td"
    takes: ClassVar[tuple[str, ...]] = ("lam", "step", "step_decay", "update", "initial", "lanes")
    keeps = Weights

    def estimate(self) -> Estimate:
        """If the model has stopped, the last estimate that was sound."""
        self._catch_up()
        return Estimate(**self._described(self._state.solved(), update=self.options.update))

    def _update(self, chunk: Chunk, steps: Steps) -> None:
        off_policy, corrected_from = np.flatnonzero(chunk.column("ratio") != 1), len(chunk)
        if so_far := self._totals["off_policy"][0]:
            corrected_from = 0 if so_far > len(off_policy) else int(off_policy[0])
        on_policy = learn_true_online if self.options.update == "true_online" else learn_td
        self._learn_rows(on_policy, chunk, steps, range(corrected_from))
        self._learn_rows(learn_gtd, chunk, steps, range(corrected_from, len(chunk)))

    def _learn_rows(self, update: Callable[..., int], chunk: Chunk, steps: Steps, rows: range) -> None:
        if rows:
            options, active = self.options, self.features.active or 0
            given = options.step or 0.0, options.step_decay or 0.0
            rule = StepRule(*given, options.gamma, options.lam, active, options.update == "episode")
            horizon = self._state.horizon(options.gamma, chunk.column("duration"), self._clock)
            experience = Experience(chunk.phi, chunk.tails, chunk.rewards, chunk.links, steps)
            self._state.learn(update, experience, rows, self._trace, self._lanes, rule, horizon)

    @cached_property
    def _trace(self) -> Trace:
        """With update="episode", the trace holds the updates back until its episode ends."""
        holds_updates = self.options.update == "episode"
        return Trace.of(self.features.count, self._layout.whole_traces, len(self._state.w), holds_updates)
