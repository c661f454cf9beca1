"""Solves A θ = b whatever the features' units, and whether or not A is singular.

A is first scaled so that every feature has Σ φ² = 1. It is then factored with a tiny shift on its diagonal, and
iterative refinement takes the shift's effect out again. Where A is singular this gives the limit of a vanishing
discount, and costs a fraction of the pseudo-inverse.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from tdstream.data.numbers import Array, Floats
from tdstream.errors import NoValueError
from tdstream.numerics.inverses import DenseInverse, Inverse, KrylovInverse, NotConvergingError, SparseInverse
from tdstream.numerics.layout import DENSE_UP_TO

_SHIFT, _FINER_SHIFT = 1e-10, 1e-14
_EXACT = 1e-12  # a residual this small, beside the solution, is rounding
_CONSISTENT = 1e-5  # a residual above this, beside b, means that no solution exists
_LONGEST_HORIZON = 1e9  # values this many times the rewards come from rounding, not from data
_TRAPPED = 1e-9  # with no discount, a residual above this, beside b, comes from a trap
_REFINEMENTS = 12
_BAND_ENTRIES = 5e7
_DENSE_FALLBACK_UP_TO, _DENSE_FALLBACK_FILL = 16_384, 0.05

NO_VALUE = (
    "no value function fits this data: some states collect reward without end. "
    "Mark the rows that end an episode as terminated, list terminal_states, wait for more episodes to end, "
    'or use a gamma below 1. For the reward per unit of time of a process that never ends, use algorithm = "average" '
    "(AverageLSTD)"
)


class System:
    """A θ = b on the `visited` features; the other weights are 0. Vectors are rows.

    `one_hot` features cannot be nearly dependent, so there any residual beyond rounding means that no solution exists.
    `may_trap` says that some rows have no discount, and `is_loose` that the default ridge is on.
    With `overwrite`, a dense matrix is scaled in place.
    """

    def __init__(
        self,
        matrix: Any,
        b: Floats,
        mass: Floats,
        visited: Array,
        ridge: Floats,
        one_hot: bool,
        may_trap: bool,
        is_loose: bool,
        overwrite: bool = False,
    ) -> None:
        self._one_hot, self._may_trap, self._is_loose = one_hot, may_trap, is_loose
        self._size, self._kept = len(visited), np.flatnonzero(visited)
        self._scale = 1 / np.sqrt(mass[self._kept] + ridge[self._kept])
        self._matrix = self._scaled(matrix, ridge[self._kept], overwrite)
        self._is_sparse = sparse.issparse(self._matrix)
        self._b = (b[:, self._kept] * self._scale).T
        self._inverse, solution = self._solve()
        if may_trap and not (one_hot or is_loose) and self._misfit(solution) > _TRAPPED:
            # A trap is a null vector of A that collects reward. Without that reward, the rest has its values.
            self._b -= self._null_part(self._b)
            solution = self._refined(self._inverse, self._b)
        self.residual = self._misfit(solution)
        if not (is_loose or self._plausible(solution, self.residual)):
            raise NoValueError(NO_VALUE)
        self.weights = self._unscaled(solution)

    @property
    def is_iterative(self) -> bool:
        return isinstance(self._inverse, KrylovInverse)

    def solve(self, vectors: Floats) -> Floats:
        """A⁻¹ v for each row v, to a few digits."""
        return self._applied(lambda scaled: self._inverse(scaled, rough=True), vectors)

    def solve_exactly(self, vectors: Floats) -> Floats:
        return self._applied(lambda scaled: self._refined(self._inverse, scaled), vectors)

    def diagonal(self) -> Floats:
        """Of A, over Σ φ²; 1 for the features that are left out."""
        diagonal = np.ones(self._size)
        diagonal[self._kept] = self._matrix.diagonal()
        return diagonal

    def null_vectors(self, count: int) -> tuple[Floats, Floats]:
        """(K, count) random weights that A takes to nothing, and the scale that each weight was drawn with."""
        random = np.random.default_rng(0).choice([-1.0, 1.0], (len(self._kept), count))
        return self._unscaled(self._null_part(random)).T, self._unscaled(np.ones((len(self._kept), 1)))[0]

    def _null_part(self, vectors: Floats) -> Floats:
        """shift·(A + shift·I)⁻¹ keeps A's null space and all but removes the rest."""
        for _ in range(2):
            vectors = self._inverse.shift * self._inverse(vectors, rough=True)
        return vectors

    def _applied(self, solve: Callable[[Floats], Floats], vectors: Floats) -> Floats:
        scaled = (vectors[:, self._kept] * self._scale).T
        if not (used := scaled.any(axis=0)).all():
            weights = np.zeros(vectors.shape)
            if used.any():
                weights[used] = self._applied(solve, vectors[used])
            return weights
        try:
            return self._unscaled(solve(scaled))
        except NotConvergingError:
            self._inverse = self._factored(_SHIFT)
            return self._unscaled(solve(scaled))

    def diagnostics(self) -> dict[str, Any]:
        # Of a large sparse model, the rank would cost several times the solve.
        rank, condition = (None, None) if self._is_sparse or not len(self._kept) else self._inverse.rank_and_condition()
        return {"visited": len(self._kept), "rank": rank, "condition": condition, "residual": self.residual}

    def _scaled(self, matrix: Any, ridge: Floats, overwrite: bool) -> Any:
        kept, scale = self._kept, self._scale
        if sparse.issparse(matrix):
            matrix = matrix[kept][:, kept] if len(kept) < self._size else matrix.copy()
            matrix.data *= np.repeat(scale, np.diff(matrix.indptr)) * scale[matrix.indices]
            matrix = matrix + sparse.diags_array(ridge * scale**2) if ridge.any() else matrix
            return matrix.toarray(order="F") if len(kept) <= DENSE_UP_TO else matrix
        if len(kept) < self._size:
            matrix, overwrite = matrix.T.take(kept, axis=0).take(kept, axis=1).T, True
        matrix = np.multiply(matrix, scale, out=matrix if overwrite else None)
        matrix *= scale[:, None]
        np.fill_diagonal(matrix, matrix.diagonal() + ridge * scale**2)
        return matrix

    def _unscaled(self, solution: Floats) -> Floats:
        weights = np.zeros((solution.shape[1], self._size))
        weights[:, self._kept] = solution.T * self._scale
        return weights

    def _solve(self) -> tuple[Inverse, Floats]:
        if not len(self._kept):
            return DenseInverse(np.ones((1, 1)), _SHIFT), self._b
        if sparse.issparse(self._matrix) and not _banded(self._matrix):
            with suppress(NotConvergingError):
                inverse: Inverse = KrylovInverse(self._matrix, _SHIFT, self._is_loose)
                return inverse, self._refined(inverse, self._b)
        inverse = self._factored(_SHIFT)
        solution = self._refined(inverse, self._b)
        left = self._b - self._matrix @ solution
        if (_norms(left) > _EXACT * _norms(solution)).any():
            # What is left is rounding, which must stay out; or a very slow chain, or nearly dependent features.
            finer = self._factored(_FINER_SHIFT)
            better = self._refined(finer, self._b)
            if self._one_hot or self._may_trap:
                helps = np.linalg.norm(self._b - self._matrix @ better) < 1e-3 * np.linalg.norm(left)
            else:
                helps = (_dots(better - solution, left) > 1e-10 * _dots(solution, self._b)).any()
            if helps and self._plausible(better, self._misfit(better)):
                return finer, better
        return inverse, solution

    def _factored(self, shift: float) -> Inverse:
        matrix, size = self._matrix, len(self._kept)
        if not sparse.issparse(matrix):
            return DenseInverse(matrix, shift)
        if size <= _DENSE_FALLBACK_UP_TO and matrix.nnz > _DENSE_FALLBACK_FILL * size**2:
            return DenseInverse(matrix.toarray(order="F"), shift)
        return SparseInverse(matrix, shift)

    def _refined(self, inverse: Inverse, b: Floats) -> Floats:
        if isinstance(inverse, KrylovInverse) and inverse.is_loose:
            return inverse(b, rough=False)
        solution, left, after = np.zeros_like(b), b, _norms(b)
        enough = 1e-13 if isinstance(inverse, KrylovInverse) else 1e-15
        for _ in range(_REFINEMENTS if b.size else 0):
            solution += inverse(left, rough=left is not b)
            before, left = after, b - self._matrix @ solution
            after = _norms(left)
            if not ((after < before / 2) & (after > enough * _norms(solution))).any():
                break
        return solution

    def _misfit(self, solution: Floats) -> float:
        sizes = _norms(self._b)
        return float((_norms(self._b - self._matrix @ solution) / np.where(sizes > 0, sizes, 1)).max())

    def _plausible(self, solution: Floats, misfit: float) -> bool:
        if not (_dots(solution, self._b) <= _LONGEST_HORIZON * _dots(self._b, self._b)).all():
            return False
        if self._one_hot:
            return bool((_norms(self._b - self._matrix @ solution) <= 10 * _EXACT * _norms(solution)).all())
        return misfit <= _CONSISTENT


def _banded(matrix: Any) -> bool:
    """A chain's A factors with little fill, and is just where Krylov methods crawl."""
    rows = np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))
    return bool(float(np.abs(rows - matrix.indices).max(initial=0)) * matrix.shape[0] <= _BAND_ENTRIES)


def _dots(these: Floats, those: Floats) -> Floats:
    return np.asarray(np.abs(np.einsum("kr,kr->r", these, those)))


def _norms(vectors: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("kr,kr->r", vectors, vectors)))
