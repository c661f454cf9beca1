"""Users' functions by name. Stored data can name one, but only the user can allow it to be imported."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from tdstream.errors import SpecError, UntrustedCodeError, UserCodeError

_allowed: dict[str, Callable[..., Any] | None] = {}


def allow(function: str | Callable[..., Any], folder: Path | None = None) -> None:
    """Let streams and estimate files use this function, given itself or as "module:function".

    Its module is sought in `folder` too, after everything that is installed.
    """
    if folder and str(folder.resolve()) not in sys.path:
        sys.path.append(str(folder.resolve()))
    if callable(function):
        _allowed[UserFunction(function).name] = function
    else:
        _allowed.setdefault(UserFunction(function).name, None)


def name_of(code: Any) -> str:
    """A spawned process knows the main script under another name, which its parent would not recognise."""
    return f"{code.__module__.replace('__mp_main__', '__main__')}:{code.__qualname__}"


class UserFunction:
    """A callable that the program handed over, or a name that is imported at the first call if it was allowed."""

    def __init__(self, function: str | Callable[..., Any]) -> None:
        self._function = function if callable(function) else None
        if callable(function):
            named = function if hasattr(function, "__qualname__") else type(function)
            self.name = name_of(named)
        elif isinstance(function, str) and re.fullmatch(r"[\w.]+:[\w.<>]+", function):
            self.name = function
        else:
            raise SpecError(f'function: expected a function or "module:function", got {function!r}')

    def __eq__(self, other: object) -> bool:
        """Lambdas and closures share names, so where both functions are at hand, they are what counts."""
        if not isinstance(other, UserFunction):
            return NotImplemented
        return self._function == other._function if self._function and other._function else self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def resolve(self) -> Callable[..., Any]:
        if self._function is None:
            if self.name not in _allowed:
                raise UntrustedCodeError(
                    f"this needs the function {self.name}, which is imported only on your word: "
                    f"pass --allow {self.name}, or call tdstream.allow({self.name!r})"
                )
            try:
                self._function = _allowed[self.name] or resolve_name(self.name)
            except (ImportError, AttributeError, ValueError) as error:
                raise SpecError(
                    f"function: cannot import {self.name} ({error}); put it beside the spec, or on PYTHONPATH"
                ) from error
        return self._function

    def __call__(self, states: Any) -> Any:
        return run_user_code(self.name, self.resolve(), states)

    def __getstate__(self) -> dict[str, Any]:
        """What this process was allowed goes with it to another."""
        if self.name in _allowed:
            self.resolve()
        return vars(self)


def run_user_code(name: str, function: Callable[[Any], Any], states: Any) -> Any:
    return run(name, function, states)


def run_here(name: str, function: Callable[[Any], Any], states: Any) -> Any:
    try:
        return function(states)
    except Exception as error:
        raise UserCodeError(f"{name} raised {type(error).__name__}: {error}") from error


run = run_here  # the commands that run for long put the user's code in other processes


def allowed_names() -> list[str]:
    """What to `allow` in a child process."""
    return list(_allowed)
