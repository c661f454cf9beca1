"""Judges a model's policies by the returns of whole greedy episodes, and keeps the best on the server."""

from __future__ import annotations

import math
import statistics
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from tdstream.estimators.estimate import Estimate, Policy
from tdstream.store.returns import Realised, Returns

FEWEST, ENOUGH, MOST = 3, 10, 30  # episodes: to reject a policy, to prefer it, and to decide a close contest
_LARGEST_POLICY = 8 << 20  # bytes. One larger value would hold the server up
_Z = 1.96


@dataclass(frozen=True)
class VersionReturns:
    """The undiscounted return of a version's greedy episodes: their mean, and its 95% interval."""

    version: int
    episodes: int
    mean: float
    low: float | None
    high: float | None


def summary(realised: Realised) -> list[VersionReturns]:
    def of(version: int, returns: list[float]) -> VersionReturns:
        mean, count = statistics.fmean(returns), len(returns)
        if count < FEWEST:
            return VersionReturns(version, count, mean, None, None)
        # Student's quantile, by its series in 1/n: a worker's machine has no SciPy.
        quantile = _Z + 2.37 / (count - 1) + 2.82 / (count - 1) ** 2 + 3.6 / (count - 1) ** 3
        margin = quantile * math.sqrt(statistics.variance(returns) / count)
        return VersionReturns(version, count, mean, mean - margin, mean + margin)

    return [of(*each) for each in realised.returns.items()]


def is_better(new: Sequence[float], best: Sequence[float]) -> bool | None:
    """None while more episodes are needed."""
    if len(new) < FEWEST:
        return None
    if len(best) < FEWEST:
        return True
    lead = statistics.fmean(new) - statistics.fmean(best)
    doubt = math.sqrt(statistics.variance(new) / len(new) + statistics.variance(best) / len(best))
    if len(new) < ENOUGH:
        return False if lead < -2 * doubt else None
    if abs(lead) >= doubt:
        return lead > 0
    return lead > 0 if len(new) >= MOST else None


def best_policy(store: Returns) -> Policy | None:
    data = store.best_policy()
    return cast(Policy, Estimate.from_bytes(data)) if data else None


class Trials:
    """One worker's part. `next` and `record` make no round trip; `share` does, from any thread."""

    def __init__(self, store: Returns) -> None:
        self._store = store
        self._best: Policy | None = None
        self._challenger: Policy | None = None
        self._winner: Policy | None = None  # has beaten the best, which the server has yet to hear
        self._known: dict[int, list[float]] = {}
        self._unsent: list[tuple[int, float]] = []
        self._sharing = threading.Lock()

    def next(self, latest: Policy) -> Policy:
        """The policy for the next greedy episode. A challenger stays until it is judged, though newer ones come."""
        best, challenger = self._winner or self._best, self._challenger or latest
        theirs, ours = self._returns(best), self._returns(challenger)
        if best and (challenger.version == best.version or len(theirs) < min(len(ours), MOST)):
            self._challenger = None if challenger.version == best.version else challenger
            return best
        verdict = is_better(ours, theirs)
        self._challenger = challenger if verdict is None else None
        if verdict:
            self._winner = challenger
        return best if best and verdict is False else challenger

    def record(self, version: int, realised: float) -> None:
        self._unsent.append((version, realised))

    def _returns(self, policy: Policy | None) -> list[float]:
        version = policy.version if policy else 0
        return self._known.get(version, []) + [value for each, value in self._unsent if each == version]

    def share(self, latest: Policy | None) -> None:
        """Sends this worker's returns and any new best, and fetches the other workers'."""
        with self._sharing:
            sent, winner, best = list(self._unsent), self._winner, self._best
            for version in {version for version, _ in sent}:
                self._store.add(version, [value for each, value in sent if each == version])
            realised = self._store.read([each.version for each in (latest, self._challenger, winner) if each])
            self._known = realised.returns
            del self._unsent[: len(sent)]
            # Another worker may have found a better one meanwhile, so the server's returns decide.
            theirs = realised.returns.get(realised.best, [])
            has_won = winner and is_better(realised.returns.get(winner.version, []), theirs)
            if winner and has_won and self._store.replace_best(realised.best, winner.version, _stored(winner)):
                self._best = winner
            elif realised.best != (best.version if best else 0):
                self._best = best_policy(self._store)
            if self._winner is winner:
                self._winner = None


def _stored(policy: Policy) -> bytes:
    """A very large one goes without its intervals."""
    data = policy.to_bytes()
    return data if len(data) <= _LARGEST_POLICY else policy.replace(jackknife=None, cross_fit=None).to_bytes()
