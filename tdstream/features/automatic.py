"""The features that the automatic model chooses. `estimators/design` does the choosing; these are its frozen result.

For inputs x: φ = [1, x, |x − knot|, products of two inputs, k(‖x W − centre‖)].
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.features.base import NO_INDICES, Features, Novelty, Prior, Rows
from tdstream.features.inputs import Inputs
from tdstream.jit import array_kernel

_BLOCK_ROWS = 256  # so that each step finds the last one's result in cache
_JITTER, _SILENT = 1e-6, 1e9
_NEGLIGIBLE = 0.002  # a share in the values


class Basis:
    """`linear` lists inputs; `bends` has rows of an input and a knot; `pairs` has rows of two inputs.

    `projection` is W, for the `projected` inputs, and `centres` lie in its space.
    """

    def __init__(
        self,
        linear: Any,
        bends: Any = (),
        pairs: Any = (),
        projected: Any = (),
        projection: Any = (),
        centres: Any = (),
    ) -> None:
        self.linear, self.projected = np.array(linear, int), np.array(projected, int)
        self.bends, self.pairs = np.array(bends, float).reshape(-1, 2), np.array(pairs, int).reshape(-1, 2)
        self.projection, self.centres = np.array(projection, float, ndmin=2), np.array(centres, float)
        self.kernel_start = 1 + len(self.linear) + len(self.bends) + len(self.pairs)
        self.count = self.kernel_start + len(self.centres)

    @property
    def arguments(self) -> dict[str, Any]:
        names = "linear", "bends", "pairs", "projected", "projection", "centres"
        return {name: getattr(self, name).tolist() for name in names}

    @property
    def used(self) -> Array:
        """The inputs that any feature depends on."""
        return np.unique(np.r_[self.linear, self.bends[:, 0], self.pairs.ravel(), self.projected]).astype(int)

    def __call__(self, x: Floats, out: Floats | None = None) -> Floats:
        phi = np.empty((len(x), self.count)) if out is None else out
        bends, pairs = 1 + len(self.linear), self.kernel_start - len(self.pairs)
        sources = np.r_[self.linear, self.bends[:, 0], self.pairs[:, 0]].astype(int)
        for start in range(0, len(x), _BLOCK_ROWS):
            inputs, rows = np.ascontiguousarray(x[start : start + _BLOCK_ROWS].T), phi[start : start + _BLOCK_ROWS]
            plain = np.empty((self.kernel_start, len(rows)))
            plain[0], bent = 1, plain[bends:pairs]
            inputs.take(sources, axis=0, out=plain[1:], mode="clip")  # any other mode would copy
            np.abs(np.subtract(bent, self.bends[:, 1:], out=bent), out=bent)
            plain[pairs:] *= inputs[self.pairs[:, 1]]
            rows[:, : self.kernel_start] = plain.T
            if len(self.centres):
                _bumps(self._squared_distances(self.projection.T @ inputs[self.projected]), rows, self.kernel_start)
        return phi

    def _squared_distances(self, points: Floats) -> Floats:
        """(n, centres), from (dimensions, n) points."""
        extended = np.ones((len(points) + 2, points.shape[1]))
        extended[:-2], extended[-2] = points, np.einsum("dn,dn->n", points, points)
        return np.asarray(extended.T @ self._extended_centres)

    @cached_property
    def _extended_centres(self) -> Floats:
        """One product with these gives squared distances."""
        return np.vstack([-2 * self.centres.T, np.ones(len(self.centres)), np.square(self.centres).sum(axis=1)])

    def roughness(self) -> Floats:
        """The matrix whose quadratic form in the weights is the squared norm of the function that they make."""
        matrix, start = np.eye(self.count), self.kernel_start
        if len(self.centres):
            _bumps(self._squared_distances(self.centres.T), matrix[start:], start)
            matrix[start:, start:] += _JITTER * np.eye(len(self.centres))
        return matrix


@array_kernel
def _bumps(squared_distances: Floats, phi: Floats, start: int) -> None:
    """(1 + 4r) / (1 + r)⁴: a mixture of Matérn-3/2 kernels of many widths, which needs no exponential."""
    q = squared_distances.ravel()
    values = (1 + 4 * np.sqrt(np.abs(q))) / np.square(np.square(1 + np.sqrt(np.abs(q))))
    for row, bumps in enumerate(values.reshape(squared_distances.shape)):
        np.positive(bumps, phi[row, start:])


class Automatic(Features):
    """`columns` names each place of the state, and `ridges` has a penalty for each feature.

    Each of `regions` adds a flag with no weight, which only shows whether an action has been tried there.
    `found` is what the design reports. `doubts` has the rest of `Prior`, and each place's share in the values.
    """

    is_designed = True

    def __init__(
        self,
        columns: list[str],
        inputs: dict[str, Any],
        basis: dict[str, Any],
        regions: list[Any],
        ridges: list[float],
        found: dict[str, Any],
        doubts: dict[str, Any],
    ) -> None:
        self.columns, self.inputs, self.basis, self.ridges, self.found = columns, inputs, basis, ridges, found
        self._inputs, self._basis = Inputs(**inputs), Basis(**basis)
        self.state_size, self.count = len(columns), self._basis.count + len(regions)
        self.regions, self.required = regions, np.arange(self.count) >= self._basis.count if regions else None
        self.doubts, self._shares = doubts, np.array(doubts["shares"])

    def constant(self) -> Floats:
        return np.eye(1, self.count).ravel()

    def rows(self, states: Floats) -> Rows:
        x = self._inputs(states)
        flags = [np.all([(x[:, each] > at) == above for each, at, above in region], axis=0) for region in self.regions]
        return Rows(NO_INDICES, np.column_stack([self._basis(x), *flags]) if flags else self._basis(x))

    def prior(self) -> Prior:
        return self._prior

    @cached_property
    def _prior(self) -> Prior:
        penalty, doubts, size = _SILENT * np.eye(self.count), self.doubts, self._basis.count
        penalty[:size, :size] = self._basis.roughness() * np.array(self.ridges)[:, None]
        scale, deviation, noise, explained = (
            np.array(doubts[name]) for name in ("scale", "deviation", "noise", "explained")
        )
        return Prior(
            penalty,
            scale,
            doubts["misfit"],
            doubts["inflation"],
            deviation,
            noise,
            explained,
            self.required,
            self.found["freedom"],
        )

    def novelty(self, states: Floats, rows: Rows, visits: Floats) -> Novelty | None:
        strange = self._inputs.strangeness(states)
        if not strange.any():
            return None
        is_far, near = (strange > 1) @ self._shares > _NEGLIGIBLE, np.minimum(strange, 1)
        reach = np.where(is_far, np.inf, np.sqrt(np.square(near) @ self._shares))
        return Novelty(rows, np.clip(near @ self._shares, is_far, 1), reach)

    def names(self) -> list[str]:
        basis, inputs = self._basis, self._inputs.names(self.columns)
        return [
            "constant",
            *(inputs[each] for each in basis.linear),
            *(f"{inputs[int(each)]}, bend at {knot:+.3g} sd" for each, knot in basis.bends),
            *(f"{inputs[one]} × {inputs[other]}" for one, other in basis.pairs),
            *(f"bump {number}" for number in range(len(basis.centres))),
            *(f"region {number}" for number in range(len(self.regions))),
        ]

    def findings(self) -> dict[str, Any]:
        return self.found
