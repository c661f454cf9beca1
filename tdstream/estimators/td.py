"""Temporal difference learning with accumulating traces, TD(λ).

    δ = r + γ φ'·w − φ·w        z = γλ z + φ        w += α δ z

Sutton (1988), "Learning to predict by the methods of temporal differences".
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from math import ceil, log2
from typing import ClassVar

import numpy as np

from tdstream.estimators.estimate import Estimate
from tdstream.estimators.gtd import learn_gtd
from tdstream.estimators.model import Model
from tdstream.estimators.true_online import learn_true_online
from tdstream.jit import leaf
from tdstream.numerics.audit import audited
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.incremental import Learning, Source, learn, look_ahead, look_here, over_runs, run_of, runs_away
from tdstream.numerics.step_sizes import StepRule, step_size
from tdstream.numerics.steps import Steps
from tdstream.numerics.traces import Trace, add_visit, decay, step_along
from tdstream.numerics.weights import Weights

_FIRST_PUT_ASIDE = 64


@leaf
def _td(m: Learning, source: Source, start: int, end: int) -> int:
    run = run_of(source, start, end)
    for t in range(len(run.rewards)):
        keep, gain, discount, interest = run.factors[t, 0], run.factors[t, 1], run.factors[t, 2], run.factors[t, 3]
        decay(m.z, m.w, keep)
        overlap, square = look_here(m, run, t)
        alpha = step_size(m.rule, m.tally[0], overlap, gain, interest, square, False)
        add_visit(m.z, m.w, gain, run.phi, t)
        look_ahead(m, run, t)
        for i in range(len(m.w)):
            value, next_value = m.signals[i].now, m.z.signals[i].value
            delta = run.rewards[t, i] + discount * next_value - value
            step_along(m.z, i, alpha * delta)
            if runs_away(
                m.signals[i], value + alpha * delta * (overlap + gain * square), square, gain * (run.clock + t + 1)
            ):
                return t
        decay(m.z, m.w, discount)
    return -1


learn_td = over_runs(_td)


class TD(Model):
    """Values that are learned a row at a time, in time and memory that grow only with the number of features.

        model = TD(Tiles(low, high, tilings=8, tiles=10), gamma=0.99, lam=0.9)

    `update` is "step", "true_online", or "episode", which applies an episode's updates at its end.
    With no `step`, α is automatic. With `step_decay` n₀, episode n has α = step × (n₀ + 1) / (n₀ + n).
    From the first ratio other than 1 on, the update has a gradient correction.
    """

    algorithm = "td"
    takes: ClassVar[tuple[str, ...]] = ("lam", "step", "step_decay", "update", "initial", "lanes", "autoresets")
    keeps = Weights

    def estimate(self) -> Estimate:
        """If the model has stopped, the last estimate that was sound."""
        background, totals = self._background(), self._totals[0]
        fields = self._state.fields(background, totals, self.options.gamma)
        if self._sample and not self.options.step:
            fields = audited(fields, self.features, self._sample.probes, background, totals, self.options.lam)
        return Estimate(**self._described(fields, update=self.options.update))

    def _update(self, chunk: Chunk, steps: Steps) -> None:
        off_policy, corrected_from = np.flatnonzero(chunk.column("ratio") != 1), len(chunk)
        if so_far := self._totals["off_policy"][0]:
            corrected_from = 0 if so_far > len(off_policy) else int(off_policy[0])
        on_policy = learn_true_online if self.options.update == "true_online" else learn_td
        self._learn_rows(on_policy, chunk, steps, range(corrected_from))
        self._learn_rows(learn_gtd, chunk, steps, range(corrected_from, len(chunk)))

    def _learn_rows(self, update: Callable[..., int], chunk: Chunk, steps: Steps, rows: range) -> None:
        options, active, clock = self.options, self.features.active or 0, self._clock - len(chunk)
        given, averages = (
            (options.step or 0.0, options.step_decay or 0.0),
            not options.step and (update is learn_gtd or not active),
        )
        waits = self._state.has_unit and self._observed.has_constant
        unit = self._state.signals if waits else -1
        rule = StepRule(*given, options.gamma, options.lam, active, options.update == "episode", unit, averages)
        while rows:
            # At fixed clocks the estimate is put aside, for the rows after it to score. Only the last two are kept.
            since = max(clock + rows.start, (self._clock + chunk.rows_after) // 2, _FIRST_PUT_ASIDE)
            due = ceil(2 ** (int(2 * log2(since) + 1) / 2))
            part, rows = rows[: due - clock - rows.start], rows[due - clock - rows.start :]
            learn(update, self._trace, self._state, self._lanes, rule, chunk, steps, part, clock)
            if clock + part.stop == due:
                self._state.remember(self._background(), due)

    @cached_property
    def _trace(self) -> Trace:
        """With update="episode", the trace holds the updates back until its episode ends."""
        holds_updates = self.options.update == "episode"
        trace, self._state.w = Trace.with_weights(self._state.w, self._layout.whole_traces, holds_updates)
        return trace
