"""Finite parts of an endless source."""

from collections.abc import Iterable, Iterator

import numpy as np

from tdstream.data.transitions import Transitions


def first_transitions(source: Iterable[Transitions], count: int) -> Iterator[Transitions]:
    """Exactly `count` rows."""
    for batch in source:
        yield batch[:count]
        count -= len(batch)
        if count <= 0:
            return


def first_episodes(source: Iterable[Transitions], count: int, lanes: int = 1) -> Iterator[Transitions]:
    """Exactly `count` whole episodes from one of this package's sources, which has `lanes` lanes.

    Each lane has its share fixed beforehand: taking the first episodes to finish would favour short ones.
    """
    owed = (count - np.arange(lanes) + lanes - 1) // lanes
    for batch in source:
        lane = np.zeros(len(batch), np.int64) if batch.trajectory is None else batch.trajectory
        ended = batch.terminated if batch.truncated is None else batch.terminated | batch.truncated
        endings_before = ended.cumsum() - ended
        endings_in_lane = endings_before - endings_before[lane.searchsorted(lane)]
        yield batch[endings_in_lane < owed[lane]]
        owed -= np.bincount(lane[ended], minlength=lanes)
        if (owed <= 0).all():
            return
