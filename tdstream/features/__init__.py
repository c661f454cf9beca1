"""Feature families: each maps states to the vectors φ(s) on which a value function is linear."""

from tdstream.features.base import Features
from tdstream.features.catalog import FAMILIES, from_description
from tdstream.features.custom import Function, Sparse
from tdstream.features.dense import RBF, Fourier, Identity, Polynomial
from tdstream.features.local import Interpolated, Tabular, Tiles

__all__ = [
    "FAMILIES",
    "RBF",
    "Features",
    "Fourier",
    "Function",
    "Identity",
    "Interpolated",
    "Polynomial",
    "Sparse",
    "Tabular",
    "Tiles",
    "from_description",
]
