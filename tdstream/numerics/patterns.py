"""Looks for a kind of state whose TD errors lean one way. That shows long before the errors as a whole grow.

A kind is what two sets share. The sets are each input's bins, and the halves and quadrants of the first few inputs.
"""

from __future__ import annotations

from itertools import combinations

import numpy as np

from tdstream.data.numbers import Array, Floats

_MOST_BINS, _FEWEST_AN_INPUT, _MOST_AN_INPUT, _CROSSED = 144, 3, 6, 5


def strongest_lean(x: Floats, errors: Floats, weight: Floats, noise: Floats, doubted: float) -> tuple[Floats, Floats]:
    """Of the kind whose mean accounts for most of the (n, R) errors' mean square: the root of that, and the mean.

    `doubted` standard errors are taken off first. Where large errors are rare, a kind may have had none, so its
    errors are taken to vary by `noise` at least.
    """
    sets = _sets(x, int(_MOST_BINS / np.sqrt(errors.shape[1]))).astype(np.float32)
    weight, found = weight / weight.sum(), []

    def by_kind(values: Floats) -> Floats:
        return np.asarray((sets.T * values.astype(np.float32)) @ sets, float).ravel()

    shares, squares = by_kind(weight).clip(1e-30), by_kind(weight**2)
    for column, least in zip(errors.T, noise, strict=True):
        unit = max(abs(column).max(), least, 1e-300)
        terms = weight * column / unit
        sums, variances = abs(by_kind(terms)), np.maximum(by_kind(terms**2), squares * (least / unit) ** 2)
        strengths = (sums - doubted * np.sqrt(variances)).clip(0) / np.sqrt(shares)
        found.append([unit * strengths.max(), unit * (sums / shares)[strengths.argmax()]])
    strength, mean = np.transpose(found)
    return strength, mean


def _sets(x: Floats, most_bins: int) -> Array:
    """(n, sets)"""
    x = x[:, : most_bins // _FEWEST_AN_INPUT]
    count = min(most_bins // max(1, x.shape[1]), _MOST_AN_INPUT)
    edges = np.quantile(x[:: 1 + len(x) // 512], np.arange(1, count) / count, axis=0)
    bins = (x > edges[:, None]).sum(axis=0, dtype=np.uint8)
    halves = [(is_high, ~is_high) for is_high in (x > x.mean(axis=0)).T[:_CROSSED]]
    quadrants = [one & other for first, second in combinations(halves, 2) for one in first for other in second]
    coarse = [np.ones(len(x), bool), *(half for both in halves for half in both), *quadrants]
    sets = np.column_stack([*coarse, *(bins == each for each in range(count))])
    return np.asarray(sets[:, sets.any(axis=0)])
