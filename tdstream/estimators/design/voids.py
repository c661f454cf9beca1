"""Finds the holes that no coarse grid of two columns shows: narrow gaps, and boxes of any number of inputs.

A box is a void if many rows fall in it once the columns are shuffled, and next to none do as they are.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.counters import STRAYS
from tdstream.estimators.design.folds import Folds
from tdstream.estimators.design.holes import holes_in
from tdstream.features.boxes import Box, inside, without
from tdstream.features.holes import Holes
from tdstream.features.inputs import Inputs
from tdstream.numerics.box_search import BoxSearch

_EXPECTED, _EXPECTED_A_SIDE = 15, 5  # visits: the more sides, the more boxes there are to be empty by chance
_STRAY_SHARE = 0.02  # the most rows in a void for each that is expected
_BESIDE_A_GAP = (0, 20), (STRAYS, 50)  # with so many strays in it, so many visits
_MOST_ROWS, _MOST_NUMBERS, _MOST_INPUTS = 32_768, 1_000_000, 128
_PAIRED, _TRIPLES_ROWS, _MOST_FAILURES = 32, 6e7, 6
_MOST_GAPS, _MOST_SIDES = 64, 72
_ROWS_A_SIDE = 250  # each side may turn away a part of an ordinary row
_THIN, _MOST_THIN = 0.4, 3  # of the rows that are expected
_MARGIN = 4  # visits
_EMPTINESS = 4.0  # how much more a row counts against a box than a shuffled one for it, once it is nearly empty


class Voids(NamedTuple):
    holes: dict[str, Any] | None  # the arguments of `Holes`
    empty: list[Box]
    thin: list[Box]  # these have rows, but far fewer than the rest


def voids_in(folds: Folds, inputs: Inputs, x: Floats, among: Array) -> Voids:
    """In the `among` of the sample's inputs `x`, of which the strongest come first."""
    shares = np.zeros(folds.states.shape[1])
    np.maximum.at(shares, inputs.owners[among], 1 / np.arange(2, 2 + len(among)))
    holes, visits, x = holes_in(folds, inputs, shares), _visits_a_row(folds, x), x[: folds.rows]
    numbers = [each for each in among.tolist() if each < inputs.numeric and inputs.is_plain[each]]
    gaps = sorted(
        (
            (shares[inputs.owners[each]] * (high - low), each, low, high)
            for each in numbers
            for low, high in _gaps(x[:, each], visits[each])
        ),
        reverse=True,
    )
    found: list[Box] = [((each, low, True), (each, high, False)) for _, each, low, high in gaps[:_MOST_GAPS]]

    step, random = 1 + folds.rows // min(_MOST_ROWS, _MOST_NUMBERS // len(shares)), np.random.default_rng(0)
    shuffled = np.column_stack([random.permutation(column) for column in folds.states[: folds.rows : step].T])
    shuffled = shuffled[~Holes(inputs, **holes).hold(shuffled)] if holes else shuffled
    empty, thin = _boxes(x, x[::step], inputs(shuffled), among[:_MOST_INPUTS], visits * step)
    return Voids(holes, found + empty, thin)


