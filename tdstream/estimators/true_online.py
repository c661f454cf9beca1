"""True online TD(λ), which is `TD` with update="true_online".

    z = γλ z + α (1 − γλ z·φ) φ        w += (δ + V − V_old) z − α (V − V_old) φ        V_old = V'

V − V_old is what the lane's own last update did to V. What other lanes did meanwhile stays out, or it would diverge.
van Seijen, Mahmood, Pilarski, Machado and Sutton (2016), "True online temporal-difference learning".
"""

from __future__ import annotations

from tdstream.jit import leaf
from tdstream.numerics.incremental import Learning, Source, look_ahead, look_here, over_runs, run_of, runs_away
from tdstream.numerics.step_sizes import step_size
from tdstream.numerics.traces import add_to_weights, add_visit, decay, step_along


@leaf
def _true_online(m: Learning, source: Source, start: int, end: int) -> int:
    run = run_of(source, start, end)
    old, tally = run.carried, m.tally[0]
    for t in range(len(run.rewards)):
        keep, gain, discount = run.factors[t, 0], run.factors[t, 1], run.factors[t, 2]
        decay(m.z, m.w, keep)
        overlap, square = look_here(m, run, t)
        for i in range(0 if t else len(old)):
            old[i] = m.signals[i].now - (0.0 if run.starts else old[i])
        last_alpha = tally.rate / tally.reach if tally.reach else 1.0  # this trace has the step in it
        alpha = gain * step_size(m.rule, tally, overlap / last_alpha, gain, gain, square, False)
        add_visit(m.z, m.w, alpha * (1 - overlap), run.phi, t)
        look_ahead(m, run, t)
        for i in range(len(m.w)):
            value, next_value = m.signals[i].now, m.z.signals[i].value
            delta, drift, old[i] = run.rewards[t, i] + discount * next_value - value, value - old[i], next_value
            step_along(m.z, i, delta + drift)
            add_to_weights(m.z, m.w, i, -alpha * drift, run.phi, t)
            moved = (delta + drift) * (overlap + alpha * (1 - overlap) * square) - alpha * drift * square
            if runs_away(m.signals[i], value + moved, square, gain * (run.clock + t + 1)):
                return t
        decay(m.z, m.w, discount)
    look_ahead(m, run, len(run.rewards) - 1)
    for i in range(len(old)):  # between runs the lane carries V − V_old
        old[i] = m.z.signals[i].value - old[i]
    return -1


learn_true_online = over_runs(_true_online)
