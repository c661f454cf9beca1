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

from tdstream.data.bounds import Bounds
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import FormatError, InputError, SpecError
from tdstream.estimators.design.families import AUTO, completed, family_of, kind_of
from tdstream.estimators.design.sample import Sample
from tdstream.estimators.estimate import Estimate, Policy, load
from tdstream.estimators.lspi import LSPI, lspi, sample_limit
from tdstream.estimators.model import Model
from tdstream.estimators.options import MOST_ACTIONS, MOST_SIGNALS, Options, key_of
from tdstream.estimators.registry import ESTIMATORS
from tdstream.estimators.target import TargetPolicy
from tdstream.features import Features
from tdstream.features.base import MOST_FEATURES
from tdstream.features.code import allow
from tdstream.mapping import ColumnMapping
from tdstream.numerics.sums import Sums
from tdstream.state_table import named_state

# Names become parts of keys, URLs and metric labels.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
Label = Annotated[str, StringConstraints(min_length=1, max_length=256)]
Code = Annotated[int, Field(ge=-(2**53), le=2**53, strict=True)]

_FORMAT = 2
_LARGEST_FILE = 16 << 20
RETAINED_MB = 256
_UNDESIGNED = (
    "this model makes its choices from data: use `fit` or a stream, or first call `spec.designed(name, batch)`"
)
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
    features: dict[str, Any] = {"kind": AUTO}

    @model_validator(mode="before")
    @classmethod
    def _with_every_option(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        algorithm = given.get("algorithm", "lstd")
        if not isinstance(algorithm, str) or algorithm not in ESTIMATORS:
            raise SpecError(f"algorithm: expected one of {', '.join(ESTIMATORS)}, got {algorithm!r}")
        if not ESTIMATORS[algorithm].is_discounted:
            if given.get("gamma", 1) != 1:
                raise SpecError(f"gamma: it does not apply to {algorithm}, which does not discount")
            given = given | {"gamma": 1}
        if "gamma" not in given:
            return given
        takes = ESTIMATORS[algorithm].takes
        features = given.get("features", AUTO)
        features = {"kind": features} if isinstance(features, str) else features
        is_automatic = isinstance(features, dict) and kind_of(features) == AUTO
        leaves_lambda = "lam" in takes and given.get("lambda", given.get("lam", is_automatic and AUTO)) == AUTO
        options = Options.of(algorithm, takes, _by_name(given))
        checked = {key_of(name): getattr(options, name) for name in ("gamma", *takes)}
        return {"algorithm": algorithm, "features": features} | checked | ({"lambda": AUTO} if leaves_lambda else {})

    @property
    def leaves_lambda(self) -> bool:
        return dict(self).get("lambda") == AUTO

    @property
    def estimator(self) -> type[Model]:
        return ESTIMATORS[self.algorithm]

    @property
    def options(self) -> Options:
        """A λ that is still to be chosen counts as one half."""
        return Options(**_by_name(dict(self) | ({"lambda": 0.5} if self.leaves_lambda else {})))


def _by_name(table: dict[str, Any]) -> dict[str, Any]:
    """The options in a model's table, by their names in Python, without those that are left to be chosen."""
    named = {"lam" if key == "lambda" else key: v for key, v in table.items() if key not in ("algorithm", "features")}
    return {name: v for name, v in named.items() if not (name in ("lam", "ridge") and isinstance(v, str) and v == AUTO)}


class Spec(_Section):
    name: Name
    states: Annotated[int, Field(ge=1, le=MOST_FEATURES, strict=True)] | list[Label] | list[Code] | None = None
    terminal_states: list[Label | Code] | None = None
    state_size: int | None = Field(None, ge=1, le=2**17)
    state: dict[Label, Any] | None = None
    actions: (
        Annotated[int, Field(ge=1, le=MOST_ACTIONS)] | Annotated[list[Label], Field(max_length=MOST_ACTIONS)] | None
    ) = None
    rewards: list[Label] | None = Field(None, min_length=1, max_length=MOST_SIGNALS)
    shards: int = Field(1, ge=1, le=1024)
    retain_mb: float = Field(RETAINED_MB, ge=0)
    history_mb: float = Field(256, ge=0)
    backlog_mb: float = Field(256, gt=0)
    publish_seconds: float = Field(1.0, gt=0)
    models: dict[Name, ModelSpec] = Field(default_factory=dict, max_length=256)
    columns: ColumnMapping = ColumnMapping()
    bounds: dict[Label, Any] | None = None
    watch: dict[Label, Any] | None = Field(None, max_length=256)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.states, self.state_size, self.state).count(None) != 2:
            raise SpecError(
                "states, state_size: give exactly one, or a [state] table; `states` if they are discrete, "
                "`state_size` for a vector, [state] for named columns"
            )
        for key, names in (("states", self.states), ("rewards", self.rewards), ("actions", self.actions)):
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
        self.limits, self.watched  # noqa: B018
        return self

    @property
    def limits(self) -> Bounds:
        """What `[bounds]` allows."""
        return Bounds(self.bounds or {}, self.schema)

    @property
    def watched(self) -> dict[str, Any]:
        """Each state in `[watch]`, as a batch of one in normal form."""
        found, schema = {}, self.schema if self.watch else Schema()
        for name, state in (self.watch or {}).items():
            try:
                whole = (
                    dict.fromkeys(schema.named.places) | state if schema.named and isinstance(state, dict) else state
                )
                if schema.named and isinstance(whole, dict) and (unknown := whole.keys() - schema.named.places.keys()):
                    raise InputError(f"the state has no column {min(unknown)!r:.60}")
                found[name] = schema.check_states([whole])
            except InputError as error:
                raise SpecError(f"watch.{name}: {error.at_row(None)}") from None
        return found

    def _check_model(self, model: ModelSpec) -> None:
        estimator = model.estimator
        if self._completed(model) is None and estimator.keeps is not Sums and kind_of(model.features) == AUTO:
            raise SpecError(
                f"features: {model.algorithm} needs them named; the automatic ones are for the least-squares models"
            )
        if ":" not in kind_of(model.features):  # the user's own family is imported only where it is used
            self._provisional(model)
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
        named = None if self.state is None else named_state(self.state)
        action_names = tuple(self.actions) if isinstance(self.actions, list) else None
        actions = len(self.actions) if isinstance(self.actions, list) else self.actions
        size, signals = len(named.names) if named else self.state_size, len(names) if names else None
        schema = Schema(states, size, actions, signals, labels, names, codes, (), named, action_names)
        if not self.terminal_states:
            return schema
        terminal = np.concatenate([schema.check_states([state]) for state in self.terminal_states])
        return dataclasses.replace(schema, terminal=tuple(terminal.tolist()))

    def features(self, name: str) -> Features:
        return self._features(self.models[name])

    def needs_design(self, name: str) -> bool:
        """Whether something about the model must be chosen from data before it can be built."""
        return self.models[name].leaves_lambda or self._completed(self.models[name]) is None

    def designed(self, name: str, sample: Sample | Transitions, is_final: bool = True) -> Spec:
        """This spec, with all that the model leaves open chosen from the sample.

        Without `is_final`, more rows may come, so a column that looks like an id is left out and not refused.
        """
        from tdstream.estimators.design.choices import choose

        model, sample = self.models[name], sample if isinstance(sample, Sample) else Sample.of(self.schema, sample)
        options, lam = model.options, None if model.leaves_lambda else model.options.lam
        features, lam = choose(sample, model.features, options.gamma, lam, model.estimator, is_final)
        return self.with_design(name, {"features": features} | ({"lambda": lam} if model.leaves_lambda else {}))

    def design_of(self, name: str) -> dict[str, Any]:
        """The JSON with which `with_design` makes the same choices again."""
        return {key: value for key, value in self.models[name] if key in ("features", "lambda")}

    def table_of(self, name: str) -> dict[str, Any]:
        """As it is stored, all of the model's table that its sums depend on: every key but the ridge."""
        table: dict[str, Any] = json.loads(self.models[name].model_dump_json(by_alias=True, exclude={"ridge"}))
        return table

    def with_design(self, name: str, design: dict[str, Any]) -> Spec:
        with _explained():
            model = ModelSpec.model_validate(dict(self.models[name]) | design)
        return self.model_copy(update={"models": self.models | {name: model}})

    def _completed(self, model: ModelSpec) -> dict[str, Any] | None:
        with _under("features"):
            return completed(model.features, self.schema)

    def _provisional(self, model: ModelSpec) -> Features | None:
        """Its features, if need be for a made-up sample, so that their keys and their size can be checked."""
        with _under("features"):
            description = completed(model.features, self.schema, Sample(self.schema))
        return self._family(description) if description else None

    def _features(self, model: ModelSpec) -> Features:
        if (description := self._completed(model)) is None:
            raise SpecError(_UNDESIGNED)
        return self._family(description)

    def _family(self, description: dict[str, Any]) -> Features:
        schema = self.schema
        with _under("features"):
            features = family_of(description, schema)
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
        return options | self._censoring(model)

    def _censoring(self, model: ModelSpec) -> dict[str, bool]:
        if "censored" not in model.estimator.takes:
            return {}
        implied = bool(self.columns.time_unit and not (self.columns.silence or self.columns.last_row))
        return {"censored": implied if model.options.censored is None else model.options.censored}

    def solving_options(self, name: str) -> dict[str, Any]:
        """Those of a model's options that can change with nothing learned again."""
        return {"ridge": self.models[name].options.ridge} | self._censoring(self.models[name])

    def build(self, name: str) -> Model:
        """A new, empty model."""
        model = self.models[name]
        if model.estimator.needs_all_samples:
            raise SpecError(f"models.{name}: lspi keeps no statistics; it runs on samples, through `improve`")
        if model.leaves_lambda:
            raise SpecError(_UNDESIGNED)
        return model.estimator.build(self._features(model), self.schema, self._options(model))

    def improve(self, name: str, batch: Transitions, start: Policy | None = None) -> Policy:
        """Run an lspi model on samples."""
        if self.needs_design(name):
            return self.designed(name, batch).improve(name, batch, start)
        model = self.models[name]
        features, actions = self._features(model), self.schema.actions or 0
        return lspi(batch, features, actions, start=start, schema=self.schema, **self._options(model))

    def sample_limit(self, name: str) -> int:
        """How many of the newest samples an lspi model uses."""
        return self.models[name].options.samples or sample_limit(self.features(name))

    def check_memory(self) -> None:
        """Raises CapacityError if a model cannot fit."""
        for name, model in self.models.items():
            with _under(f"models.{name}", ": "):
                if features := self._provisional(model):
                    model.estimator.keeps.check_memory(*model.estimator.plan(features, self.schema, model.options))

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