def _boxes(whole: Floats, real: Floats, shuffled: Floats, among: Array, visits: Floats) -> tuple[list[Box], list[Box]]:
    """The empty and the thin. `real` is a part of the `whole` sample, whose rows each stand for some `visits`."""
    x, thinning = np.vstack([real, shuffled]), len(whole) / len(real)
    search, is_real = BoxSearch(x, among), np.arange(len(x)) < len(real)
    search.terms = np.array([is_real, ~is_real], float)

    def as_void(box: Box) -> Box | None:
        a_row = min([1.0, *(visits[each] for each, _, _ in box)])
        expected = search.terms[1] @ inside(x, box)
        if not box or expected * a_row < _EXPECTED + _EXPECTED_A_SIDE * len(box):
            return None
        void = _narrowed(box, real, round(_MARGIN / a_row))
        is_empty = inside(whole, void).sum() <= min(STRAYS, _STRAY_SHARE * expected * thinning)
        return void if is_empty and search.terms[1] @ inside(x, void) else None

    starts = search.starts(_deficit, _PAIRED, round(np.cbrt(_TRIPLES_ROWS / (len(x) + 4000))))
    sides, failures, empty, thin = min(_MOST_SIDES, 6 + len(whole) // _ROWS_A_SIDE), 0, list[Box](), list[Box]()
    while starts and sides > 0 and failures < _MOST_FAILURES:
        box = search.climbed(_deficit, starts[0])
        is_promising = _deficit(search.terms @ inside(x, box)) > 2 * _EXPECTED
        box = sparse = search.sharpened(_deficit, box) if is_promising else ()
        seen, expected = search.terms @ inside(x, sparse)
        if void := as_void(box) or as_void(box := search.sharpened(partial(_deficit, emptiness=_EMPTINESS), box)):
            empty.append(void)
            sides -= len(void) + int(inside(whole, void).sum())
            search.terms[1, inside(x, box)] = 0
            starts[0] = search.start_like(_deficit, starts[0])
        else:
            starts, failures = starts[1:], failures + 1
        if sparse and seen * thinning > STRAYS and seen < _THIN * expected and sparse not in thin:
            thin.append(sparse)
    return empty, thin[:_MOST_THIN]


def _deficit(sums: Floats, emptiness: float = 1.0) -> Floats:
    real, shuffled = np.sqrt(sums)
    return np.asarray(2 * np.square((shuffled - emptiness * real).clip(0)))


def _visits_a_row(folds: Folds, x: Floats) -> Floats:
    """For each input. Rows that stay within a tenth of a standard deviation or so are one visit."""
    rows = np.arange(0, folds.rows, 1 + folds.rows // 4096)
    moves = (abs(x[folds.following[rows]] - x[rows]) / 0.2).clip(max=1)
    return np.asarray(np.where(folds.goes_on[rows, None], moves, 1).mean(axis=0).clip(1 / folds.rows))


def _narrowed(box: Box, x: Floats, margin: int) -> Box:
    """Each side is moved in by as much as it would have to move out to meet `margin` rows.

    That is next to nothing at a sharp edge, and far where the rows only thin out, and new ones will come further in.
    """
    narrowed = []
    for place, (each, at, above) in enumerate(box):
        beyond = (x[inside(x, without(box, place)), each] - at) * (-1 if above else 1)
        nearest = np.sort(beyond[beyond >= 0])[:margin]
        step = float(np.ptp(nearest)) if len(nearest) else 0.0
        narrowed.append((each, at + step if above else at - step, above))
    return tuple(narrowed)


def _gaps(column: Floats, visits: float) -> Iterator[tuple[float, float]]:
    """Ranges that hold a few strays at most, though as wide a range on each side has many visits."""
    values = np.sort(column)
    distinct = values[np.append(True, np.diff(values) > 0)]
    if len(steps := np.diff(distinct)) < 2:
        return
    step = np.median(steps[:: 1 + len(steps) // 4096])
    if not (is_lattice := (abs(steps - step) < 0.01 * step).mean() > 0.5):
        values, visits = distinct, min(1.0, visits * len(values) / len(distinct))  # a new value may lie between any two
    is_wide = np.zeros(len(values) - 1, bool)  # from each value to the next
    for strays, beside in _BESIDE_A_GAP:
        many, reach = int(beside / visits), strays + 1
        count = max(0, len(values) - 2 * many - reach)
        before, low, high, after = (
            values[start : start + count] for start in (0, many, many + reach, 2 * many + reach)
        )
        firsts = many + np.flatnonzero(high - low > np.maximum(np.maximum(low - before, after - high), 1.5 * step))
        places = firsts[:, None] + np.arange(reach)
        widths = values[places + 1] - values[places]  # those at either end may be ordinary
        is_wide[places[widths > np.maximum(widths.sum(axis=1, keepdims=True) / beside, 1.5 * step)]] = True
    edge, wide = step / 2 if is_lattice else step, np.flatnonzero(is_wide)
    for run in np.split(wide, np.flatnonzero(np.diff(wide) > STRAYS) + 1) if len(wide) else ():
        yield float(values[run[0]] + edge), float(values[run[-1] + 1] - edge)
