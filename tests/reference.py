"""Slow, obviously right versions of the estimators: one row at a time, dense vectors, no shared code."""

import numpy as np


def _rows(batch):
    """Each row as a dict, with `fresh` set where its lane's trace starts anew."""
    defaults = {"truncated": False, "trajectory": 0, "duration": 1.0, "ratio": 1.0, "weight": 1.0}
    previous, columns = {}, batch.columns()
    for index in range(len(batch)):
        row = defaults | {name: column[index] for name, column in columns.items()}
        before = previous.pop(row["trajectory"], None)
        row["fresh"] = before is None or not np.array_equal(before["next_state"], row["state"])
        row["ends"] = row["terminated"] or row["truncated"]
        if not row["ends"]:
            previous[row["trajectory"]] = row
        yield row


def _vectors(features, row, gamma):
    phi = features([row["state"]])[0]
    following = np.zeros_like(phi) if row["terminated"] else features([row["next_state"]])[0]
    return phi, following, 0.0 if row["terminated"] else gamma ** float(row["duration"])


def lstd(features, batch, gamma, lam=0.0, half_life=None):
    """A and b. With a half-life, a visit's weight in the trace halves for each `half_life` rows after it."""
    a = np.zeros((len(features), len(features)))
    b = np.zeros((len(features), *np.shape(batch.reward)[1:]))
    carried = {}
    for index, row in enumerate(_rows(batch)):
        phi, following, discount = _vectors(features, row, gamma)
        weight = 0.5 ** ((len(batch) - 1 - index) / half_life) if half_life else 1.0
        weight *= float(row["weight"])
        trace = float(row["ratio"]) * ((0 if row["fresh"] else carried[row["trajectory"]]) + weight * phi)
        a[trace != 0] += np.outer(trace[trace != 0], phi - discount * following)
        b += np.multiply.outer(trace, np.asarray(row["reward"], float))
        carried[row["trajectory"]] = discount * lam * trace
    return a, b


def td(features, batch, gamma, lam, step, update="step", step_decay=None, corrected=False, initial=None):
    """TD(λ) weights for one reward signal. `corrected` gives GTD(λ), which is TDC with traces."""
    w = np.zeros(len(features)) if initial is None else np.array(initial, float)
    h = np.zeros(len(features))
    carried, pending, drift, episodes = {}, {}, {}, 0
    for row in _rows(batch):
        lane, ratio = row["trajectory"], float(row["ratio"])
        phi, following, discount = _vectors(features, row, gamma)
        alpha = step if step_decay is None else step * (step_decay + 1) / (step_decay + episodes + 1)
        if row["fresh"]:
            w = w + pending.pop(lane, 0)
            carried[lane], drift[lane] = np.zeros_like(phi), 0.0
        value, next_value = w @ phi, w @ following
        delta = float(row["reward"]) + discount * next_value - value
        if update == "true_online":
            trace = carried[lane] + alpha * (1 - carried[lane] @ phi) * phi
            w = w + delta * trace + drift[lane] * (trace - alpha * phi)
            drift[lane] = w @ following - next_value  # V − V_old, without what other lanes do meanwhile
        elif update == "episode":
            trace = carried[lane] + phi
            pending[lane] = pending.get(lane, 0) + alpha * delta * trace
            if row["ends"]:
                w = w + pending.pop(lane)
        else:
            trace = ratio * (carried[lane] + float(row["weight"]) * phi)
            w = w + alpha * delta * trace
            if corrected:
                w = w - alpha * discount * (1 - (0 if row["ends"] else lam)) * (trace @ h) * following
                h = h + alpha * (delta * trace - (h @ phi) * phi)
        carried[lane] = discount * lam * trace
        episodes += row["ends"]
    return w


def lstdq(features, batch, actions, gamma, probabilities):
    """A and b for the target policy `probabilities(state) -> (actions,)`."""
    size = actions * len(features)
    a, b = np.zeros((size, size)), np.zeros((size, *np.shape(batch.reward)[1:]))
    for row in _rows(batch):
        phi, following, discount = _vectors(features, row, gamma)
        taken = np.kron(np.eye(actions)[row["action"]], phi)
        expected = 0 if row["terminated"] else np.kron(probabilities(row["next_state"]), following)
        a[taken != 0] += float(row["weight"]) * np.outer(taken[taken != 0], taken - discount * expected)
        b += float(row["weight"]) * np.multiply.outer(taken, np.asarray(row["reward"], float))
    return a, b
