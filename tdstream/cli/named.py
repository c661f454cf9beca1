"""Named states on the command line: how they are typed, and how they are shown."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from tdstream.errors import InputError

if TYPE_CHECKING:
    from tdstream.data.named import Field, NamedState
    from tdstream.data.numbers import Array
    from tdstream.estimators.estimate import Estimate


def typed_states(words: Sequence[str], estimate: Estimate, named: NamedState) -> Array:
    """From pairs such as tier=plus, JSON, or one file. A name that comes again starts the next state."""
    fields = {field.name.casefold(): field for field in named.fields} | {field.name: field for field in named.fields}
    if len(words) == 1 and (words[0] == "-" or (os.path.isfile(words[0]) and words[0] not in _listed(named))):
        from tdstream.files import read_states
        from tdstream.mapping import ColumnMapping

        return read_states(words[0], estimate.schema, ColumnMapping.model_validate(estimate.columns or {}))
    states: list[Any] = []
    pairs: dict[str, Any] = {}
    for word in words:
        if word.startswith("--"):
            raise click.NoSuchOption(word)
        if word.lstrip(" [\n").startswith("{"):
            states, pairs = states + _objects(word), {}
            continue
        name, is_pair, text = word.partition("=")
        field = (fields.get(name) or fields.get(name.casefold())) if is_pair else None
        if not is_pair and len(named.fields) == 1:
            field, text = named.fields[0], word
        if not field:
            raise click.ClickException(f"{word!r} is no file, and no part of a state such as {example(named)}")
        if not pairs or field.name in pairs:
            states.append(pairs := {})
        pairs[field.name] = _typed(field, text.strip())
    try:
        return estimate.schema.check_states(states)
    except InputError as error:
        problem = error.problem.replace("give None for", "put nothing after = or null in JSON for")
        raise InputError(f"state {(error.row or 0) + 1}: {problem}", column=(error.column or "")[6:]) from None


def example(named: NamedState) -> str:
    return " ".join(f"{field.name}={(field.labels or ['...'])[0]}" for field in named.fields[:8])


def _listed(named: NamedState) -> Sequence[str]:
    return named.fields[0].labels or ()


def _objects(word: str) -> list[Any]:
    try:
        found = json.loads(word)
    except json.JSONDecodeError as error:
        raise click.ClickException(f"{word!r:.80} is not valid JSON: {error.msg}") from None
    return found if isinstance(found, list) else [found]


def _typed(field: Field, text: str) -> Any:
    if field.is_label or not text:
        return text or None
    try:
        numbers = [float(piece.strip() or "nan") for piece in text.strip("[]").split(",")]
    except ValueError:
        numbers = []
    if len(numbers) != field.width:
        expected = f"{field.size} numbers separated by commas" if field.size else "a number"
        raise click.ClickException(f"{field.name}={text}: expected {expected}")
    return numbers if field.size else numbers[0]


def as_objects(states: Array, named: NamedState) -> list[dict[str, Any]]:
    columns = {name: column.tolist() for name, column in named.columns(states).items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def as_text(states: Array, named: NamedState) -> dict[str, list[str]]:
    """A column for each field that any of the states has."""
    has_any = {name: not np.isnan(states[:, places]).all() for name, places in named.places.items()}
    columns = named.columns(states).items()
    return {
        name: list(map(_shown, each.tolist())) for name, each in columns if has_any[name] or not any(has_any.values())
    }


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_shown, value))
    if isinstance(value, str):
        return value
    return "-" if value is None or math.isnan(value) else f"{value:.8g}"
