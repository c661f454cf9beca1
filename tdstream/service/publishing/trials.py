"""Judges a model's policies by the returns of whole greedy episodes, and keeps the best on the server."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from tdstream.estimators.estimate import Estimate, Policy
from tdstream.store.returns import Realised, Returns

FEWEST, ENOUGH, MOST = 3, 10, 30  # episodes: to reject a policy, to prefer it, and to decide a close contest
_LARGEST_POLICY = 8 << 20  # bytes. One larger value would hold the server up
_CONTENDERS = 6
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
        mean, count = float(np.mean(returns)), len(returns)
        if count < FEWEST:
            return VersionReturns(version, count, mean, None, None)
        # Student's quantile, by its series in 1/n: a worker's machine has no SciPy.
        quantile = _Z + 2.37 / (count - 1) + 2.82 / (count - 1) ** 2 + 3.6 / (count - 1) ** 3
        margin = quantile * _error(returns)
        return VersionReturns(version, count, mean, mean - margin, mean + margin)

    return [of(*each) for each in realised.returns.items()]


def is_better(new: Sequence[float], best: Sequence[float]) -> bool | None:
    """None while more episodes are needed."""
    if len(new) < FEWEST:
        return None
    if len(best) < FEWEST:
        return True
    lead, doubt = float(np.mean(new) - np.mean(best)), math.hypot(_error(new), _error(best))
    if len(new) < ENOUGH:
        return False if lead < -2 * doubt else None
    if abs(lead) >= doubt:
        return lead > 0
    return lead > 0 if len(new) >= MOST else None


def _error(returns: Sequence[float]) -> float:
    return float(np.std(returns, ddof=1) / math.sqrt(len(returns)))


def best_policy(store: Returns) -> Policy | None:
    data = store.best_policy()
    return cast(Policy, Estimate.from_bytes(data)) if data else None


class Trials:
    """One worker's part. `next` and `record` make no round trip; `share` does, from any thread."""

    def __init__(self, store: Returns) -> None:
        self._store = store
        self._best: Policy | None = None  # as the server has it
        self._challenger: Policy | None = None
        self._tried: tuple[Policy, ...] = ()  # lately, and so able to become the best
        self._known: dict[int, list[float]] = {}
        self._unsent: list[tuple[int, float]] = []
        self._sharing = threading.Lock()

    def next(self, latest: Policy) -> Policy:
        """The policy for the next greedy episode. A challenger stays until it is judged, though newer ones come."""
        best, challenger = self._leader(self._returns), self._challenger or latest
        theirs, ours = self._returns(best), self._returns(challenger)
        is_open = not (best and best.version == challenger.version) and is_better(ours, theirs) is None
        self._challenger = challenger if is_open else None
        needs_more = len(theirs) < min(len(ours), MOST)  # the best, too, must be known well enough to be beaten
        chosen = best if best and (needs_more or not is_open) else challenger
        self._tried = (*(each for each in self._tried if each.version != chosen.version), chosen)[-_CONTENDERS:]
        return chosen

    def record(self, version: int, realised: float) -> None:
        self._unsent.append((version, realised))

    @property
    def are_all_alike(self) -> bool:
        """Whether several episodes have been tried, and all returned the same."""
        returns = [value for policy in self._tried for value in self._returns(policy)]
        return len(returns) >= FEWEST and min(returns) == max(returns)

    def _returns(self, policy: Policy | None) -> list[float]:
        version = policy.version if policy else 0
        return self._known.get(version, []) + [value for each, value in self._unsent if each == version]

    def _leader(self, returns: Callable[[Policy | None], list[float]]) -> Policy | None:
        leader = self._best
        for policy in self._tried:
            leader = policy if is_better(returns(policy), returns(leader)) else leader
        return leader

    def share(self, latest: Policy | None) -> None:
        """Sends this worker's returns, fetches the other workers', and replaces the best if they show a better."""
        with self._sharing:
            sent = list(self._unsent)
            for version in {version for version, _ in sent}:
                self._store.add(version, [value for each, value in sent if each == version])
            best, known = self._store.read([each.version for each in (latest, *self._tried) if each])
            self._known = known
            del self._unsent[: len(sent)]
            if best != (self._best.version if self._best else 0):
                self._best = best_policy(self._store)
            leader = self._leader(lambda policy: known.get(policy.version, []) if policy else [])
            is_new = leader and leader is not self._best and leader.version != best
            if leader and is_new and self._store.replace_best(best, leader.version, _stored(leader)):
                self._best = leader


def _stored(policy: Policy) -> bytes:
    """A very large one goes without its intervals."""
    data = policy.to_bytes()
    return data if len(data) <= _LARGEST_POLICY else policy.replace(jackknife=None, cross_fit=None).to_bytes()
