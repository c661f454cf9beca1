"""True online TD(λ), which is `TD` with update="true_online".

    z = γλ z + α (1 − γλ z·φ) φ        w += (δ + V − V_old) z − α (V − V_old) φ        V_old = V'

van Seijen, Mahmood, Pilarski, Machado and Sutton (2016), "True online temporal-difference learning".
"""

from __future__ import annotations

from tdstream.jit import leaf
from tdstream.numerics.step_sizes import step_size
from tdstream.numerics.traces import add_visit, decay, step_along
from tdstream.numerics.vectors import add_features
from tdstream.numerics.weights import Experience, Learning, evaluate, over_lanes, runs_away


@leaf
def _true_online(m: Learning, x: Experience, start: int, stop: int) -> int:
    old, tally = m.carried[x.steps.slots[x.links.lane[start]]], m.tally[0]
    for signal in range(len(old) if x.links.starts[start] else 0):
        old[signal] = 0.0
    for t in range(start, stop):
        gain, discount = x.steps.gain[t], x.steps.discount[t]
        decay(m.z, m.w, x.steps.keep[t])
        overlap, square = evaluate(m, x, t)
        last_alpha = tally.rate / tally.reach if tally.reach else 1.0  # this trace has the step in it
        alpha = gain * step_size(m.rule, tally, overlap / last_alpha, gain, square, False)
        add_visit(m.z, m.w, alpha * (1 - overlap), x.phi, t)
        for signal in range(len(m.w)):
            delta = x.rewards[t, signal] + discount * m.ahead[signal] - m.now[signal]
            drift, old[signal] = m.now[signal] - old[signal], m.ahead[signal]
            step_along(m.z, signal, delta + drift)
            add_features(m.w[signal], -alpha * drift, x.phi, t)
            moved = (delta + drift) * (overlap + alpha * (1 - overlap) * square) - alpha * drift * square
            if runs_away(m, signal, m.now[signal] + moved, square):
                return t
        decay(m.z, m.w, discount)
    return -1


learn_true_online = over_lanes(_true_online)
