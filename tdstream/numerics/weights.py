"""What an incremental estimator has learned.

Under the automatic step, TD learns one more signal, whose reward is 1 − discount and whose true value is therefore 1.
TD is linear in its rewards, so what that signal still lacks of 1 is the share of any value that rests on the starting
weights. The estimate fills that share with a typical value, as if the weights had started there and not at 0.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Floats
from tdstream.errors import SpecError
from tdstream.jit.primitives import aligned_zeros, record_type
from tdstream.numerics import memory
from tdstream.numerics.layout import Layout
from tdstream.numerics.observed import Background
from tdstream.numerics.scaling import ANCHOR, SQUARES, new_moments, to_raw
from tdstream.numerics.step_sizes import TALLY
from tdstream.numerics.support import MOSTLY, Support, limits_of

UPKEEP = record_type(
    averaged="<i8",  # how many sets of weights the average holds
    decay="<f8",  # what the gradient correction's weights have yet to decay by, as an exponent
    learned="<f8",  # the unit signal's recent values
    earlier_at="<i8",  # the clocks of the two `earlier` weights
    later_at="<i8",
    lacks_unit="<i8",  # set if the unit signal was not learned from the start
)
_SIGNIFICANT = 4.0
_TOLERATED = 0.2


class Weights:
    """`w` has a row for each signal, then the unit signal's; they are learned in pairs, so one more may pad them."""

    def __init__(
        self, size: int, signals: int, initial: tuple[float, ...] | None, is_automatic: bool, scaled: bool
    ) -> None:
        self.check_memory(size, signals)
        if initial and len(initial) not in (1, size):
            raise SpecError(f"initial: expected one weight, or {size}; got {len(initial)}")
        self.signals, self.is_sound, self.has_unit = signals, True, is_automatic and not initial
        self.w, self.h, self.average = (aligned_zeros(padded(signals), size) for _ in range(3))
        if initial:
            self.w[:signals] = initial
        self.slack = float(np.square(self.w[0]).sum()) if initial else 0.0
        self.seen, self.tally, self.upkeep = np.zeros(size, np.bool_), np.zeros(1, TALLY), np.zeros(1, UPKEEP)
        self.moments, self.anchor = new_moments(size * (is_automatic and scaled)), np.zeros(1, ANCHOR)
        self.visited_values = np.zeros(len(self.w))  # each signal's values summed over the visits, later ones more
        self.earlier = np.zeros((2, signals, size))  # estimates as they once were, which later rows can score
        self._reward_peaks, self._timed = np.zeros(signals), np.zeros(1, np.bool_)

    @staticmethod
    def check_memory(size: int, signals: int, layout: Layout | None = None) -> None:
        memory.require(8 * size * (5 * signals + 12) * 3, f"TD on {size:,} features")

    def arrays(self) -> Arrays:
        own = {"helper": self.h[: self.signals], "unit_helper": self.h[self.signals], "average": self.average}
        small = {"tally": self.tally, "reward_peaks": self._reward_peaks, "timed": self._timed}
        return self.answering() | own | small | {"earlier": self.earlier}

    def answering(self) -> Arrays:
        """The arrays that an estimate is made from."""
        arrays = {
            "weights": self.w[: self.signals],
            "unit": self.w[self.signals],
            "seen": self.seen,
            "upkeep": self.upkeep,
        }
        arrays |= {"moments": self.moments, "anchor": self.anchor, "visited_values": self.visited_values}
        return arrays | ({"average": self.average} if self.upkeep[0].averaged else {})

    def copy(self) -> Weights:
        return copy.deepcopy(self)

    def value_bounds(self, rewards: Floats, gamma: float, durations: Floats, transitions: int) -> Floats:
        """The largest value that each row of `w` could have, given these rewards too."""
        np.maximum(self._reward_peaks, np.maximum(rewards.max(axis=0), -rewards.min(axis=0)), out=self._reward_peaks)
        self._timed |= bool(len(durations) and durations.min() < 1)
        horizon = max(1 / (1 - gamma) if gamma < 1 else 1, transitions if gamma == 1 or self._timed[0] else 0)
        return np.append(self._reward_peaks * horizon, [np.inf] * (len(self.w) - self.signals))

    def remember(self, background: Background, clock: int) -> None:
        upkeep = self.upkeep[0]
        self.earlier[0], upkeep.earlier_at = self.earlier[1], upkeep.later_at
        self.earlier[1], upkeep.later_at = self._centred(background)[0], clock

    def fields(self, background: Background, totals: Any, gamma: float) -> dict[str, Any]:
        """Those of an estimate."""
        weights, unseen = self._centred(background)
        doubts = {"unseen": unseen} if unseen.any() else {}
        # Ratios average 1 where the log has every action that the policy takes.
        if totals.shortfall > _SIGNIFICANT * np.sqrt(max(0, totals.shortfall_square)):
            endings = (1 - gamma) * totals.transitions + gamma * totals.terminations
            odds = totals.shortfall / max(totals.ratio_sum, 1e-9 * totals.shortfall)
            doubts["untaken_anywhere"] = np.array(odds * totals.transitions / max(endings, 1))
        limits = limits_of(background.bounds, background.wants_ridge)
        # There is no interval to widen, so less is tolerated, unless the rewards leave no room for values to differ.
        tolerated = MOSTLY if np.allclose(background.bounds[0], background.bounds[1], rtol=1e-9, atol=0) else _TOLERATED
        support = Support(
            np.array(tolerated if self.has_unit else np.inf),
            background.bounds,
            limits,
            np.zeros((2, self.signals)),
            **doubts,
        )
        diagnostics = {"visited": int(np.count_nonzero(self.seen))}
        return {
            "weights": weights.T.copy(),
            "visited": self.seen.copy(),
            "support": support,
            "diagnostics": diagnostics,
        }

    def _centred(self, background: Background) -> tuple[Floats, Floats]:
        """The (R, K) weights, and the (K,) weights of the share that rests on the starting ones."""
        weights, anchor, constant = (
            self.average if self.upkeep[0].averaged else self.w,
            self.anchor[0],
            background.constant,
        )
        if self.moments.size:
            weights = to_raw(weights, self.moments, anchor)
        if constant is None and anchor.value and not self.moments[SQUARES, anchor.feature]:
            constant = np.eye(1, len(self.seen), anchor.feature)[0] / anchor.value
        if constant is None or not self.has_unit or self.upkeep[0].lacks_unit:
            return weights[: self.signals], np.where(self.seen, 0.0, background.feature_share)
        sums, unseen = self.visited_values, constant - weights[self.signals]
        typical = sums[: self.signals] / sums[self.signals] if sums[self.signals] > 0 else np.zeros(self.signals)
        return weights[: self.signals] + np.outer(typical, unseen), unseen


def padded(signals: int) -> int:
    return signals + 2 - signals % 2
