"""Two models of a stream as of the same rows, which their published estimates are only while it is at rest."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from tdstream.errors import DeadlineError
from tdstream.estimators.estimate import Estimate
from tdstream.service.plan import Plan
from tdstream.service.publishing.solvers import CheckpointedShare, Share, _coverage, _latest, _summed
from tdstream.service.retry import after
from tdstream.store.lineages import SupersededError


def together(plan: Plan, names: Sequence[str], published: Callable[[str], Estimate], timeout: float) -> list[Estimate]:
    """Their published estimates if those cover the same entries, and else new ones from their checkpoints."""
    is_late = after(timeout)
    while True:
        estimates = list(map(published, names))
        if len({tuple(each.coverage["positions"]) for each in estimates}) == 1:
            return estimates
        plan = plan.latest()
        if not any(plan.spec.models[name].estimator.needs_all_samples for name in names):
            with suppress(SupersededError):
                if solved := _from_checkpoints(plan, names):
                    return [
                        each.replace(
                            version=old.version,
                            published=time.time(),
                            coverage=old.coverage | each.coverage,
                            columns=old.columns,
                        )
                        for each, old in zip(solved, estimates, strict=True)
                    ]
        if is_late():
            raise DeadlineError(
                f"{' and '.join(names)} have not read the same rows: one is behind, or is an lspi model, which is "
                "compared only while no rows arrive"
            )
        time.sleep(0.1)


def _from_checkpoints(plan: Plan, names: Sequence[str]) -> list[Estimate] | None:
    by_shard: list[list[Share]] = []
    for shard in plan.shards:
        sources = [CheckpointedShare(plan, shard, name, plan.served(name)) for name in names]
        # A commit may come between two reads. Each further round reads only what is new, so it is quicker.
        rounds = ([source.share() for source in sources] for _ in range(10))
        if not (shares := next((each for each in rounds if len({share.position for share in each}) == 1), None)):
            return None
        by_shard.append(shares)
    return [_solved(plan, name, shares) for name, *shares in zip(names, *by_shard, strict=True)]


def _solved(plan: Plan, name: str, shares: Sequence[Share]) -> Estimate:
    variant = plan.served(name)
    estimate = _summed(_latest(plan, name, variant), name, variant, shares).estimate()
    return estimate.replace(coverage=_coverage([share.position for share in shares], estimate, {}, None))
