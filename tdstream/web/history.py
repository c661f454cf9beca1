"""How a model's estimates settled, measured on those that the server keeps."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.labels import label_code
from tdstream.data.numbers import Array
from tdstream.errors import TdstreamError
from tdstream.estimators.estimate import Estimate
from tdstream.service.retry import after
from tdstream.service.stream import Stream
from tdstream.web.extents import Extent, extents

REFRESH_SECONDS = 0.2
_PROBES = 128
_MOST_PROBE_NUMBERS = 1 << 16
_LEFT_OUT_BY_LSPI = ("aged_out", "unused")


class Point(NamedTuple):
    """Each measure holds one number for each reward signal, or NaN."""

    time: float | None
    transitions: int
    mean: Array
    change: Array  # since the point before it, when it was measured
    margin: Array
    bounded: Array  # the share of the probes that have an interval
    held_out: Array


class History:
    """A point for each kept estimate, so it thins as they do, and is the same after a restart."""

    def __init__(self, stream: Stream, model: str) -> None:
        self._stream, self._model = stream, model
        self._points: dict[tuple[int, float], Point | None] = {}  # by version and time
        self._previous: Estimate | None = None

    def refresh(self, latest: Estimate) -> None:
        """Measures for a moment. After a restart, it takes several calls to reach the latest."""
        if (latest.version, latest.published) in self._points:
            return
        past, is_late = (
            {(each.version, each.published): each for each in self._stream.past(self._model)},
            after(REFRESH_SECONDS),
        )
        points = {key: point for key, point in self._points.items() if key in past}
        for key, kept in past.items():
            if key not in points and not is_late():
                is_latest = key == (latest.version, latest.published)
                points[key] = self._measured(
                    latest if is_latest else self._stream.kept_estimate(kept, self._model), kept.held_out
                )
        self._points = points

    def _measured(self, estimate: Estimate | None, held_out: dict[str, Any] | None) -> Point | None:
        if not (estimate and estimate.transitions):
            return None
        previous, self._previous = self._previous, estimate
        # A model may refuse made-up states: sparse indices, or ones that the user's function does not expect.
        with suppress(TdstreamError):
            return _measure(estimate, previous, held_out)
        return None

    def points(self, signal: int) -> list[dict[str, Any]]:
        return [
            {key: value[signal] if isinstance(value, np.ndarray) else value for key, value in point._asdict().items()}
            for point in self._points.values()
            if point
        ]


def _measure(estimate: Estimate, previous: Estimate | None, held_out: dict[str, Any] | None) -> Point:
    states = _probes(estimate)
    values = estimate.value(states).reshape(len(states), -1)
    before = previous.value(states).reshape(values.shape) if previous else np.nan
    margins = abs(values - estimate.interval(states)[0].reshape(values.shape))
    mean, is_bounded = _over_probes(np.ma.mean, values), np.isfinite(margins)
    # Medians, because a few probes in corners that the data hardly reaches would swamp a mean.
    change, margin = (
        _over_probes(np.ma.median, abs(values - before)),
        np.median(np.where(is_bounded, margins, np.inf), axis=0),
    )
    bounded = is_bounded.mean(axis=0) if estimate.has_intervals else np.full(mean.shape, np.nan)
    error = np.full(mean.shape, held_out["error"] if held_out else np.nan, float)
    seen = estimate.transitions + sum(estimate.coverage.get(key, 0) for key in _LEFT_OUT_BY_LSPI)
    return Point(estimate.published, seen, mean, change, np.where(np.isfinite(margin), margin, np.nan), bounded, error)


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
