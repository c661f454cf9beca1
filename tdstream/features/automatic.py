"""The features that the automatic model chooses. `estimators/design` does the choosing; these are its frozen result.

For inputs x: φ = [1, x, |x − knot|, products of two inputs, k(‖x W − centre‖)].
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.features.base import NO_INDICES, Features, Novelty, Prior, Rows
from tdstream.features.boxes import inside
from tdstream.features.holes import Holes
from tdstream.features.inputs import Inputs
from tdstream.jit import array_kernel, leaf
from tdstream.jit.tiers import tiers

_BLOCK_NUMBERS = 50_000  # so that each step finds the last one's result in cache
_NUMBERS_A_STEP = 250  # that NumPy gets through
_JITTER, _SILENT = 1e-6, 1e9
_NEGLIGIBLE = 0.002  # a share in the values
_A_JUMP = 0.5  # the reach for each standard deviation of the values in a jump's height
_IDLE = 0.25  # the share that columns with none may have between them, at values that the data never had


class Basis:
    """`linear` lists inputs; `bends` has rows of an input and a knot; `pairs` has rows of two inputs.

    `projection` is W, for the `projected` inputs, and `centres` lie in its space. `size` has an input, the place
    of its 0, and a count: the plain features of so many first inputs are in proportion to it, apart from its own line.
    """

    def __init__(
        self,
        linear: Any,
        bends: Any = (),
        pairs: Any = (),
        projected: Any = (),
        projection: Any = (),
        centres: Any = (),
        size: Any = (),
    ) -> None:
        self.size = np.array(size, float)
        self.linear, self.projected = np.array(linear, int), np.array(projected, int)
        self.bends, self.pairs = np.array(bends, float).reshape(-1, 2), np.array(pairs, int).reshape(-1, 2)
        self.projection, self.centres = np.array(projection, float, ndmin=2), np.array(centres, float)
        self.kernel_start = 1 + len(self.linear) + len(self.bends) + len(self.pairs)
        self.count = self.kernel_start + len(self.centres)

    @property
    def arguments(self) -> dict[str, Any]:
        names = "linear", "bends", "pairs", "projected", "projection", "centres", "size"
        return {name: getattr(self, name).tolist() for name in names}

    def replace(self, **changes: Any) -> Basis:
        return Basis(**self.arguments | changes)

    def places_of(self, other: Basis) -> Array:
        """Where each of the other's features is among these, or −1."""
        places = {key: place for place, key in enumerate(self._keys())}
        return np.array([places.get(key, -1) for key in other._keys()])

    def _keys(self) -> list[Any]:
        space = self.projected.tobytes() + self.projection.tobytes()
        kinds = ("linear", self.linear), ("bend", self.bends), ("pair", self.pairs), (space, self.centres)
        return ["constant", *((kind, each.tobytes(), *self.size) for kind, features in kinds for each in features)]

    @property
    def used(self) -> Array:
        """The inputs that any feature depends on."""
        return np.unique(np.r_[self.linear, self.bends[:, 0], self.pairs.ravel(), self.projected]).astype(int)

    def __call__(self, x: Floats, out: Floats | None = None) -> Floats:
        phi, x = np.empty((len(x), self.count)) if out is None else out, np.ascontiguousarray(x)
        tiers.expect(phi.size // _NUMBERS_A_STEP)
        finish, step = _finish_rows if tiers.is_compiled else _finish_columns, max(1, _BLOCK_NUMBERS // self.count)
        points = _extended(x.take(self.projected, axis=1) @ self.projection) if len(self.centres) else None
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            if points is not None:
                np.matmul(points[rows], self._extended_centres, out=phi[rows, self.kernel_start :])
            finish(x[rows], phi[rows], *self._plain)
            if len(self.size):
                phi[rows, : self.kernel_start] *= np.where(self.is_sized, self.sizes(x[rows])[:, None], 1)
        return phi

    def sizes(self, x: Floats) -> Floats:
        """(n,) with a mean square of about 1."""
        if not len(self.size):
            return np.ones(len(x))
        return np.asarray((x[:, int(self.size[0])] - self.size[1]) / np.hypot(1, self.size[1]))

    @property
    def typical_size(self) -> Floats:
        """(K,) the weights that make 1, or else the mean of 1 and `sizes`."""
        weights = np.eye(1, self.count).ravel()
        if len(self.size):
            weights[[0, 1 + self.linear.tolist().index(self.size[0])]] += np.array([-self.size[1], 1]) / np.hypot(
                1, self.size[1]
            )
        return weights / (1 + bool(len(self.size)))

    @cached_property
    def is_sized(self) -> Array:
        """For each feature before the bumps."""
        own, _, count = self.size if len(self.size) else (0, 0, 0)
        last = np.r_[count, np.where(self.linear == own, count, self.linear), self.bends[:, 0], self.pairs.max(axis=1)]
        return np.asarray(last < count)

    @cached_property
    def _plain(self) -> tuple[Array, Array, Floats, Array]:
        """The features before the bumps, as the kernel takes them."""
        linear, bent, pairs = (each.astype(np.uint32, "C") for each in (self.linear, self.bends[:, 0], self.pairs))
        return linear, bent, self.bends[:, 1].copy(), pairs

    @cached_property
    def _extended_centres(self) -> Floats:
        """The product of extended points with these is their squared distances."""
        rows = np.vstack([-2 * self.centres.T, np.ones(len(self.centres)), np.square(self.centres).sum(axis=1)])
        return np.ascontiguousarray(rows)

    def roughness(self) -> Floats:
        """The matrix whose quadratic form in the weights is the squared norm of the function that they make."""
        matrix, start = np.eye(self.count), self.kernel_start
        if len(self.centres):
            matrix[start:, start:] *= _JITTER
            matrix[start:, start:] += _bump(_extended(self.centres) @ self._extended_centres)
        return matrix


def _extended(points: Floats) -> Floats:
    return np.column_stack([points, np.einsum("nd,nd->n", points, points), np.ones(len(points))])


@leaf
def _bump(squared_distance: Any) -> Any:
    """(1 + 4r) / (1 + r)⁴: a mixture of Matérn-3/2 kernels of many widths, which needs no exponential."""
    r = np.sqrt(np.abs(squared_distance))
    return (1 + 4 * r) / np.square(np.square(1 + r))


@array_kernel
def _finish_rows(x: Floats, phi: Floats, linear: Array, bent: Array, knots: Floats, pairs: Array) -> None:
    """Fills `phi`, which has squared distances in the place of the bumps."""
    for row in range(len(x)):
        inputs, rest = x[row], phi[row, 1:]
        phi[row, 0] = 1
        for k in range(len(linear)):
            rest[k] = inputs[linear[k]]
        rest = rest[len(linear) :]
        for k in range(len(bent)):
            rest[k] = abs(inputs[bent[k]] - knots[k])
        rest = rest[len(bent) :]
        for k in range(len(pairs)):
            rest[k] = inputs[pairs[k, 0]] * inputs[pairs[k, 1]]
        rest = rest[len(pairs) :]
        for k in range(len(rest)):
            rest[k] = _bump(rest[k])


def _finish_columns(x: Floats, phi: Floats, linear: Array, bent: Array, knots: Floats, pairs: Array) -> None:
    """The same without Numba, where those loops would take a hundred times as long."""
    _finish_rows(x[:0], phi[:0], linear, bent, knots, pairs)  # so that a live process compiles it ahead
    plain = np.hstack([x[:, linear], np.abs(x[:, bent] - knots), x[:, pairs[:, 0]] * x[:, pairs[:, 1]]])
    start = 1 + plain.shape[1]
    phi[:, 0], phi[:, 1:start], phi[:, start:] = 1, plain, _bump(phi[:, start:])


class Automatic(Features):
    """`columns` names each place of the state, and `ridges` has a penalty for each feature.

    Each of `regions` adds a flag with no weight, which only shows whether an action has been tried there.
    `found` is what the design reports. `doubts` has the rest of `Prior`, each place's share in the values, `Holes`,
    the boxes that are `voids`, and the patches' `edges`.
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
        self._holes = Holes(self._inputs, **doubts["holes"]) if doubts.get("holes") else None

    def constant(self) -> Floats:
        return np.eye(1, self.count).ravel()

    def rows(self, states: Floats) -> Rows:
        x = self._inputs(states)
        flags = [inside(x, region) for region in self.regions]
        return Rows(NO_INDICES, np.column_stack([self._basis(x), *flags]) if flags else self._basis(x))

    def known_labels(self) -> dict[int, list[Any]]:
        return {column["place"]: column["labels"] for column in self._inputs.labels}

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
            doubts["misfit"] * np.pad(self._basis.typical_size, (0, len(self.regions))),
            doubts["inflation"],
            deviation,
            noise,
            explained,
            self.required,
            self.found["freedom"],
            np.array(doubts.get("lean", np.inf)),
            self._inputs,
            self._inputs.by_share(self._shares),
            np.array(doubts["rewards"]) if "rewards" in doubts else None,
            self._lacks,
            self._inputs.have_new_labels,
            np.array(doubts.get("drift", 0 * scale)),
        )

    def novelty(self, states: Floats, rows: Rows, visits: Floats) -> Novelty | None:
        strange, is_far, jump = self._strangeness(states)
        if not (strange.any() or is_far.any() or jump.any()):
            return None
        near = np.minimum(strange, 1)
        reach = np.where(is_far, np.inf, np.sqrt(np.square(near) @ self._shares) + _A_JUMP * jump)
        return Novelty(rows, np.clip(near @ self._shares + (jump > 0) / 4, is_far, 1), reach)

    def _strangeness(self, states: Floats) -> tuple[Floats, Array, Floats]:
        """That of each place; which states are far from all the design's rows; and the height of a jump beside each."""
        strange = self._inputs.strangeness(states)
        is_far = np.zeros(len(states), bool)
        if strange.any():
            weights = self._shares + _IDLE / len(self._shares)
            is_far = ((strange > 1) @ weights > _NEGLIGIBLE) | np.isinf(strange).any(axis=1)
        if self._holes:
            is_far |= self._holes.hold(states)
        jump, voids, edges = np.zeros(len(states)), self.doubts.get("voids", []), self.doubts.get("edges", [])
        if voids or edges:
            x = self._inputs(states)
            is_far |= np.any([inside(x, box) for box in voids], axis=0)
            jump = np.max([jump, *(inside(x, box) * height for box, height in edges)], axis=0)
        return strange, is_far, jump

    def _lacks(self, states: Floats) -> Array:
        is_far = self._strangeness(states)[1] | self._inputs.have_new_labels(states)
        return np.column_stack([is_far, ~is_far & self._inputs.are_past_the_end(states)])

    def names(self) -> list[str]:
        basis, inputs = self._basis, self._inputs.names(self.columns)
        names = [
            *(inputs[each] for each in basis.linear),
            *(f"{inputs[int(each)]}, bend at {knot:+.3g} sd" for each, knot in basis.bends),
            *(f"{inputs[one]} × {inputs[other]}" for one, other in basis.pairs),
            *(f"bump {number}" for number in range(len(basis.centres))),
        ]
        for place in np.flatnonzero(basis.is_sized[1:]):
            names[place] = f"{inputs[int(basis.size[0])]} × {names[place]}"
        return ["constant", *names, *(f"region {number}" for number in range(len(self.regions)))]

    def findings(self) -> dict[str, Any]:
        return self.found
