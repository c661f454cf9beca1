"""Finds where the logged behaviour never takes some action, so that no smooth fit may vouch for it there.

A decision tree predicts the action from the inputs. Its leaves that lack an action by more than chance are the regions.
One row of the action in a region counts as data for all of it, so each comes with its core, which outlasts the rows
that a larger log has just inside its edge.
"""

from __future__ import annotations

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.features.boxes import Side

_MOST_ROWS, _MOST_NUMBERS, _DEPTH = 20_000, 1_000_000, 5
_REAL_GAIN = 15.0  # in log-likelihood
_EXPECTED = 20  # so many rows of an action would be in the region, were it taken there as it is overall
_EDGE = 0.05  # of a region's rows, on each side


def untried_regions(x: Floats, actions: Array) -> list[list[Side]]:
    step = 1 + len(x) // min(_MOST_ROWS, max(2000, _MOST_NUMBERS // max(1, x.shape[1])))
    count, shares = actions.max() + 1, np.bincount(actions) / len(actions)

    def within(rows: Array, conditions: list[Side]) -> list[list[Side]]:
        split = _best_split(x[rows[::step]], actions[rows[::step]], count) if len(conditions) < _DEPTH else None
        if split is None:
            inside, expected = x[rows], len(rows) * shares
            scarce = np.flatnonzero((np.bincount(actions[rows], minlength=count) + 1) * _EXPECTED < expected)
            cleared = (_cleared(inside, conditions, actions[rows] == action) for action in scarce)
            return [each for region in cleared if region for each in (region, _core(inside, region))]
        is_above = x[rows, split[0]] > split[1]
        return [
            region for side in (False, True) for region in within(rows[is_above == side], [*conditions, (*split, side)])
        ]

    return [list(region) for region in dict.fromkeys(map(tuple, within(np.arange(len(x)), [])))]


def _cleared(x: Floats, leaf: list[Side], is_taken: Array) -> list[Side] | None:
    """Splits are not exact. One side is moved past the rows of an action, if that keeps most of the leaf."""
    if not is_taken.any():
        return leaf
    best, most = None, len(x) // 2
    for side, (each, _, above) in enumerate(leaf):
        inward = x[:, each] if above else -x[:, each]
        if len(kept := inward[inward > inward[is_taken].max()]) > most:
            best, most = [*leaf[:side], _side(each, above, inward, kept.min()), *leaf[side + 1 :]], len(kept)
    return best


def _core(x: Floats, region: list[Side]) -> list[Side]:
    core = []
    for each, at, above in region:
        inward = (x[:, each] if above else -x[:, each])[(x[:, each] > at) == above]
        first = np.quantile(inward, _EDGE, method="lower")
        core.append(_side(each, above, inward, first) if first > inward.min() else (each, at, above))
    return core


def _side(each: int, above: bool, inward: Floats, first: float) -> Side:
    """The condition that keeps the rows from `first` on. `inward` is the input, negated if the region lies below."""
    at = float(first + inward[inward < first].max()) / 2
    return each, at if above else -at, above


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
