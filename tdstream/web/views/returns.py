"""In words: why a version of a policy that has earned more is not called the best."""

from collections.abc import Sequence

from tdstream.service.publishing.trials import ENOUGH, MOST, VersionReturns


def challenge(returns: Sequence[VersionReturns], best_version: int | None) -> str | None:
    """None if no version has a higher mean than the best."""
    best = next((each for each in returns if each.version == best_version), None)
    rival = max(returns, key=lambda each: (each.mean, each.version), default=None)
    if not (best and rival and rival.mean > best.mean):
        return None
    if rival.episodes < ENOUGH:
        why = f"a version needs {ENOUGH} greedy episodes to become the best, and it has {rival.episodes}"
    else:
        why = f"no follower has confirmed its lead, which takes up to {MOST} greedy episodes"
    return f"Version {rival.version} has a higher mean, but {why}."
