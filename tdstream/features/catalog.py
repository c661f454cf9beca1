"""Features from their description in a spec or an estimate."""

from __future__ import annotations

import inspect
from typing import Any

from tdstream.errors import SpecError
from tdstream.features.base import Features
from tdstream.features.code import UserFunction
from tdstream.features.custom import Function, Sparse
from tdstream.features.dense import RBF, Fourier, Identity, Polynomial
from tdstream.features.local import Interpolated, Tabular, Tiles

FAMILIES: dict[str, type[Features]] = {
    family.__name__.lower(): family
    for family in (Tabular, Identity, Polynomial, Interpolated, RBF, Fourier, Tiles, Sparse, Function)
}


def from_description(description: dict[str, Any]) -> Features:
    """The inverse of `Features.describe`. It never allows the code that a description names."""
    arguments = dict(description)
    kind = arguments.pop("kind", None)
    if not isinstance(kind, str) or kind.lower() not in FAMILIES:
        raise SpecError(f"kind: expected one of {', '.join(FAMILIES)}, got {kind!r}")
    family = FAMILIES[kind.lower()]
    parameters = inspect.signature(family).parameters
    for name in arguments.keys() - parameters.keys():
        raise SpecError(f"{name}: unknown key; {kind} features take {', '.join(parameters)}")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise SpecError(f"{name}: missing; {kind} features take {', '.join(parameters)}")
    if family is Function:
        arguments["function"] = UserFunction(arguments["function"])
    return family(**arguments)
