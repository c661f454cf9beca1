"""Temporal difference learning."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Array, Floats
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import DivergedError, InputError, SpecError
from tdstream.estimators.estimate import Estimate
from tdstream.estimators.kernels.jit import aligned_zeros
from tdstream.estimators.kernels.scan_td import Variant, Weights, scan_td
from tdstream.estimators.kernels.steps import Rules, Steps
from tdstream.estimators.kernels.td_steps import TALLY, StepRule
from tdstream.estimators.kernels.td_trace import Workspace
from tdstream.estimators.layout import check_td_memory, keeps_whole_traces
from tdstream.estimators.model import Model
from tdstream.estimators.piece import Piece
from tdstream.estimators.settings import Settings
from tdstream.features import Features, Identity
from tdstream.features.arguments import numbers

# As multiples of the largest value that the rewards could add up to.
_RUNAWAY, _SOUND = 1000.0, 2.0
_PIECE_NUMBERS = 1 << 19
_LONGEST_PIECE = 65_536


class TD(Model):
    """TD(λ):  δ = r + γ φ'·w − φ·w,  z = ρ (γλ z + φ),  w += α δ z.

    `update` is "step", "true_online", or "episode", which applies an episode's updates at its end.
    With no `step`, α is automatic. With `step_decay` n₀, episode n has α = step × (n₀ + 1) / (n₀ + n).
    From the first ratio other than 1 on, the update has the gradient correction of TDC (GTD(λ) when λ > 0).
    """

    algorithm = "td"

    def __init__(
        self,
        features: Features,
        gamma: float,
        lam: float = 0.0,
        *,
        step: float | None = None,
        update: str = "step",
        step_decay: float | None = None,
        initial: ArrayLike | None = None,
        lanes: int | None = None,
        schema: Schema | None = None,
    ) -> None:
        self._initial = np.zeros(1) if initial is None else numbers("initial", initial)
        super().__init__(
            features, Settings(gamma, lam, lanes=lanes, step=step, step_decay=step_decay, update=update), schema
        )

    @property
    def stopped(self) -> str | None:
        self._settle()
        return self._reason if self._stopped_at[0] else None

    def estimate(self) -> Estimate:
        """If the model has stopped, the last estimate that was sound."""
        self._settle()
        if self._sound:
            self._keep_as_good()
        diagnostics: dict[str, Any] = {"update": self.settings.update, "visited": int(np.count_nonzero(self._seen))}
        if self._stopped_at[0]:
            diagnostics["stopped"] = self._reason
        return Estimate(weights=self._weights.T.copy(), visited=self._seen.copy(), **self._facts(diagnostics))

    def copy(self) -> Self:
        twin = super().copy()
        for name in self._own_arrays():
            setattr(twin, f"_{name}", getattr(self, f"_{name}").copy())
        twin._peaks = self._peaks.copy()
        vars(twin).pop("_work", None)
        return twin

    @property
    def _reason(self) -> str:
        cure = (
            f"use a step below {self.settings.step:g}, leave it out" if self.settings.step else "rescale the features"
        )
        cause = "its values outgrew any sum of the rewards"
        return f"TD diverged at transition {self._stopped_at[0]:,}: {cause}; {cure}, or use LSTD"

    def _allocate(self) -> None:
        check_td_memory(self.features, self.schema)
        size, signals = self.features.count, self.schema.signals or 1
        if self._initial.shape not in ((1,), (size,)):
            raise SpecError(f"initial: expected one weight, or {size}; got shape {self._initial.shape}")
        self._weights, self._helper = aligned_zeros(signals, size), aligned_zeros(signals, size)
        self._weights += self._initial
        self._seen = np.zeros(size, np.bool_)
        self._tally = np.zeros(1, TALLY)
        self._reward_peaks = np.zeros(signals)
        self._timed, self._stopped_at = np.zeros(1, np.bool_), np.zeros(1, np.int64)
        self._slack = float(np.square(self._weights[0]).sum())
        self._sound, self._peaks = True, np.zeros(signals + 1)
        self._good: tuple[Floats, Array, int] | None = None
        vars(self).pop("_work", None)

    def _own_arrays(self) -> dict[str, Array]:
        names = ("weights", "helper", "seen", "tally", "reward_peaks", "timed", "stopped_at")
        return {name: getattr(self, f"_{name}") for name in names}

    def _arrays(self) -> dict[str, Array]:
        return super()._arrays() | self._own_arrays()

    def _restore_more(self, arrays: Arrays, full: bool) -> None:
        self._good, self._sound = None, True

    @cached_property
    def _work(self) -> Workspace:
        episodic = self.settings.update == "episode"
        return Workspace.of(
            self._seen, len(self._weights), not keeps_whole_traces(self.features, self.settings), episodic
        )

    @property
    def _rules(self) -> Rules:
        return Rules(self.settings.gamma, self.settings.lam, np.inf, 1)

    def _piece_rows(self, batch: Transitions) -> int:
        """Features that must be made or converted should still be in cache when they are learned."""
        in_place = all(part.dtype == np.float64 and part.flags.c_contiguous for part in (batch.state, batch.next_state))
        if in_place and isinstance(self.features, Identity):
            return _LONGEST_PIECE
        width = max(self.features.per_state, self.features.state_size)
        return min(max(_PIECE_NUMBERS // width, 64), _LONGEST_PIECE)

    def _check(self, batch: Transitions, schema: Schema | None = None, trusting: bool = False) -> Transitions:
        if self._stopped_at[0]:
            raise DivergedError(self._reason)
        checked = super()._check(batch, schema, trusting)
        if self.settings.update != "step" and checked.ratio is not None:
            for row in np.flatnonzero(checked.ratio != 1):
                raise InputError('TD learns from ratios only with update="step"', row=int(row), column="ratio")
        return checked

    def _can_wait(self, ratio: float | None) -> bool:
        takes_it = ratio is None or self.settings.update == "step"
        return super()._can_wait(ratio) and takes_it and not self._stopped_at[0]

    def _settle(self) -> None:
        with suppress(DivergedError):
            super()._settle()

    def _largest_square(self) -> float:
        return float(self._peaks[-1])  # NaN features count as a runaway, so they never get this far

    def _keep_as_good(self) -> None:
        self._good = self._weights.copy(), self._seen.copy(), int(self._progress["transitions"][0])

    def _before_piece(self) -> None:
        # Copying the weights must not cost more than learning the rows since the last copy did.
        since = self._progress["transitions"][0] - self._good[2] if self._good else np.inf
        if self._sound and since * self.features.per_state >= self.features.count:
            self._keep_as_good()

    def _learn_piece(self, piece: Piece, steps: Steps) -> None:
        settings, features = self.settings, self.features
        if piece.rows.dense:
            self._tally["seen"] = features.count
            if not self._seen.all():
                unseen = np.flatnonzero(~self._seen)
                self._seen[unseen] = piece.rows.values[:, unseen].any(axis=0)
        episodic, bounds = settings.update == "episode", self._value_bounds(piece)
        corrected = self._first_corrected(piece)
        plain = piece.rows.dense and settings.update == "step" and len(bounds) == 1 and corrected == len(piece)
        variant = Variant(episodic, settings.update == "true_online", settings.lam, corrected, () if plain else (1,))
        steps_set = settings.step or 0.0, settings.step_decay or 0.0
        rule = StepRule(*steps_set, settings.gamma, settings.lam, features.active or 0, *variant[:2])
        weights = Weights(
            self._weights, self._helper, np.square(_RUNAWAY * bounds), _RUNAWAY**2 * self._slack, self._peaks
        )
        self._peaks[:-1] = 0
        data = piece.rows, piece.tails, piece.rewards, piece.links, steps
        runaway = scan_td(weights, self._work, self._lanes.traces, self._tally, variant, rule, *data)
        if runaway >= 0:
            self._stop(len(piece) - runaway - 1)
        self._sound = bool((self._peaks[:-1] <= _SOUND * (bounds + np.sqrt(self._slack))).all())

    def _value_bounds(self, piece: Piece) -> Floats:
        """The largest value that each signal's rewards could add up to."""
        np.maximum(
            self._reward_peaks,
            np.maximum(piece.rewards.max(axis=0), -piece.rewards.min(axis=0)),
            out=self._reward_peaks,
        )
        self._timed |= bool(len(piece.durations) and piece.durations.min() < 1)
        endless = self.settings.gamma == 1 or self._timed[0]
        horizon = 1 / (1 - self.settings.gamma) if self.settings.gamma < 1 else 1
        return np.asarray(self._reward_peaks * max(horizon, self._progress["transitions"][0] * endless))

    def _first_corrected(self, piece: Piece) -> int:
        if not (so_far := self._progress["off_policy"][0]):
            return len(piece)
        here = np.flatnonzero(piece.ratios != 1)
        return 0 if so_far > len(here) else int(here[0])

    def _stop(self, rows_left: int) -> None:
        assert self._good is not None
        self._stopped_at[0] = self._progress["transitions"][0] - rows_left
        self._weights[:], self._seen[:], self._progress["transitions"] = self._good
        self._helper[:] = 0
        raise DivergedError(self._reason)
