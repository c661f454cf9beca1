"""The `[state]` table of a spec: the named columns of which a state is made."""

from __future__ import annotations

from math import prod
from typing import Any

from tdstream.data.labels import MOST_LABELS, label_code, label_text
from tdstream.data.named import MOST_NUMBERS, Field, NamedState
from tdstream.data.numbers import LARGEST
from tdstream.errors import SpecError
from tdstream.features.arguments import number, whole

_EXPECTED = '"number", "label", a list of labels, or a table with size, shape, low, high or bins'


def named_state(table: dict[str, Any]) -> NamedState:
    fields, width = [], 0
    if not table:
        raise SpecError(f"state: name one or more columns, each as {_EXPECTED}")
    for name, kind in table.items():
        fields.append(_field(name, kind, f"state.{name}"))
        if (width := width + fields[-1].width) > MOST_NUMBERS:
            raise SpecError(f"state.{name}: with this column, the state has over {MOST_NUMBERS:,} numbers and labels")
    return NamedState(tuple(fields))


def _field(name: str, kind: Any, key: str) -> Field:
    if isinstance(kind, list):
        return Field(name, is_label=True, labels=_labels(kind, key))
    if isinstance(kind, str) and kind.lower() in ("number", "label"):
        return Field(name, is_label=kind.lower() == "label")
    if not isinstance(kind, dict) or kind.keys() - {"size", "shape", "low", "high", "bins"}:
        raise SpecError(f"{key}: expected {_EXPECTED}, got {kind!r:.60}")
    size, bins = (whole(f"{key}.{part}", kind[part]) if part in kind else None for part in ("size", "bins"))
    low, high = (number(f"{key}.{part}", kind[part], -LARGEST) if part in kind else None for part in ("low", "high"))
    if low is not None and high is not None and low >= high:
        raise SpecError(f"{key}: low ({low:g}) must be below high ({high:g})")
    if "shape" in kind and not (isinstance(kind["shape"], list) and kind["shape"] and size is None):
        raise SpecError(f"{key}.shape: expected a list of lengths, such as [2, 3], in place of size")
    shape = tuple(whole(f"{key}.shape", length) for length in kind.get("shape", ())) or None
    return Field(name, size=prod(shape) if shape else size, low=low, high=high, bins=bins, shape=shape)


def _labels(listed: list[Any], key: str) -> tuple[str, ...]:
    if len(listed) > MOST_LABELS:
        raise SpecError(f"{key}: a column has at most {MOST_LABELS:,} labels")
    try:
        texts = [label_text(label_code(label)) for label in listed]
    except ValueError as error:
        raise SpecError(f"{key}: {error}") from None
    if not 0 < len(texts) == len(set(texts) - {None}):
        raise SpecError(f"{key}: expected one or more labels, all different and none empty")
    return tuple(map(str, texts))
