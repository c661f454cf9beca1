"""The solve for features that bring a penalty matrix of their own: (A + P) θ = b."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.features.base import Prior, for_actions
from tdstream.numerics.fixed_point import FixedPoint, Setting
from tdstream.numerics.sums import Sums
from tdstream.numerics.support import limits_of

_PROBES = 16
_STILL_POSSIBLE = 0.05
_ROOM = 2.5  # standard deviations of the values


class PenalisedPoint(FixedPoint):
    """Its intervals also allow for what the penalty holds back, and for what the features cannot express."""

    def __init__(self, sums: Sums, setting: Setting, among: slice, prior: Prior) -> None:
        self._prior, self._blocks = prior, sums.table.shape[2] // setting.block
        strength = (1 if setting.ridge is None else setting.ridge) * setting.unit
        self._penalty = for_actions(prior.penalty, self._blocks) * strength

        def matrices(among: slice = slice(None)) -> tuple[Any, Callable[[Floats], Floats]]:
            matrix, by_group = sums.matrices(among)
            matrix += self._penalty
            return matrix, by_group

        penalised = copy.copy(sums)
        vars(penalised)["matrices"] = matrices
        super().__init__(penalised, dataclasses.replace(setting, ridge=None), among)

    def fields(self) -> dict[str, Any]:
        fields, prior, size = super().fields(), self._prior, len(self._penalty)
        root = np.linalg.cholesky(self._penalty + 1e-300 * np.eye(size))
        held_back = self.respond(np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, size)) @ root.T).T
        beyond = np.tile(prior.misfit, self._blocks)[:, None]
        probes = np.hstack([held_back * np.sqrt(self._setting.unit / _PROBES), beyond]) * np.sqrt(_PROBES + 1)
        doubts: dict[str, Any] = {"probes": probes, "probe_norms": None, "probe_scale": prior.scale}
        if prior.required is not None:
            untried = 1.0 * (np.tile(prior.required, self._blocks) & ~self.visited)
            doubts["unseen"] = (
                untried - self.respond((self._sums.matrices()[0] @ untried - self._penalty @ untried)[None])[0]
            )
        limits, room = limits_of(self._setting.background.bounds, True), np.tile(_ROOM * prior.deviation, (2, 1))
        if jackknife := fields["jackknife"]:  # a row's leverage follows the weights that are free, not their number
            mass = jackknife.mass * len(prior.penalty) / max(prior.freedom, 1)
            extremes = np.maximum(jackknife.extremes - prior.explained, _STILL_POSSIBLE * jackknife.extremes)
            rows = min(self._setting.background.rows, (self._setting.half_life or np.inf) / np.log(2))
            mixing = jackknife.mixing * np.sqrt(1 + prior.inflation * rows)
            fields["jackknife"] = dataclasses.replace(jackknife, mass=mass, extremes=extremes, mixing=mixing)
        return fields | {"support": dataclasses.replace(fields["support"], limits=limits, room=room, **doubts)}
