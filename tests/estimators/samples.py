"""Seeded random experience with every awkward thing in it: lanes, cuts, endings, durations and ratios."""

from functools import cache

import numpy as np

from tdstream import Transitions
from tdstream.features import RBF, Fourier, Function, Identity, Interpolated, Polynomial, Sparse, Tabular, Tiles


def _in_box(size):
    return lambda rng: rng.uniform(-0.1, 1.1, size)


def _waves(states):
    return np.column_stack([np.ones(len(states)), np.sin(3 * states[:, 0]), states[:, 1]])


# Each family with a way to draw one of its states. "large" ones keep A as a hash table.
FAMILIES = {
    "tabular": (Tabular(6), lambda rng: rng.integers(6)),
    "tabular large": (Tabular(2050), lambda rng: rng.integers(12) * 170),
    "identity": (Identity(5), _in_box(5)),
    "identity wide": (Identity(40), _in_box(40)),
    "polynomial": (Polynomial(2, 2), _in_box(2)),
    "interpolated": (Interpolated([1, 0.6, 0.2, 0]), _in_box(1)),
    "rbf": (RBF([[0, 0], [0.5, 1], [1, 0]], 0.5), _in_box(2)),
    "fourier": (Fourier([0, 0], [1, 1], 2), _in_box(2)),
    "tiles": (Tiles([0, 0], [1, 1], 3, 3), _in_box(2)),
    "tiles hashed large": (Tiles([0, 0], [1, 1], 2, 40, size=2050), lambda rng: rng.integers(4, size=2) / 3),
    "sparse": (Sparse(9, 3), lambda rng: rng.integers(-1, 9, 3)),
    "sparse weighted large": (Sparse(2050, 2, True), lambda rng: np.r_[rng.integers(-1, 7, 2), rng.normal(size=2)]),
    "function": (Function(_waves, 3, 2), _in_box(2)),
}
SMALL = [name for name in FAMILIES if "large" not in name]


@cache  # many tests ask for the same rows, and none changes them
def experience(draw, seed, rows=120, lanes=3, signals=None, durations=False, ratios=False, actions=None, cuts=True):
    rng = np.random.default_rng(seed)
    at = [draw(rng) for _ in range(lanes)]
    lane, terminated, truncated = rng.integers(lanes, size=rows), rng.random(rows) < 0.1, rng.random(rows) < 0.05 * cuts
    states, next_states = [], []
    for row in range(rows):
        states.append(at[lane[row]])
        next_states.append(draw(rng))
        jumps = terminated[row] or rng.random() < 0.06 * cuts
        at[lane[row]] = draw(rng) if jumps else next_states[-1]
    return Transitions(
        np.array(states),
        rng.normal(size=(rows, signals) if signals else rows),
        np.array(next_states),
        terminated,
        truncated,
        trajectory=lane * 7919 - 5,
        action=rng.integers(actions, size=rows) if actions else None,
        duration=rng.choice([0, 0.5, 1, 3], rows) if durations else None,
        ratio=rng.choice([0, 0.5, 1.25, 2], rows) if ratios else None,
    )


def split(batch, seed, parts=6):
    edges = np.sort(np.random.default_rng(seed).integers(len(batch) + 1, size=parts - 1))
    return [batch[start:stop] for start, stop in zip([0, *edges], [*edges, len(batch)], strict=True)]


def dense(matrix):
    return matrix.toarray() if hasattr(matrix, "toarray") else matrix


def learned(model, *batches):
    for batch in batches:
        model.learn_now(batch)  # so that each cut between batches is one between chunks
    return model


def rows(*steps, **columns):
    """Transitions from (s, r, s') triples, with "T" for a termination."""
    states, rewards, next_states = zip(*steps, strict=True)
    ended = [isinstance(state, str) for state in next_states]
    return Transitions(list(states), list(rewards), list(next_states), ended, **columns)


def round_the_star(star, count):
    """One lane on Baird's star, drawn at once: every step leads to any state."""
    path = np.random.default_rng(0).integers(7, size=count + 1)
    return star.observed(Transitions(path[:-1], 0.0, path[1:]))
