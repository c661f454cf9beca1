"""The text in which a stream's record holds its spec: format 1 while that can hold it, so that 0.1 can still write."""

import json
from typing import Any

from tdstream.errors import SpecError
from tdstream.spec import Spec

_KEYS = {"name", "states", "state_size", "actions", "rewards", "shards", "retain_mb", "backlog_mb", "publish_seconds"}
_MODEL_KEYS = {"algorithm", "gamma", "features"}
_OPTIONS = {
    "lstd": {"lambda", "ridge", "half_life", "intervals", "lanes"},
    "td": {"lambda", "step", "step_decay", "update", "lanes"},
    "lstdq": {"policy", "ridge", "half_life", "intervals"},
    "lspi": {"ridge", "iterations", "intervals", "samples"},
}


def stored_text(spec: Spec) -> str:
    """Format 1 is used only if it reads back as the very same spec."""
    whole = spec.to_stored()
    content = json.loads(whole)
    if any(table["algorithm"] not in _OPTIONS for table in content["models"].values()):
        return whole
    models = {
        name: _only(table, _MODEL_KEYS | _OPTIONS[table["algorithm"]]) for name, table in content["models"].items()
    }
    text = json.dumps(_only(content, _KEYS | {"columns"}) | {"models": models})
    try:
        return text if Spec.from_stored(text).to_stored() == whole else whole
    except SpecError:
        return whole


def _only(table: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key in keys}
