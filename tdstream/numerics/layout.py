"""The choices that trade memory for speed or for intervals. A checkpoint records them, so they can be retuned."""

from __future__ import annotations

from dataclasses import dataclass
from math import log

from tdstream.features import Features

DEFAULT_LANES = 32_768
DENSE_UP_TO = 2048  # sparse features beyond this many keep only the entries of A that data has touched
_INTERVAL_BYTES = 300e6
_SPARSE_INTERVALS_UP_TO = 65_536  # each group costs a sparse solve
_MANY_GROUPS_BYTES = 2.5e6
_TRACE_BYTES = 256e6
_SAMPLE_BYTES, _MOST_SAMPLED = 2e6, 16_384


@dataclass(frozen=True)
class Layout:
    groups: int  # of the jackknife; 1 for no intervals
    dense: bool  # whether A is an array
    whole_traces: bool  # otherwise a trace lists the features that it holds
    sampled: int  # rows that are kept for held-out error

    @staticmethod
    def choose(
        features: Features, unknowns: int, signals: int, lam: float, half_life: float | None, intervals: bool | None
    ) -> Layout:
        dense = features.active is None or unknowns <= DENSE_UP_TO
        size = group_bytes(unknowns, signals, dense)
        if intervals is None:
            intervals = 8 * size <= _INTERVAL_BYTES and unknowns <= _SPARSE_INTERVALS_UP_TO
        groups = 1 if not intervals else 32 if dense and 32 * size <= _MANY_GROUPS_BYTES else 8
        sampled = min(_SAMPLE_BYTES // (8 * (features.state_size + signals + 3)), _MOST_SAMPLED)
        sampled = min(sampled, half_life / log(2)) if half_life else sampled
        return Layout(groups, dense, features.active is None or (dense and lam > 0), max(64, int(sampled)))

    def lane_limit(self, features: Features) -> int:
        """How many lanes may be open at once by default: their whole traces must fit a budget."""
        affordable = int(_TRACE_BYTES // (8 * features.count)) if self.whole_traces else DEFAULT_LANES
        return max(1024, min(DEFAULT_LANES, affordable))


def group_bytes(unknowns: int, signals: int, dense: bool) -> int:
    return 8 * unknowns * (unknowns * dense + signals + 1)
