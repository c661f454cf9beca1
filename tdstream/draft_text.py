"""A drafted spec as a commented TOML file, in which whatever comes from the log stays text."""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import PrivateAttr

from tdstream.spec import Spec, load_spec

_PLAIN_KEY = re.compile(r"[A-Za-z0-9_-]+")
_ABOUT = {
    "state": 'Each column is "number", "label" for labels as they come, a list of the only labels, or { size = N }.',
    "models.auto": "With no features, the model chooses them from the data, and its lambda and ridge too.",
    "columns": "How the log's rows become steps. docs/files.md lists the keys.",
}
_MAY_BE_LABELS = 'These whole numbers may be labels. Change to "label" any whose size means nothing'
_MOST_SHOWN = 30


class DraftedSpec(Spec):
    """A Spec that prints as the file that `tdstream init` would write."""

    _text: str = PrivateAttr("")

    @staticmethod
    def of(
        content: dict[str, Any], left_out: Mapping[str, str] = {}, may_be_labels: Iterable[str] = ()
    ) -> "DraftedSpec":
        """`content` is None where a key is not given, and `left_out` says why a log's column is not in the state."""
        content = given(content)
        spec = load_spec(content)
        stored = spec.model_dump(mode="json")  # in which NumPy's numbers and a family of features are plain
        content["models"] = {"auto": {key: stored["models"]["auto"][key] for key in content["models"]["auto"]}}
        drafted = DraftedSpec.model_construct(spec.model_fields_set, **dict(spec))
        remarks = dict.fromkeys(may_be_labels, _MAY_BE_LABELS)
        remarks |= {name: f"Left out as {reason}" for name, reason in left_out.items()}
        drafted._text = _as_toml(content | {"state": stored["state"]}, remarks)
        return drafted

    def to_toml(self) -> str:
        return self._text

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__


def auto_model(gamma: float, features: Any, lam: float | None, control: bool) -> dict[str, Any]:
    return given({"algorithm": "lspi" if control else None, "gamma": gamma, "features": features, "lambda": lam})


def as_name(text: str) -> str:
    """Empty if nothing of the text can be a spec's name."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("_-")[:64]


def given(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}


def _as_toml(content: dict[str, Any], about_columns: dict[str, str]) -> str:
    tables = {"state": content["state"], "models.auto": content["models"]["auto"], "columns": content.get("columns")}
    lines = _entries({key: value for key, value in content.items() if not isinstance(value, dict)})
    for name, table in given(tables).items():
        lines += ["", f"# {_ABOUT[name]}", f"[{name}]", *_entries(table)]
        lines += _remarks(about_columns) if name == "state" else []
    if "columns" in content and "next_state" not in content["columns"]:
        lines.append("# Each next state comes from the next row of its trajectory.")
    return "\n".join(lines) + "\n"


def _remarks(about_columns: dict[str, str]) -> list[str]:
    by_reason = defaultdict[str, list[str]](list)
    for name, reason in about_columns.items():
        by_reason[reason].append(_value(name))
    remarks = (
        f"{reason}: {', '.join(names[:_MOST_SHOWN])}{', ...' * (len(names) > _MOST_SHOWN)}"
        for reason, names in by_reason.items()
    )
    return [f"# {line}" for remark in remarks for line in textwrap.wrap(remark, 116)]


def _entries(table: dict[str, Any]) -> list[str]:
    return [
        f"{key if _PLAIN_KEY.fullmatch(key) else _value(key)} = {_value(value)}"
        for key, value in table.items()
        if value is not None
    ]


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_entries(value))} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    text = json.dumps(value, ensure_ascii=False)  # TOML's strings are JSON's, but for what cannot be printed
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)
