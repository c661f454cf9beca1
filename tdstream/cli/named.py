"""Named states on the command line: how they are typed, and how they are shown."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from tdstream.errors import InputError

if TYPE_CHECKING:
    from tdstream.data.named import Field, NamedState
    from tdstream.data.numbers import Array
    from tdstream.estimators.estimate import Estimate

# The keys of [columns] that say what a cell means.
_OF_CELLS = ("missing", "blank", "decimal", "likely_decimal", "similar_labels")
_GAP_IN_LIST = r"(?<![^,])\s*(?![^,])"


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
        pairs[field.name] = _typed(field, text.strip(), estimate)
    try:
        return estimate.checked(states)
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


def _typed(field: Field, text: str, estimate: Estimate) -> Any:
    """The text is read as the one cell of a file, in the way that the estimate's log was."""
    from tdstream.data.named import NamedState
    from tdstream.data.schema import Schema
    from tdstream.files import read_states
    from tdstream.mapping import ColumnMapping

    named = NamedState((field,))
    columns = ColumnMapping(**{key: value for key, value in (estimate.columns or {}).items() if key in _OF_CELLS})
    is_bare_list = field.size and "," in text and not text.startswith(("[", "("))
    cells = {field.name: [f"[{re.sub(_GAP_IN_LIST, 'nan', text)}]" if is_bare_list else text]}
    try:
        states = read_states(cells, Schema(state_size=field.width, named=named), columns)
    except InputError as error:
        raise click.ClickException(f"{field.name}={text}: {error.problem}") from None
    return as_objects(states, named)[0][field.name] if len(states) else None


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
