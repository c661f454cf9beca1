"""Ways to apply (A + shift·I)⁻¹ to the columns of an array."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack

from tdstream.data.numbers import Floats

_KRYLOV_STEPS, _KRYLOV_ROUNDS = 300, 8
_GAIN_A_ROUND = 20  # a round that gains less has stalled


class NotConvergingError(Exception):
    """The iterative method gave up, and a factorisation is needed."""


class Inverse(ABC):
    shift: float

    @abstractmethod
    def __call__(self, vectors: Floats, rough: bool) -> Floats:
        """With `rough`, a few digits are enough."""

    def rank_and_condition(self) -> tuple[int | None, float | None]:
        """None for what is not known, and for the condition of a singular matrix."""
        return None, None


class DenseInverse(Inverse):
    def __init__(self, matrix: Floats, shift: float) -> None:
        self._matrix, self.shift = matrix, shift
        shifted = matrix.copy(order="F")
        shifted[np.diag_indices(len(matrix))] += shift
        self._factors, self._pivots, _ = lapack.dgetrf(shifted, overwrite_a=True)

    def __call__(self, vectors: Floats, rough: bool) -> Floats:
        return np.asarray(lapack.dgetrs(self._factors, self._pivots, vectors)[0])

    def rank_and_condition(self) -> tuple[int | None, float | None]:
        size = len(self._matrix)
        rank = size - self._nullity()
        if rank < size:
            return rank, None
        reciprocal = lapack.dgecon(self._factors, lapack.dlange("1", self._matrix))[0]
        return rank, float(1 / reciprocal) if reciprocal > 0 else None

    def _nullity(self) -> int:
        """shift·(A + shift·I)⁻¹ projects onto A's null space, so its trace is that space's dimension.

        Each null direction leaves a tiny pivot, which bounds how many probes it takes to span them all.
        """
        size = len(self._matrix)
        suspects = int(np.count_nonzero(np.abs(self._factors.diagonal()) < 1e5 * self.shift))
        if not suspects:
            return 0
        probes = np.random.default_rng(0).uniform(-1, 1, (min(size, suspects + 2), size)).T
        basis = linalg.qr(self(probes, True), mode="economic", overwrite_a=True, check_finite=False)[0]
        return int(np.clip(round(self.shift * float(np.einsum("kp,kp", basis, self(basis, True)))), 0, suspects))


class SparseInverse(Inverse):
    def __init__(self, matrix: Any, shift: float) -> None:
        # A's pattern is nearly symmetric and its diagonal strong, so this ordering leaves far less fill.
        ordering = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 1e-3, "options": {"SymmetricMode": True}}
        self.shift = shift
        self._factors = sparse.linalg.splu(_shifted(matrix, shift).tocsc(), **ordering)

    def __call__(self, vectors: Floats, rough: bool) -> Floats:
        return np.asarray(self._factors.solve(vectors))


class KrylovInverse(Inverse):
    """BiCGSTAB. The scaling that A already has is its preconditioner.

    `is_loose` is for a matrix whose ridge moves the solution by far more than a few lost digits do.
    """

    def __init__(self, matrix: Any, shift: float, is_loose: bool) -> None:
        self._matrix, self.shift, self.is_loose = matrix if is_loose else _shifted(matrix, shift), shift, is_loose

    def __call__(self, vectors: Floats, rough: bool) -> Floats:
        return np.column_stack([self._solve(vector, rough) for vector in vectors.T])

    def _solve(self, vector: Floats, rough: bool) -> Floats:
        size = np.linalg.norm(vector)
        if size == 0:
            return vector
        # A start that is not zero avoids the breakdown that a lone reward causes.
        solution = np.random.default_rng(0).uniform(-1, 1, len(vector)) / np.sqrt(len(vector)) / 1000
        tolerance = (1e-2 if rough else 1e-5) if self.is_loose else 1e-4 if rough else 1e-10
        limits, left = {"rtol": tolerance, "maxiter": _KRYLOV_STEPS}, 1.0
        for _ in range(_KRYLOV_ROUNDS):
            with np.errstate(all="ignore"):
                solution, failed = sparse.linalg.bicgstab(self._matrix, vector / size, solution, **limits)
            before, left = left, float(np.linalg.norm(vector / size - self._matrix @ solution))
            if not failed or ((rough or self.is_loose) and left < 100 * min(tolerance, 1e-4)):
                return np.asarray(solution * size)
            if not left < before / _GAIN_A_ROUND:
                break
        raise NotConvergingError


def _shifted(matrix: Any, shift: float) -> Any:
    return matrix + shift * sparse.eye_array(matrix.shape[0], format="csr")
