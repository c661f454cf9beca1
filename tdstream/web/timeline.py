"""What each of a model's kept estimates says of some states."""

from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.errors import InputError, UnavailableError
from tdstream.estimators.estimate import Estimate
from tdstream.service.retry import after
from tdstream.service.stream import Stream
from tdstream.store.estimates import Kept
from tdstream.web.views.answers import Fields, values

READING_SECONDS = 1.0  # for one request; the next goes on from there
_REMEMBERED_QUESTIONS = 8
_LEFT_OUT_BY_LSPI = ("aged_out", "unused")


class Reading(NamedTuple):
    kept: Kept
    values: Floats  # this and the bounds have a number for each state
    low: Floats
    high: Floats
    has_intervals: bool


class Timeline:
    def __init__(self, stream: Stream, model: str) -> None:
        self._stream, self._model = stream, model
        self._past: list[Kept] = []
        self._remembered = lru_cache(_REMEMBERED_QUESTIONS)(lambda *question: {})

    def of_state(self, latest: Estimate, state: Floats, signal: int) -> Fields:
        readings = self._readings(latest, state, signal)
        keys = ("values", "low", "high") if any(each.has_intervals for each in readings) else ("values",)
        found = {key: [getattr(each, key)[0] for each in readings] for key in keys}
        return found | {"times": [each.kept.published for each in readings]}

    def convergence(self, latest: Estimate, states: Floats, signal: int) -> list[Fields]:
        readings = self._readings(latest, states, signal)
        return [_measures(each, before, signal) for before, each in pairwise([None, *readings]) if each]

    def _readings(self, latest: Estimate, states: Floats, signal: int) -> list[Reading]:
        """Up to the `latest` that queries get. While the server is away, only those that have been read."""
        known: dict[tuple[int, float], Reading | None] = self._remembered(states.tobytes(), signal)
        is_late = after(READING_SECONDS)
        with suppress(UnavailableError):
            self._past = [kept for kept in self._stream.past(self._model) if kept.version <= latest.version]
            for kept in reversed(self._past):  # the newest matter most
                if kept[:2] not in known and not is_late():
                    known[kept[:2]] = self._read(kept, states, signal)
        keys = [kept[:2] for kept in self._past]
        for key in known.copy().keys() - keys:
            known.pop(key, None)
        return [reading for key in keys if (reading := known.get(key))]

    def _read(self, kept: Kept, states: Floats, signal: int) -> Reading | None:
        if not ((estimate := self._stream.kept_estimate(kept, self._model)) and estimate.transitions):
            return None
        with suppress(InputError):  # the model may have had other features then
            found, unbounded = values(estimate, states, signal), np.full(len(states), np.inf)
            bounds = found.get("low", -unbounded), found.get("high", unbounded)
            return Reading(kept, found["values"], *bounds, estimate.has_intervals)
        return None


def _measures(now: Reading, before: Reading | None, signal: int) -> dict[str, Any]:
    """A state with no interval counts as having an endless margin, so the median is null if half of them have none."""
    kept, margins = now.kept, (now.high - now.low) / 2
    changes = abs(now.values - before.values) if before else np.empty(0)
    valued, changes = now.values[~np.isnan(now.values)], changes[~np.isnan(changes)]
    return {
        "time": kept.published,
        "transitions": sum(kept.coverage.get(key, 0) for key in ("transitions", *_LEFT_OUT_BY_LSPI)),
        "mean": valued.mean() if len(valued) else None,
        "change": np.median(changes) if len(changes) else None,
        "margin": np.median(margins),
        "bounded": np.isfinite(margins).mean() if now.has_intervals else None,
        "held_out": kept.held_out and np.ravel(kept.held_out["error"])[signal],
    }
