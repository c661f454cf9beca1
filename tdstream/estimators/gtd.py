"""GTD(λ), which is `TD` on rows with importance ratios. Plain TD can diverge on those.

    z = ρ (γλ z + φ)        w += α (δ z − γ (1 − λ) (z·h) φ')        h += α (δ z − (h·φ) φ − β h)

Maei (2011), "Gradient temporal-difference learning algorithms". At λ = 0 it is TDC. With a given step β is 0. With the
automatic one it is 1, which learns about as fast as plain TD: Ghiassian and others (2020), "Gradient
temporal-difference learning with regularized corrections".
"""

from __future__ import annotations

from tdstream.jit import leaf
from tdstream.numerics.incremental import Learning, Source, look_ahead, look_here, over_runs, run_of, runs_away
from tdstream.numerics.step_sizes import step_size
from tdstream.numerics.traces import add_to_weights, add_trace, add_visit, decay, dot_trace, step_along
from tdstream.numerics.vectors import add_features, dots


@leaf
def _gtd(m: Learning, source: Source, start: int, end: int) -> int:
    run, upkeep = run_of(source, start, end), m.upkeep[0]
    for t in range(len(run.rewards)):
        keep, gain, discount, interest = run.factors[t, 0], run.factors[t, 1], run.factors[t, 2], run.factors[t, 3]
        cut_off = discount * (1.0 if run.ends and t + 1 == len(run.rewards) else 1 - m.rule.lam)
        decay(m.z, m.w, keep)
        overlap, square = look_here(m, run, t)
        alpha = step_size(m.rule, m.tally[0], overlap, gain, interest, square, True)
        upkeep.decay += 0.0 if m.rule.step else alpha * interest
        add_visit(m.z, m.w, gain, run.phi, t)
        next_phi, u = look_ahead(m, run, t)
        for i in range(len(m.w)):
            value, next_value, h = m.signals[i].now, m.z.signals[i].value, m.h[i]
            delta, expected = run.rewards[t, i] + discount * next_value - value, dots(run.phi, t, h, h, h)[0]
            step_along(m.z, i, alpha * delta)
            add_to_weights(m.z, m.w, i, -alpha * cut_off * dot_trace(h, m.z), next_phi, u)
            add_trace(h, alpha * delta, m.z)
            add_features(h, -alpha * interest * expected, run.phi, t)
            if runs_away(
                m.signals[i], value + alpha * delta * (overlap + gain * square), square, gain * (run.clock + t + 1)
            ):
                return t
        decay(m.z, m.w, discount)
    return -1


learn_gtd = over_runs(_gtd)
