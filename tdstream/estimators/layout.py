"""How a model is laid out in memory, and whether it fits."""

from __future__ import annotations

import os
from dataclasses import dataclass

from tdstream.data.schema import Schema
from tdstream.errors import CapacityError
from tdstream.estimators.settings import DEFAULT_LANES, Settings
from tdstream.features import Features
from tdstream.features.arguments import feature_count

DENSE_UP_TO = 2048  # sparse features beyond this many keep only the entries of A that data has touched
_INTERVAL_BYTES = 300e6
_SPARSE_INTERVALS_UP_TO = 65_536  # each group costs a sparse solve
_MANY_GROUPS_BYTES = 4e6
_TRACE_BYTES = 256e6
_COPIES = 3  # the live one, the one that checkpoints compare with, and the one being solved
_SAMPLE_BYTES = 2e9


@dataclass(frozen=True)
class Layout:
    """LSTD statistics for `unknowns` weights and `signals` rewards, in `groups` groups of episodes."""

    unknowns: int
    signals: int
    groups: int
    dense: bool

    @staticmethod
    def of(features: Features, schema: Schema, settings: Settings, blocks: int = 1) -> Layout:
        """Raises CapacityError if it cannot fit. `blocks` is the number of actions, for action values."""
        unknowns, signals = feature_count(features.count * blocks, "use fewer actions"), schema.signals or 1
        dense = features.active is None or unknowns <= DENSE_UP_TO
        one_group = 8 * unknowns * (unknowns * dense + signals + 1)
        wanted = settings.intervals
        if wanted is None:
            wanted = 8 * one_group <= _INTERVAL_BYTES and unknowns <= _SPARSE_INTERVALS_UP_TO
        groups = 1 if not wanted else 16 if dense and 16 * one_group <= _MANY_GROUPS_BYTES else 8
        _require(one_group * (groups * _COPIES + 3), f"a model of {unknowns:,} features")
        return Layout(unknowns, signals, groups, dense)


def check_td_memory(features: Features, schema: Schema) -> None:
    _require(8 * features.count * (4 * (schema.signals or 1) + 2) * _COPIES, f"TD on {features.count:,} features")


def keeps_whole_traces(features: Features, settings: Settings) -> bool:
    """Otherwise a trace is a list of the features that it holds."""
    return features.active is None or (settings.lam > 0 and features.count <= DENSE_UP_TO)


def lane_limit(features: Features, settings: Settings) -> int:
    """How many lanes may be open at once. By default their dense traces must fit a budget."""
    dense_trace = keeps_whole_traces(features, settings)
    affordable = int(_TRACE_BYTES // (8 * features.count)) if dense_trace else DEFAULT_LANES
    return settings.lanes or max(1024, min(DEFAULT_LANES, affordable))


def sample_limit(features: Features) -> int:
    """How many samples' features policy iteration keeps by default in the service."""
    return int(_SAMPLE_BYTES // _sample_bytes(features))


def check_sample_memory(features: Features, samples: int) -> None:
    _require(
        samples * _sample_bytes(features), f"policy iteration on {samples:,} samples of {features.count:,} features"
    )


def _sample_bytes(features: Features) -> int:
    return 2 * (12 * features.active if features.active else 8 * features.count) + 100


def _require(needed: int, what: str) -> None:
    present = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > present:
        raise CapacityError(
            f"{what} needs {needed / 1e9:,.1f} GB, and this machine has {present / 1e9:,.1f} GB; "
            "use fewer features, sparse ones such as tiles, or TD in place of LSTD"
        )
