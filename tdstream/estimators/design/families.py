"""From a model's `features` in a spec to a family, with what the spec implies and what only a sample can tell."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.labels import label_text
from tdstream.data.named import NamedState
from tdstream.data.schema import Schema
from tdstream.errors import SpecError
from tdstream.estimators.design.sample import Sample
from tdstream.features import Features, from_description
from tdstream.features.named import Numbers

AUTO = "auto"
_BOXED = ("tiles", "fourier")
_DESIGNED = ("automatic", "table")


def kind_of(description: dict[str, Any]) -> str:
    return str(description.get("kind")).lower()


def completed(description: dict[str, Any], schema: Schema, sample: Sample | None = None) -> dict[str, Any] | None:
    """The description with its bounds and labels filled in; or None, if that takes a sample and there is none."""
    kind = kind_of(description)
    if kind == AUTO:
        for key in description.keys() - {"kind"}:
            raise SpecError(f"{key}: unknown key; the automatic features take none")
        return {"kind": "tabular"} if schema.states else None
    if kind == "tabular" and schema.named:
        axes = [_axis(schema.named, place, sample) for place in _table_places(description, schema.named)]
        return None if None in axes else {"kind": "table", "state_size": schema.width, "axes": axes}
    if kind in _BOXED and not {"low", "high"} <= description.keys():
        bounds = [_bounds(schema.named, place, sample) for place in _number_places(description, schema)]
        known = [each for each in bounds if each]
        return (
            dict(zip(("low", "high"), np.array(known).T.tolist(), strict=True)) | description
            if known == bounds
            else None
        )
    return description


def family_of(description: dict[str, Any], schema: Schema) -> Features:
    """Of a completed description."""
    kind = kind_of(description)
    if kind == "tabular" and schema.states is None:
        raise SpecError("kind: tabular features need discrete `states` or a named [state], not `state_size`")
    if not schema.named or kind in _DESIGNED:
        return from_description(_with_sizes(description, schema, schema.width))
    places = _number_places(description, schema)
    family = _with_sizes({key: value for key, value in description.items() if key != "columns"}, schema, len(places))
    features = Numbers(schema.width, places, [schema.named.names[place] for place in places], family)
    if features.inner.state_size != len(places):
        given = ", ".join(features.columns[:12])
        raise SpecError(f"columns: the features take {features.inner.state_size} numbers, and would be given {given}")
    return features


def _with_sizes(description: dict[str, Any], schema: Schema, width: int) -> dict[str, Any]:
    implied: dict[str, dict[str, Any]] = {
        "tabular": {"states": schema.states, "codes": schema.codes},
        "identity": {"size": width},
        "polynomial": {"size": width},
        "sparse": {"active": width // (1 + bool(description.get("weighted")))},
        "function": {"state_size": width},
    }
    return implied.get(kind_of(description), {}) | description


def _chosen_places(description: dict[str, Any], named: NamedState, usable: list[int], what: str) -> list[int]:
    """Those of its `columns`, in their order; or else all that the family can use."""
    columns = description.get("columns")
    if columns is None and usable:
        return usable
    choices = {named.owners[place].name: None for place in usable}
    if not (
        isinstance(columns, list) and columns and all(isinstance(name, str) and name in choices for name in columns)
    ):
        raise SpecError(f"columns: these features take {what}, of which the state has {', '.join(choices) or 'none'}")
    return [place for name in columns for place in usable if named.owners[place].name == name]


def _number_places(description: dict[str, Any], schema: Schema) -> list[int]:
    if not (named := schema.named):
        return list(range(schema.width))
    usable = [place for place, field in enumerate(named.owners) if not field.is_label]
    return _chosen_places(description, named, usable, "numbers")


def _table_places(description: dict[str, Any], named: NamedState) -> list[int]:
    for key in description.keys() - {"kind", "columns"}:
        raise SpecError(f"{key}: unknown key; a table on a named state takes columns")
    usable = [place for place, field in enumerate(named.owners) if field.is_label or field.bins]
    return _chosen_places(description, named, usable, "labels and numbers with `bins`")


def _axis(named: NamedState, place: int, sample: Sample | None) -> dict[str, Any] | None:
    field, axis = named.owners[place], {"name": named.names[place], "place": place}
    if field.is_label:
        return labels_axis(named, place, sample)
    bounds = _bounds(named, place, sample)
    return bounds and axis | {"low": bounds[0], "high": bounds[1], "bins": field.bins}


def labels_axis(named: NamedState, place: int, sample: Sample | None) -> dict[str, Any] | None:
    listed: list[Any] = list(named.owners[place].labels or ())
    if not listed and sample:
        listed = sorted(map(label_text, sample.labels[place].tolist()), key=_reading_order)
    return {"name": named.names[place], "place": place, "labels": listed} if listed else None


def _reading_order(label: str | None) -> tuple[int, int, str]:
    return (2, 0, "") if label is None else (0, int(label), "") if label.isdecimal() else (1, 0, label)


def _bounds(named: NamedState | None, place: int, sample: Sample | None) -> tuple[float, float] | None:
    low, high = (named.owners[place].low, named.owners[place].high) if named else (None, None)
    if low is not None and high is not None:
        return low, high
    if not sample:
        return None
    seen = np.nan_to_num([sample.low[place], sample.high[place]], posinf=0, neginf=0).tolist()
    least, most = seen[0] if low is None else low, seen[1] if high is None else high
    if least < most:
        return least, most
    room = max(1.0, abs(least), abs(most))
    return (least, least + room) if high is None else (most - room, most)
