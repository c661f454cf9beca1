"""How a model's estimates settled, in bounded memory."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.labels import label_code
from tdstream.data.numbers import Array
from tdstream.errors import TdstreamError
from tdstream.estimators.estimate import Estimate
from tdstream.web.extents import Extent, extents

MOST_POINTS = 400
_PROBES = 128
_MOST_PROBE_NUMBERS = 1 << 16
_LEFT_OUT_BY_LSPI = ("aged_out", "unused")


class Point(NamedTuple):
    """Each measure holds one number for each reward signal, or NaN."""

    time: float | None
    transitions: int
    mean: Array
    change: Array
    margin: Array
    held_out: Array


class History:
    """Spans the whole run: when it is full, every other point goes and later ones are kept half as often."""

    def __init__(self) -> None:
        self._kept: list[Point] = []
        self._newest: list[Point] = []  # shown even when it is not one to keep
        self._offered = 0
        self._stride = 1
        self._previous: Estimate | None = None

    def record(self, estimate: Estimate, held_out: dict[str, Any] | None) -> None:
        if not estimate.transitions or (self._previous and self._previous.published == estimate.published):
            return
        previous, self._previous = self._previous, estimate
        # A model may refuse made-up states: sparse indices, or ones that the user's function does not expect.
        with suppress(TdstreamError):
            self.add(_measure(estimate, previous, held_out))

    def add(self, point: Point) -> None:
        if self._offered % self._stride:
            self._newest = [point]
        else:
            self._kept, self._newest = [*self._kept, point], []
        self._offered += 1
        if len(self._kept) >= MOST_POINTS:
            self._kept, self._stride = self._kept[::2], self._stride * 2

    def points(self, signal: int) -> list[dict[str, Any]]:
        return [
            {key: value[signal] if isinstance(value, np.ndarray) else value for key, value in point._asdict().items()}
            for point in self._kept + self._newest
        ]


def _measure(estimate: Estimate, previous: Estimate | None, held_out: dict[str, Any] | None) -> Point:
    states = _probes(estimate)
    values = estimate.value(states)
    before = previous.value(states) if previous else np.nan
    low, _ = estimate.interval(states)
    mean = _over_probes(np.ma.mean, values)
    # Medians, because a few probes in corners that the data hardly reaches would swamp a mean.
    change, margin = (_over_probes(np.ma.median, abs(values - other)) for other in (before, low))
    error = np.full(mean.shape, held_out["error"] if held_out else np.nan, float)
    seen = estimate.transitions + sum(estimate.coverage.get(key, 0) for key in _LEFT_OUT_BY_LSPI)
    return Point(estimate.published, seen, mean, change, margin, error)


def _probes(estimate: Estimate) -> Array:
    """States spread over the range that the model has seen, the same ones while that range holds."""
    schema = estimate.schema
    count, random = min(_PROBES, max(1, _MOST_PROBE_NUMBERS // schema.width)), np.random.default_rng(0)
    if schema.named:
        return np.column_stack([_spread(extent, random.random(count)) for extent in extents(estimate, schema.named)])
    if schema.codes:
        return schema.all_states[:: 1 + len(schema.codes) // _PROBES]
    low, high = estimate.state_range or (np.zeros(schema.width), np.full(schema.width, (schema.states or 1) - 1))
    if schema.states:
        return np.unique(np.linspace(low[0], high[0], _PROBES).round()).astype(np.int64)
    return random.uniform(low, high, (count, schema.width))


def _spread(extent: Extent, shares: Array) -> Array:
    """Values of one column, which are missing if nothing is known of it."""
    if extent.labels:
        return np.array([label_code(extent.labels[int(share * len(extent.labels))]) for share in shares])
    if extent.low is None or extent.high is None:
        return np.full(len(shares), np.nan)
    return extent.low + shares * (extent.high - extent.low)


def _over_probes(statistic: Callable[..., Any], values: Array) -> Array:
    """For each signal, of the finite values alone."""
    table = np.ma.masked_invalid(values.reshape(len(values), -1))
    return np.asarray(statistic(table, axis=0).filled(np.nan))
