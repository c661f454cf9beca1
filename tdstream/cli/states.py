"""States as they are typed on a command line."""

import re
import sys
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.errors import InputError

MOST_LISTED = 1000


def parse_states(words: Sequence[str], schema: Schema) -> tuple[list[str], Array]:
    """The states' names for display, and the states in normal form."""
    names = _names(words, schema)
    try:
        return names, schema.check_states(names if schema.labels else [_numbers(name, schema) for name in names])
    except InputError as error:
        raise InputError(f"state {names[error.row or 0]}: {error.problem}") from None


def plain_states(states: Array, schema: Schema) -> Any:
    """The states for JSON: labels where the stream has them."""
    return np.take(schema.labels, states) if schema.labels else states


def _names(words: Sequence[str], schema: Schema) -> list[str]:
    for word in words:
        if word.startswith("--") and word not in schema.label_numbers:
            raise click.NoSuchOption(word)
    if not words:
        if schema.states is None or schema.states > MOST_LISTED:
            raise click.UsageError(f"give one or more states, such as {','.join('0' * min(schema.width, 8))}")
        return list(schema.labels or map(str, range(schema.states)))
    if list(words) == ["-"]:
        return [line.strip() for line in sys.stdin if line.strip()]
    if len(words) == schema.width > 1 and all(len(_pieces(word)) == 1 for word in words):
        return [",".join(_pieces(" ".join(words)))]
    return list(words)


def _pieces(text: str) -> list[str]:
    return text.strip("[]() ").replace(",", " ").split()


def _numbers(name: str, schema: Schema) -> list[float]:
    try:
        numbers = [int(piece) if re.fullmatch(r"-?\d{1,15}", piece) else float(piece) for piece in _pieces(name)]
    except ValueError:
        numbers = []
    if len(numbers) != schema.width:
        expected = "a number" if schema.width == 1 else f"{schema.width} numbers separated by commas"
        raise click.ClickException(f"state {name!r}: expected {expected}")
    return numbers
