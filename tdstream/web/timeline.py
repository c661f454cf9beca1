"""What each of a model's kept estimates says of some states."""

import zlib
from contextlib import suppress
from functools import lru_cache
from itertools import dropwhile, pairwise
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


class Makeup(NamedTuple):
    """What an estimate's model was then."""

    variant: str | None
    algorithm: str
    gamma: float
    features: int  # a digest
    is_designed: bool

    @staticmethod
    def of(estimate: Estimate) -> "Makeup":
        features, variant = estimate.features, estimate.coverage.get("variant")
        digest = zlib.crc32(repr(features.describe()).encode())
        return Makeup(variant, estimate.algorithm, estimate.gamma, digest, features.is_designed)

    def change_from(self, before: "Makeup") -> str | None:
        if self.algorithm != before.algorithm:
            return f"{before.algorithm} → {self.algorithm}"
        if self.gamma != before.gamma:
            return f"γ {before.gamma:g} → {self.gamma:g}"
        if self.features != before.features and not (self.is_designed and before.is_designed):
            return "new features"
        if self.variant != before.variant:  # a policy's design may differ at every solve, which is no news
            return "rebuilt" if self.features == before.features else "redesigned"
        return None


class Reading(NamedTuple):
    kept: Kept
    makeup: Makeup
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
        """One that cannot be read leaves a gap, or the value before it would seem to have lasted."""
        past = list(dropwhile(lambda pair: not pair[1], self._readings(latest, state, signal)))
        readings = [each for _, each in past if each]
        keys = ("values", "low", "high") if any(each.has_intervals for each in readings) else ("values",)
        found = {key: [each and getattr(each, key)[0] for _, each in past] for key in keys}
        changes = [
            {"time": now.kept.published, "what": what}
            for before, now in pairwise(readings)
            if (what := now.makeup.change_from(before.makeup))
        ]
        return found | {"times": [kept.published for kept, _ in past], "changes": changes}

    def convergence(self, latest: Estimate, states: Floats, signal: int) -> list[Fields]:
        # A held-out error may be added to an estimate after it was read.
        readings = [each._replace(kept=kept) for kept, each in self._readings(latest, states, signal) if each]
        return [_measures(each, before, signal) for before, each in pairwise([None, *readings]) if each]

    def _readings(self, latest: Estimate, states: Floats, signal: int) -> list[tuple[Kept, Reading | None]]:
        """Up to the `latest` that queries get. While the server is away, only those that have been read."""
        known: dict[tuple[int, float], Reading | None] = self._remembered(states.tobytes(), signal)
        is_late = after(READING_SECONDS)
        with suppress(UnavailableError):
            self._past = [kept for kept in self._stream.past(self._model) if kept.version <= latest.version]
            for kept in reversed(self._past):  # the newest matter most
                if kept[:2] not in known and not is_late():
                    known[kept[:2]] = self._read(kept, states, signal)
        past = self._past
        for key in known.copy().keys() - {kept[:2] for kept in past}:
            known.pop(key, None)
        return [(kept, known.get(kept[:2])) for kept in past]

    def _read(self, kept: Kept, states: Floats, signal: int) -> Reading | None:
        if not ((estimate := self._stream.kept_estimate(kept, self._model)) and estimate.transitions):
            return None
        with suppress(InputError):  # the model may have had other features then
            found, unbounded = values(estimate, states, signal), np.full(len(states), np.inf)
            bounds = found.get("low", -unbounded), found.get("high", unbounded)
            return Reading(kept, Makeup.of(estimate), found["values"], *bounds, estimate.has_intervals)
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
