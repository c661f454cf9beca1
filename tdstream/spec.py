"""The spec file: a stream's shape, its models, and how files map onto it."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import FormatError, InputError, SpecError
from tdstream.estimators.estimate import Estimate, Policy, load
from tdstream.estimators.lspi import LSPI, lspi, sample_limit
from tdstream.estimators.model import Model
from tdstream.estimators.options import MOST_ACTIONS, MOST_SIGNALS, Options, key_of
from tdstream.estimators.registry import ESTIMATORS
from tdstream.estimators.target import TargetPolicy
from tdstream.features import Features, from_description
from tdstream.features.base import MOST_FEATURES
from tdstream.features.code import allow
from tdstream.mapping import ColumnMapping
from tdstream.numerics.sums import Sums

# Names become parts of keys, URLs and metric labels.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
Label = Annotated[str, StringConstraints(min_length=1, max_length=256)]
Code = Annotated[int, Field(ge=-(2**53), le=2**53, strict=True)]

_FORMAT = 2
_LARGEST_FILE = 16 << 20
_RETAINED_WITH_ACTIONS_MB = 256
_EXPLANATIONS = {
    "missing": "missing",
    "extra_forbidden": "unknown key; docs/spec.md lists the keys",
    "string_pattern_mismatch": "a name is a letter or digit, then up to 63 of those or '_', '.' and '-'",
}


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, populate_by_name=True)


class ModelSpec(_Section):
    """One `[models.NAME]` table. Its other keys are the algorithm's options, of which a checked spec holds them all."""

    model_config = ConfigDict(extra="allow")

    algorithm: str = "lstd"
    gamma: Any
    features: dict[str, Any]

    @model_validator(mode="before")
    @classmethod
    def _with_every_option(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not {"gamma", "features"} <= given.keys():
            return given
        algorithm = given.get("algorithm", "lstd")
        if not isinstance(algorithm, str) or algorithm not in ESTIMATORS:
            raise SpecError(f"algorithm: expected one of {', '.join(ESTIMATORS)}, got {algorithm!r}")
        takes = ESTIMATORS[algorithm].takes
        options = Options.of(algorithm, takes, _by_name(given))
        checked = {key_of(name): getattr(options, name) for name in ("gamma", *takes)}
        return {"algorithm": algorithm, "features": given["features"]} | checked

    @property
    def estimator(self) -> type[Model]:
        return ESTIMATORS[self.algorithm]

    @property
    def options(self) -> Options:
        return Options(**_by_name(dict(self)))


def _by_name(table: dict[str, Any]) -> dict[str, Any]:
    """The options in a model's table, by their names in Python."""
    return {"lam" if key == "lambda" else key: v for key, v in table.items() if key not in ("algorithm", "features")}


class Spec(_Section):
    name: Name
    states: Annotated[int, Field(ge=1, le=MOST_FEATURES, strict=True)] | list[Label] | list[Code] | None = None
    terminal_states: list[Label | Code] | None = None
    state_size: int | None = Field(None, ge=1, le=2**17)
    actions: int | None = Field(None, ge=1, le=MOST_ACTIONS)
    rewards: list[Label] | None = Field(None, min_length=1, max_length=MOST_SIGNALS)
    shards: int = Field(1, ge=1, le=1024)
    retain_mb: float = Field(default_factory=lambda given: _RETAINED_WITH_ACTIONS_MB * bool(given.get("actions")), ge=0)
    backlog_mb: float = Field(256, gt=0)
    publish_seconds: float = Field(1.0, gt=0)
    models: dict[Name, ModelSpec] = Field(default_factory=dict, max_length=256)
    columns: ColumnMapping = ColumnMapping()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.states is None) == (self.state_size is None):
            raise SpecError("states, state_size: give exactly one; `states` if they are discrete, else `state_size`")
        for key, names in (("states", self.states), ("rewards", self.rewards)):
            if isinstance(names, list) and not 0 < len(names) == len(set(names)):
                raise SpecError(f"{key}: expected one or more names, all different")
        if self.terminal_states and self.states is None:
            raise SpecError("terminal_states: only discrete `states` can be listed; mark other endings as terminated")
        try:
            self.schema  # noqa: B018
        except InputError as error:
            raise SpecError(f"terminal_states: {error.problem}") from None
        for name, model in self.models.items():
            with _under(f"models.{name}"):
                self._check_model(model)
        return self

    def _check_model(self, model: ModelSpec) -> None:
        estimator = model.estimator
        if ":" not in str(model.features.get("kind")):  # the user's own family is imported only where it is used
            self._features(model)
        if estimator.keeps is not Sums and self.shards > 1:
            raise SpecError(
                "algorithm: TD's weights do not add across shards, as LSTD's sums do; use lstd or one shard"
            )
        if estimator.learns_actions and self.actions is None:
            raise SpecError(f"algorithm: {model.algorithm} needs `actions` at the top of the spec")
        if estimator is LSPI and self.rewards and len(self.rewards) > 1:
            raise SpecError("algorithm: lspi maximises one reward, and this stream has several")
        self._options(model)

    @property
    def schema(self) -> Schema:  # type: ignore[override]  # pydantic has a deprecated method of this name
        names = tuple(self.rewards) if self.rewards else None
        labels, codes = _labels_or_codes(self.states) if isinstance(self.states, list) else (None, None)
        states = len(self.states) if isinstance(self.states, list) else self.states
        schema = Schema(states, self.state_size, self.actions, len(names) if names else None, labels, names, codes)
        if not self.terminal_states:
            return schema
        terminal = np.concatenate([schema.check_states([state]) for state in self.terminal_states])
        return dataclasses.replace(schema, terminal=tuple(terminal.tolist()))

    def features(self, name: str) -> Features:
        return self._features(self.models[name])

    def _features(self, model: ModelSpec) -> Features:
        schema = self.schema
        implied: dict[str, dict[str, Any]] = {
            "tabular": {"states": schema.states, "codes": schema.codes},
            "identity": {"size": schema.width},
            "polynomial": {"size": schema.width},
            "sparse": {"active": schema.width // (1 + bool(model.features.get("weighted")))},
            "function": {"state_size": schema.width},
        }
        kind = str(model.features.get("kind")).lower()
        with _under("features"):
            if kind == "tabular" and schema.states is None:
                raise SpecError("kind: tabular features need discrete `states`, not `state_size`")
            features = from_description(implied.get(kind, {}) | model.features)
        if features.state_size != schema.width:
            raise SpecError(
                f"features: they take states of {features.state_size} numbers; the stream's have {schema.width}"
            )
        if features.states not in (None, schema.states):
            raise SpecError(f"features.states: the stream has {schema.states} states, not {features.states}")
        return features

    def _options(self, model: ModelSpec) -> dict[str, Any]:
        options = _by_name(dict(model))
        if "policy" in options:
            description = options["policy"] if isinstance(options["policy"], dict) else {"table": options["policy"]}
            options["policy"] = TargetPolicy.from_description(description, self.schema, Estimate.from_bytes)
        return options

    def build(self, name: str) -> Model:
        """A new, empty model."""
        model = self.models[name]
        if model.estimator.needs_all_samples:
            raise SpecError(f"models.{name}: lspi keeps no statistics; it runs on samples, through `improve`")
        return model.estimator.build(self._features(model), self.schema, self._options(model))

    def improve(self, name: str, batch: Transitions, start: Policy | None = None) -> Policy:
        """Run an lspi model on samples."""
        model = self.models[name]
        features, actions = self._features(model), self.actions or 0
        return lspi(batch, features, actions, start=start, schema=self.schema, **self._options(model))

    def sample_limit(self, name: str) -> int:
        """How many of the newest samples an lspi model uses."""
        return self.models[name].options.samples or sample_limit(self.features(name))

    def check_memory(self) -> None:
        """Raises CapacityError if a model cannot fit."""
        for name, model in self.models.items():
            with _under(f"models.{name}", ": "):
                estimator = model.estimator
                estimator.keeps.check_memory(*estimator.plan(self._features(model), self.schema, model.options))

    def with_models(self, models: Mapping[str, ModelSpec | dict[str, Any]]) -> Spec:
        """This stream with exactly these models. Those given as dicts come from the user, who may name code."""
        adopted = {
            name: _adopt(_plain(model), Path()) if isinstance(model, dict) else model for name, model in models.items()
        }
        return _validated(dict(self) | {"models": adopted})

    def to_stored(self) -> str:
        return json.dumps({"format": _FORMAT} | self.model_dump(mode="json", by_alias=True, exclude_none=True))

    @staticmethod
    def from_stored(text: str | bytes) -> Spec:
        """A spec that came from a server. It neither allows code nor reads files."""
        content = json.loads(text)
        if content.pop("format", 1) == 1:  # it wrote the default ridge as 0
            for model in content["models"].values():
                model["ridge"] = model.get("ridge") or None
        return _validated(content)


def _labels_or_codes(states: list[str] | list[int]) -> tuple[tuple[str, ...] | None, tuple[int, ...] | None]:
    """States with labels can also be given by number. Where that would confuse them, the labels are their numbers."""
    labels = tuple(map(str, states))
    confused = [label for place, label in enumerate(labels) if label.isdecimal() and place != int(label) < len(labels)]
    if not confused and isinstance(states[0], str):
        return labels, None
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", label) for label in labels):
        return None, tuple(map(int, labels))
    raise SpecError(
        f"states: the label {(confused or labels)[0]!r} would be confused with a state's number, since states count "
        "from 0; make every label a plain whole number, or put a word in each"
    )


def load_spec(source: str | os.PathLike[str] | Mapping[str, Any] | Spec) -> Spec:
    """Read the user's own TOML file or dict. The functions that it names become allowed."""
    if isinstance(source, Spec):
        return source
    if isinstance(source, Mapping):
        return _from_user(_plain(source), Path())
    path = Path(source)
    with _under(str(path), ": "):
        try:
            if path.stat().st_size > _LARGEST_FILE:
                raise SpecError(f"a spec is at most {_LARGEST_FILE >> 20} MB; is this a data file?")
            content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise SpecError(f"cannot read the spec: {error.strerror}") from None
        except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise SpecError(f"not valid TOML in UTF-8: {error}") from None
        return _from_user(content, path.parent)


def _from_user(content: dict[str, Any], folder: Path) -> Spec:
    if isinstance(content.get("models"), dict):
        adopted = {}
        for name, model in content["models"].items():
            with _under(f"models.{name}"):
                adopted[name] = _adopt(model, folder) if isinstance(model, dict) else model
        content = content | {"models": adopted}
    return _validated(content)


def _adopt(model: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Allow the functions that the user's model names, and take in the estimate file that its policy names."""
    for key in ("features", "policy"):
        for name in _code_in(model.get(key)):
            with _under(key):
                allow(name, folder)
    match model.get("policy"):
        case {"greedy": str(file)}:
            try:
                policy = load(folder / file)
            except (OSError, FormatError) as error:
                raise SpecError(f"policy.greedy: {error}") from None
            if not isinstance(policy, Policy):
                raise SpecError(f"policy.greedy: {file} holds state values, and this needs action values")
            return model | {"policy": TargetPolicy(policy, policy.schema).describe()}
    return model


def _code_in(part: Any) -> list[str]:
    """The names of the user's functions and classes in a model's features or policy."""
    if not isinstance(part, dict):
        return []
    names = [part.get("function"), part.get("kind") if ":" in str(part.get("kind")) else None]
    return [name for name in names if isinstance(name, str)]


def _plain(value: Any) -> Any:
    """With NumPy's arrays and numbers as Python's, and a family as its description, so that a spec can be stored."""
    if isinstance(value, Features):
        return value.stored()
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _validated(content: dict[str, Any]) -> Spec:
    with _explained():
        return Spec.model_validate(content)


@contextmanager
def _explained() -> Iterator[None]:
    """Turn pydantic's report into one line that starts with the key."""
    try:
        yield
    except ValidationError as error:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        cause = first.get("ctx", {}).get("error")
        key = ".".join(str(part) for part in first["loc"] if part not in ("[key]", "constrained-int"))
        if isinstance(cause, SpecError):
            raise type(cause)(f"{key}.{cause}" if key else str(cause)) from None
        message = f"{first['msg'][0].lower()}{first['msg'][1:]}, got {first['input']!r:.60}"
        raise SpecError(f"{key}: {cause or _EXPLANATIONS.get(first['type'], message)}") from None


@contextmanager
def _under(prefix: str, joint: str = ".") -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise type(error)(f"{prefix}{joint}{error}") from None
