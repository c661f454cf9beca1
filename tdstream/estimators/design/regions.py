"""Finds where the logged behaviour never takes some action, so that no smooth fit may vouch for it there.

A decision tree predicts the action from the inputs. Its leaves that lack an action by more than chance are the regions.
"""

from __future__ import annotations

import numpy as np

from tdstream.data.numbers import Array, Floats

Region = list[tuple[int, float, bool]]  # conditions: an input, a threshold, and whether it lies above that

_MOST_ROWS, _MOST_NUMBERS, _DEPTH = 20_000, 1_000_000, 5
_REAL_GAIN = 15.0  # in log-likelihood
_EXPECTED = 20  # so many rows of an action would be in the region, were it taken there as it is overall


def untried_regions(x: Floats, actions: Array) -> list[Region]:
    step = 1 + len(x) // min(_MOST_ROWS, max(2000, _MOST_NUMBERS // max(1, x.shape[1])))
    count, shares = actions.max() + 1, np.bincount(actions) / len(actions)

    def within(rows: Array, conditions: Region) -> list[Region]:
        taken = np.bincount(actions[rows], minlength=count)
        split = _best_split(x[rows[::step]], actions[rows[::step]], count) if len(conditions) < _DEPTH else None
        if split is None:
            return [conditions] * bool(((taken == 0) & (len(rows) * shares > _EXPECTED)).any())
        is_above = x[rows, split[0]] > split[1]
        return [
            region for side in (False, True) for region in within(rows[is_above == side], [*conditions, (*split, side)])
        ]

    return within(np.arange(len(x)), [])


def _best_split(x: Floats, actions: Array, count: int) -> tuple[int, float] | None:
    taken, best = np.eye(count)[actions], None
    most = _likelihood(taken.sum(axis=0)) + _REAL_GAIN
    for each in range(x.shape[1]):
        order = np.argsort(x[:, each], kind="stable")
        values, below = x[order, each], taken[order].cumsum(axis=0)
        if len(ends := np.flatnonzero(np.diff(values))):
            scores = _likelihood(below[ends]) + _likelihood(below[-1] - below[ends])
            if scores.max() > most:
                most, best = scores.max(), (each, float(values[ends[scores.argmax()] :][:2].mean()))
    return best


def _likelihood(counts: Floats) -> Floats:
    shares = counts / counts.sum(axis=-1, keepdims=True).clip(1)
    return np.asarray((counts * np.log(shares.clip(1e-300))).sum(axis=-1))
