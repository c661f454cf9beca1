"""Looks for the box of inputs whose rows stand out most, by a score of their sums.

Coarse cells of one, two and three inputs give the starts. From each, one input's range is changed at a time while the
score climbs. That is done in bins, and then each side is moved to the very row at which it belongs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import combinations

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.features.boxes import Box, inside, without

BINS = 32
_CELLS = 8  # along each of several inputs
_TAIL, _LOOKED_AT, _BLOCK_ROWS = 0.002, 2048, 4096
_MOST_STARTS, _MOST_CLIMBED, _MOST_STEPS, _MOST_PASSES = 32, 64, 12, 3
_SIDE_COST = 8.0  # what chance alone may add to the score by a well placed side
_LOW, _HIGH = np.triu_indices(BINS + 1, 1)  # every range of bins

Ranges = dict[int, tuple[int, int]]  # for some inputs, the first bin and the one after the last
Score = Callable[[Floats], Floats]  # from (C, ...) sums to a squared number of standard errors


class BoxSearch:
    """In the `among` of the inputs `x`, of which the likeliest come first. Set `terms` to what is summed, (C, n)."""

    def __init__(self, x: Floats, among: Array) -> None:
        low, high = np.quantile(x[:: 1 + len(x) // _LOOKED_AT, among], [_TAIL, 1 - _TAIL], axis=0)
        for place in np.flatnonzero(low == high):  # such as the flag of a rare label
            low[place], high[place] = x[:, among[place]].min(), x[:, among[place]].max()
        varies = low < high
        self._x, self.inputs, self.terms = x, among[varies], np.empty((0, len(x)))
        self._low, self._width = low[varies], (high - low)[varies] / BINS
        self._bins = np.empty((len(self.inputs), len(x)), np.uint8)
        for start in range(0, len(x), _BLOCK_ROWS):
            self._bins[:, start : start + _BLOCK_ROWS] = self.bins(x[start : start + _BLOCK_ROWS]).T

    def bins(self, x: Floats) -> Array:
        """(n, inputs)"""
        scaled = (x.take(self.inputs, axis=1) - self._low) / self._width
        return np.asarray(scaled.clip(0, BINS - 1, out=scaled).astype(np.uint8))

    def starts(self, score: Score, paired: int, tripled: int) -> list[Box]:
        """The best cell of each input, and of each two and three among the first so many; the best of those first."""
        count = len(self._bins)
        crosses = (
            combinations(range(min(first, count)), size) for size, first in enumerate((count, paired, tripled), 1)
        )
        found = [cell for each in crosses for cell in self._best_cells(score, list(each))]
        return [self._box_of(ranges) for _, ranges in sorted(found, key=lambda each: -each[0])[:_MOST_STARTS]]

    def start_like(self, score: Score, start: Box) -> Box:
        """The cell of the same inputs that is now the best."""
        return self._box_of(next(self._best_cells(score, [tuple(self._ranges_of(start))]))[1])

    def climbed(self, score: Score, start: Box) -> Box:
        """Its sides are at the edges of bins."""
        return self._box_of(self._climbed(score, self._ranges_of(start)))

    def _box_of(self, ranges: Ranges) -> Box:
        return tuple(
            (int(self.inputs[each]), float(self._low[each] + edge * self._width[each]), edge == span[0])
            for each, span in ranges.items()
            for edge in span
            if 0 < edge < BINS
        )

    def _ranges_of(self, box: Box) -> Ranges:
        ranges: Ranges = {}
        for own, at, above in box:
            each = int(np.flatnonzero(self.inputs == own)[0])
            (low, high), edge = ranges.get(each, (0, BINS)), round((at - self._low[each]) / self._width[each])
            low, high = (min(max(edge, 0), high - 1), high) if above else (low, max(min(edge, BINS), low + 1))
            ranges[each] = low, high
        return ranges

    def _best_cells(self, score: Score, crosses: list[tuple[int, ...]]) -> Iterator[tuple[float, Ranges]]:
        if not crosses:
            return
        size, best, cells = len(crosses[0]), np.full(len(crosses), -np.inf), np.zeros((2, len(crosses)), int)
        side = BINS if size == 1 else _CELLS
        tables = [
            _sums(_codes(self._bins[list(cross)] // (BINS // side), side), self.terms, side**size) for cross in crosses
        ]
        sums = np.stack(tables, axis=1)
        while side > 1:  # each time with cells of twice the width
            scores = score(sums) - 2 * np.log(sums[0].size)  # the best of many is that much better by chance
            is_better = scores.max(axis=1) > best
            best, cells = (
                np.maximum(best, scores.max(axis=1)),
                np.where(is_better, [scores.argmax(axis=1), np.full(len(best), side)], cells),
            )
            side //= 2
            halves = sums.reshape(*sums.shape[:2], *[side, 2] * size)
            sums = halves.sum(axis=tuple(range(3, halves.ndim, 2))).reshape(*sums.shape[:2], -1)
        for cross, own, cell, along in zip(crosses, best.tolist(), *cells.tolist(), strict=True):
            width = BINS // along
            firsts = (cell // along**power % along * width for power in reversed(range(size)))
            yield own, {each: (first, first + width) for each, first in zip(cross, firsts, strict=True)}

    def _climbed(self, score: Score, start: Ranges) -> Ranges:
        ranges, tried = dict(start), sorted({*range(min(len(self._bins), _MOST_CLIMBED)), *start})
        costs = _SIDE_COST * ((_LOW > 0) * 1.0 + (_HIGH < BINS))
        for _ in range(_MOST_STEPS):
            running = np.zeros((len(self.terms), len(tried), BINS + 1))
            running[:, :, 1:] = self._histograms(ranges, tried).cumsum(axis=2)
            scores = score(running[:, :, _HIGH] - running[:, :, _LOW]) - costs
            present = [_place_of(*ranges.get(each, (0, BINS))) for each in tried]
            gains = scores - scores[np.arange(len(tried)), present, None]
            place, best = np.unravel_index(gains.argmax(), gains.shape)
            if gains[place, best] < 1:
                break
            ranges[tried[place]] = int(_LOW[best]), int(_HIGH[best])
            ranges = {each: span for each, span in ranges.items() if span != (0, BINS)}
        return ranges

    def _histograms(self, ranges: Ranges, tried: list[int]) -> Floats:
        """(C, tried, bins): along each input, of the rows that are in the ranges of all the others."""
        holds = {each: (self._bins[each] >= low) & (self._bins[each] < high) for each, (low, high) in ranges.items()}
        rows = self._rows(holds.values())
        terms, tables = self.terms.take(rows, axis=1), []
        for each in tried:
            if each in holds:
                own = self._rows(held for other, held in holds.items() if other != each)
                tables.append(_sums(self._bins[each].take(own), self.terms.take(own, axis=1), BINS))
            else:
                tables.append(_sums(self._bins[each].take(rows), terms, BINS))
        return np.stack(tables, axis=1)

    def _rows(self, holds: Iterable[Array]) -> Array:
        return np.flatnonzero(np.logical_and.reduce([np.ones(len(self._x), bool), *holds]))

    def sharpened(self, score: Score, start: Box) -> Box:
        return sharpened(self._x, start, lambda rows: score(self.terms.take(rows, axis=1).cumsum(axis=1)))


def sharpened(x: Floats, start: Box, running_scores: Callable[[Array], Floats]) -> Box:
    """With each side half way between the two rows where it does best, and without those that do next to nothing.

    `running_scores` of some rows are those of the first one, of the first two, and so on.
    """
    box, settled = list(start), 0
    for place in [*reversed(range(len(box)))] * _MOST_PASSES:  # a side's best place depends on the others
        if settled == len(box):
            break
        each, _, above = box[place]
        rows, sign = np.flatnonzero(inside(x, without(box, place))), -1 if above else 1
        column = x[:, each].take(rows)
        order, at = np.argsort(sign * column), sign * np.inf
        column = column.take(order)
        if len(ends := np.flatnonzero(np.diff(column))):
            scores = running_scores(rows.take(order))
            if scores[last := ends[scores[ends].argmax()]] > scores[-1] + _SIDE_COST:
                at = float(column[last : last + 2].mean())
        settled, box[place] = 1 + settled * (at == box[place][1]), (each, at, above)
    return tuple(sorted(side for side in box if np.isfinite(side[1])))


def _place_of(low: int, high: int) -> int:
    return low * BINS - low * (low - 1) // 2 + high - low - 1


def _codes(bins: Array, side: int) -> Array:
    codes = bins[0].astype(np.int16)
    for each in bins[1:]:
        codes = codes * side + each
    return np.asarray(codes)


def _sums(codes: Array, terms: Floats, size: int) -> Floats:
    codes = codes.astype(np.intp)
    return np.array([np.bincount(codes, each, size) for each in terms])
