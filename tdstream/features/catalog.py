"""Features from their description in a spec or an estimate."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from tdstream.errors import SpecError
from tdstream.features.base import ARRAY_ARGUMENTS, FAMILIES, Features
from tdstream.features.code import UserFunction
from tdstream.features.custom import Function


def from_description(description: dict[str, Any]) -> Features:
    """The inverse of `Features.describe`. It never allows the code that a description names."""
    arguments = dict(description)
    kind = arguments.pop("kind", None)
    family = _family(kind)
    arguments |= {name: np.array(arguments[name]) for name in arguments.pop(ARRAY_ARGUMENTS, ())}
    parameters = inspect.signature(family).parameters
    for name in arguments.keys() - parameters.keys():
        raise SpecError(f"{name}: unknown key; {kind} features take {', '.join(parameters)}")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise SpecError(f"{name}: missing; {kind} features take {', '.join(parameters)}")
    if family is Function:
        arguments["function"] = UserFunction(arguments["function"])
    return family(**arguments)


def _family(kind: Any) -> type[Features]:
    """One that is defined in this process, by its kind or its bare name; or else one that may be imported."""
    if isinstance(kind, str):
        named = (family for family in FAMILIES.values() if family.__name__.lower() == kind.lower())
        if family := FAMILIES.get(kind) or next(named, None):
            return family
        if ":" in kind and isinstance(found := UserFunction(kind).resolve(), type) and issubclass(found, Features):
            return found
    ours = ", ".join(name for name in FAMILIES if name.isalpha())
    raise SpecError(f'kind: expected one of {ours}, or "module:Class" for a subclass of Features; got {kind!r}')
