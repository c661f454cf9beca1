"""How much of a value rests on no data, and how far that could move it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import LARGEST, Array, Floats
from tdstream.features.base import Rows

MOSTLY = 0.5 + 1e-9
REFUTED = (
    "the weights are far from fitting a sample of all the rows: the rows are out of order, the world has changed, "
    "or these features take more data to learn a row at a time. LSTD with lambda 0 has none of those troubles"
)
CHANCY = (
    "too few rows decide the values, as when rewards are rare or have all been 0, or a few ratios are large. TD has no "
    "interval to show that, and LSTD has"
)
_NOTICEABLE = 0.01
_NEGLIGIBLE = 1e-9


@dataclass(frozen=True, eq=False)
class Support:
    """Each array has a row for each weight, unless it says otherwise. One that is absent has nothing to add."""

    tolerated: Floats  # () a value is withheld if more than this share of it rests on no data; infinite for never
    bounds: Floats  # (2, R) the least and the most that the rewards could add up to
    limits: Floats  # (2, R) a value outside these is withheld
    room: Floats  # (2, R) how far below and above its assumed value a state with no data might be
    unseen: Floats | None = None  # φ·unseen is the share of the value that comes from features with no data
    untaken: Floats | None = None  # x = φ·untaken, and x / (1 + x) is the share from actions that the log lacks
    untaken_anywhere: Floats | None = None  # () such an x for every state, where it cannot be traced to some
    trapped: Array | None = None  # features that collect reward without end
    closed: Floats | None = None  # φ·closed is the chance of reaching states that may only seem to have no way out
    falls: Floats | None = None  # (K, R) what ways out that have not come up yet might take away
    rises: Floats | None = None  # (K, R) and what they might add
    probes: Floats | None = None  # (K, P) what the data leaves standing of random weights
    probe_norms: Floats | None = None  # φ²·probe_norms is the mean of (φ·probe)² where there is no data
    probe_scale: Floats | None = None  # (R,) the size of the real weights, beside the random ones
    pull: Floats | None = None  # (K, R) how far the ridge has moved the weights
    slack: Floats | None = None  # (R,) what every interval adds for the order of the rows
    refuted: Array | None = (
        None  # (R,) the signals whose weights are far from fitting a sample of the rows, or `chancy`
    )
    chancy: Array | None = None  # (R,) those whose values a few rows decide

    def arrays(self) -> Arrays:
        return {name: array for name in self.__dataclass_fields__ if (array := getattr(self, name)) is not None}

    def unsupported(self, terms: Rows) -> Floats:
        """(n,) from 0 to 1."""
        return np.minimum(np.maximum(self._missing(terms), self._free(terms)), 1)

    def withheld(self, terms: Rows, values: Floats) -> Array | None:
        """(n, R), or None if there is surely none."""
        if not self.can_withhold:
            return None
        (low, high), may_lack_data = self._limits, self._may_lack_data(terms)
        if values.size == 1 and not may_lack_data and low.item() <= values.item() <= high.item():
            return None
        withheld: Array = (values < low) | (values > high)
        if may_lack_data:
            withheld |= (self.unsupported(terms) > self.tolerated)[:, None]
        return withheld

    def allowance(self, terms: Rows) -> Floats:
        """(2, n, R): what an interval adds below and above to the sampling error."""
        if self._has_no_doubts:
            return np.zeros((2, terms.length, self.room.shape[1]))
        shares = self._missing(terms)[:, None]
        below, above = (np.where(shares > 0, side, 0) * shares for side in self.room)
        sides = np.array([below, above]) + (0 if self.slack is None else self.slack) + self.smoothing(terms)
        for side, moves in zip(sides, (self.falls, self.rises), strict=True):
            side += 0 if moves is None else abs(terms.times(moves))
        if self.closed is not None:
            sides[(terms.times(self.closed[:, None]) > _NOTICEABLE) & np.isinf(self.bounds)[:, None]] = np.inf
        sides[:, self._free(terms) > 0] = np.inf
        return np.asarray(sides)

    def smoothing(self, terms: Rows) -> Floats:
        """(2, n, R): the part of `allowance` that is for what the ridge holds back."""
        sides = np.zeros((2, terms.length, self.room.shape[1]))
        if self.pull is not None:
            sides += np.maximum(np.multiply.outer([-1, 1], terms.times(self.pull)), 0)
        if self.probe_scale is not None:
            sides += 2 * np.sqrt(self._probed(terms))[:, None] * self.probe_scale
        return sides

    @cached_property
    def _has_no_doubts(self) -> bool:
        return self.arrays().keys() == {"tolerated", "bounds", "limits", "room"}

    @cached_property
    def can_withhold(self) -> bool:
        doubts = self.unseen, self.untaken, self.untaken_anywhere, self.probe_norms
        may_doubt = any(each is not None for each in doubts) or np.isfinite(self.limits).any()
        return bool(self.tolerated < 1 and may_doubt) or self.refuted is not None

    @cached_property
    def _limits(self) -> tuple[Floats, Floats]:
        low, high = self.limits if self.tolerated < 1 else np.array([[-np.inf], [np.inf]])
        return low if self.refuted is None else np.where(self.refuted, np.inf, low), high

    def _may_lack_data(self, terms: Rows) -> bool:
        """A quick look, which spares most queries the whole of `unsupported`."""
        if self.untaken is not None or self.untaken_anywhere is not None:
            return True
        if self.probe_norms is not None and np.count_nonzero(
            self._probed(terms) >= self.tolerated * self._norms(terms)
        ):
            return True
        if self.unseen is None:
            return False
        if terms.values.shape[1]:
            return bool(np.count_nonzero(abs(terms.times(self.unseen[:, None])) > self.tolerated))
        return bool(np.count_nonzero(self._shares_tolerated.take(terms.indices) < terms.indices.shape[1]))

    @cached_property
    def _shares_tolerated(self) -> Floats:
        """(K,) how many features like each one a state could have, and keep its value."""
        assert self.unseen is not None
        return np.asarray(self.tolerated / np.maximum(abs(self.unseen), _NEGLIGIBLE))

    def _missing(self, terms: Rows) -> Floats:
        odds = np.zeros(terms.length) + (0 if self.untaken_anywhere is None else self.untaken_anywhere)
        if self.untaken is not None:
            odds += np.abs(terms.times(self.untaken[:, None])[:, 0])
        shares = odds / (1 + odds)
        if self.unseen is not None:
            shares += np.abs(terms.times(self.unseen[:, None])[:, 0])
        return np.where(shares > _NEGLIGIBLE, np.minimum(shares, 1), 0)

    def _free(self, terms: Rows) -> Floats:
        """The share of each row that points where the data does not hold the weights."""
        if self.probe_norms is None:
            return np.zeros(terms.length)
        norms = self._norms(terms)
        free = np.divide(self._probed(terms), norms, out=np.ones(len(norms)), where=norms > 0)
        return np.where(free < _NOTICEABLE, 0, free)

    def _probed(self, terms: Rows) -> Floats:
        assert self.probes is not None
        probed = terms.times(self.probes)
        return np.asarray(np.vecdot(probed, probed) / probed.shape[1])

    def _norms(self, terms: Rows) -> Floats:
        assert self.probe_norms is not None
        return terms.squared().times(self.probe_norms[:, None])[:, 0]


def limits_of(bounds: Floats, is_bounded_family: bool) -> Floats:
    """A fit may overshoot a little. Features such as monomials are meant to extrapolate, so they have no limits."""
    margin = (np.maximum(bounds[1], 0) - np.minimum(bounds[0], 0)) / 4 if is_bounded_family else np.inf
    return np.array([np.minimum(bounds[0], LARGEST) - margin, np.maximum(bounds[1], -LARGEST) + margin])
