"""Notices when rows no longer behave as those that automatic features were designed on.

The design's ridges silence whatever did not matter then. If it matters now, the TD errors are larger than they were.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.features import Features
from tdstream.features.base import Prior
from tdstream.numerics.observed import Background
from tdstream.numerics.returns import Probes

_CHECKED_ROWS = 4096
_SURE = 3.0  # standard errors
_TOLERATED, _SLIGHT = 0.25, 0.03  # of the design's squared errors; of the values' standard deviation


def checked_against_design(
    fields: dict[str, Any], features: Features, prior: Prior, probes: Probes | None, background: Background
) -> dict[str, Any]:
    """The fields of an estimate, with `outgrown` among its diagnostics and wider intervals if that is so."""
    slack = np.zeros(len(prior.noise)) if probes is None else _excess(features, fields["weights"], prior, probes)
    slack *= 2 * np.sqrt(background.horizon)
    # A design that saw every value alike has found out nothing.
    slack[(prior.deviation == 0) & ~np.isclose(background.bounds[0], background.bounds[1], rtol=1e-9, atol=0)] = np.inf
    if not slack.any():
        return fields
    support = fields["support"]
    diagnostics = fields["diagnostics"] | {"outgrown": True}
    return fields | {
        "support": replace(support, slack=slack + (0 if support.slack is None else support.slack)),
        "diagnostics": diagnostics,
    }


def _excess(features: Features, weights: Floats, prior: Prior, probes: Probes) -> Floats:
    """(R,) the root of what the mean squared TD error has gained, or 0 if that is slight or may be chance."""
    used = np.flatnonzero(probes.weight > 0)
    if len(rows := used[:: 1 + len(used) // _CHECKED_ROWS]) < 2:
        return np.zeros(len(prior.noise))
    errors, live = (
        probes.rewards[rows] - features.compute(probes.states[rows]).times(weights),
        rows[probes.discount[rows] > 0],
    )
    errors[probes.discount[rows] > 0] += probes.discount[live, None] * features.compute(probes.next_states[live]).times(
        weights
    )
    squares = np.square(errors * probes.ratio[rows, None])
    gained, doubt = squares.mean(axis=0) - prior.noise**2, squares.std(axis=0) / np.sqrt(len(rows))
    least = (
        _TOLERATED * prior.noise**2
        + (_SLIGHT * prior.deviation) ** 2
        + (1e-6 * abs(probes.rewards[rows]).max(axis=0)) ** 2
    )
    return np.sqrt(np.where(gained - _SURE * doubt > least, gained, 0))
