"""Feature families: each maps states to the vectors φ(s) on which a value function is linear."""

from tdstream.features import automatic, named  # noqa: F401 (their families register themselves)
from tdstream.features.base import Features, Rows
from tdstream.features.catalog import from_description
from tdstream.features.custom import Function, Sparse
from tdstream.features.dense import RBF, Fourier, Identity, Polynomial
from tdstream.features.local import Interpolated, Tabular, Tiles

__all__ = [
    "RBF",
    "Features",
    "Fourier",
    "Function",
    "Identity",
    "Interpolated",
    "Polynomial",
    "Rows",
    "Sparse",
    "Tabular",
    "Tiles",
    "from_description",
]
