"""Publishing an estimate, and thinning the earlier ones so that the gaps between them grow with their age."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tdstream.errors import TdstreamError
from tdstream.estimators.estimate import Estimate
from tdstream.service.plan import Plan
from tdstream.store.estimates import Estimates, Kept, Posted

log = logging.getLogger(__name__)

MOST_KEPT = 512
LEFT_BY_THINNING = 7 / 8  # so that it is rare
YOUNG_SECONDS = 10.0


def publish(
    plan: Plan,
    name: str,
    token: str,
    estimate: Estimate,
    coverage: dict[str, Any],
    held_out: dict[str, Any] | None = None,
    unscored: bool = False,
) -> Posted:
    estimates, budget = Estimates(plan.shards[0], plan.record.models[name].id), plan.past_bytes
    estimate = estimate.replace(columns=plan.columns)
    lineage = plan.lineage(name)
    variants = (each for each in (lineage.serving, lineage.successor) if each and each.id == coverage.get("variant"))
    record = {
        "published": time.time(),
        "coverage": coverage,
        "diagnostics": estimate.diagnostics,
        "revision": next((each.revision for each in variants), 0),
        "held_out": held_out,
        "watched": _watched(plan, estimate),
    }
    published = estimates.publish(token, record, estimate.to_bytes(), unscored)
    if published.kept > MOST_KEPT or published.kept_bytes > budget:
        kept = estimates.kept()
        left = thinned(kept, int(LEFT_BY_THINNING * MOST_KEPT), int(LEFT_BY_THINNING * budget))
        versions = {each.version for each in left}
        estimates.thin(token, [each for each in kept if each.version not in versions], sum(each.size for each in left))
    return Posted(published.version, record, None, held_out, unscored=unscored)


def thinned(kept: Sequence[Kept], most: int, most_bytes: int) -> list[Kept]:
    """Each step drops the one that leaves the smallest gap for its age. The first goes last, and the latest never."""
    left, size = list(kept), sum(each.size for each in kept)
    times = np.array([each.published for each in kept])
    while len(left) > 1 and (len(left) > most or size > most_bytes):
        gaps = (times[2:] - times[:-2]) / (np.abs(times[-1] - times[1:-1]) + YOUNG_SECONDS)
        place = 1 + int(gaps.argmin()) if len(gaps) else 0
        size, times = size - left.pop(place).size, np.delete(times, place)
    return left


def _watched(plan: Plan, estimate: Estimate) -> list[dict[str, Any]]:
    found = []
    for name, state in plan.watched.items():
        signals = estimate.signals or (None,)
        try:
            answers = np.reshape([estimate.value(state), *estimate.interval(state)], (3, -1))
        except TdstreamError as error:  # a state that this model refuses must not cost it its estimate
            log.debug("the watched state %s has no value: %s", name, error)
            answers = np.full((3, len(signals)), np.nan)
        for signal, numbers in zip(signals, answers.T.tolist(), strict=True):
            value, low, high = (number if math.isfinite(number) else None for number in numbers)
            found.append({"name": name, "signal": signal, "value": value, "low": low, "high": high})
    return found
