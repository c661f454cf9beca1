"""GTD(λ), which is `TD` on rows with importance ratios. Plain TD can diverge on those.

    z = ρ (γλ z + φ)        w += α (δ z − γ (1 − λ) (z·h) φ')        h += α (δ z − (h·φ) φ)

Maei (2011), "Gradient temporal-difference learning algorithms". At λ = 0 it is TDC.
"""

from __future__ import annotations

from tdstream.jit import leaf
from tdstream.numerics.step_sizes import step_size
from tdstream.numerics.traces import add_trace, add_visit, decay, dot_trace, step_along
from tdstream.numerics.vectors import add_features, dots
from tdstream.numerics.weights import Experience, Learning, evaluate, over_lanes, runs_away


@leaf
def _gtd(m: Learning, x: Experience, start: int, stop: int) -> int:
    count = len(x.rewards)
    for t in range(start, stop):
        gain, discount, following = x.steps.gain[t], x.steps.discount[t], x.links.following[t]
        next_phi, u = (x.phi, int(following)) if following < count else (x.tails, following - count)
        cut_off = discount * (1.0 if x.links.ends[t] else 1 - m.rule.lam)
        decay(m.z, m.w, x.steps.keep[t])
        overlap, square = evaluate(m, x, t)
        alpha = step_size(m.rule, m.tally[0], overlap, gain, square, True)
        add_visit(m.z, m.w, gain, x.phi, t)
        for signal in range(len(m.w)):
            h = m.h[signal]
            delta = x.rewards[t, signal] + discount * m.ahead[signal] - m.now[signal]
            expected = dots(x.phi, t, h, h, h)[0]
            step_along(m.z, signal, alpha * delta)
            add_features(m.w[signal], -alpha * cut_off * dot_trace(h, m.z), next_phi, u)
            add_trace(h, alpha * delta, m.z)
            add_features(h, -alpha * x.steps.interest[t] * expected, x.phi, t)
            if runs_away(m, signal, m.now[signal] + alpha * delta * (overlap + gain * square), square):
                return t
        decay(m.z, m.w, discount)
    return -1


learn_gtd = over_lanes(_gtd)
