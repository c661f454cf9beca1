"""The spec file: a stream's shape, its models, and how files map onto it."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import FormatError, SpecError
from tdstream.estimators import layout
from tdstream.estimators.estimate import Estimate, Policy, load
from tdstream.estimators.settings import MOST_ACTIONS, MOST_SIGNALS, Settings
from tdstream.estimators.target import TargetPolicy
from tdstream.features import Features, from_description
from tdstream.features.base import MOST_FEATURES
from tdstream.features.code import allow
from tdstream.mapping import ColumnMapping

if TYPE_CHECKING:
    from tdstream.estimators.model import Model

# Names become parts of keys, URLs and metric labels.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
Label = Annotated[str, StringConstraints(min_length=1, max_length=256)]

_LARGEST_FILE = 16 << 20
_RETAINED_WITH_ACTIONS_MB = 256
_OPTIONS = {
    "lstd": {"lam", "ridge", "half_life", "intervals", "lanes"},
    "td": {"lam", "step", "step_decay", "update", "lanes"},
    "lstdq": {"policy", "ridge", "half_life", "intervals"},
    "lspi": {"ridge", "iterations", "intervals", "samples"},
}
_EXPLANATIONS = {
    "missing": "missing",
    "extra_forbidden": "unknown key; docs/spec.md lists the keys",
    "string_pattern_mismatch": "a name is a letter or digit, then up to 63 of those or '_', '.' and '-'",
}


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, populate_by_name=True)


class ModelSpec(_Section):
    """One `[models.NAME]` table. An option left out takes the algorithm's default."""

    algorithm: Literal["lstd", "td", "lstdq", "lspi"] = "lstd"
    gamma: float = Field(strict=True)
    features: dict[str, Any]
    lam: float = Field(0.0, alias="lambda", strict=True)
    ridge: float = 0.0
    half_life: float | None = None
    intervals: bool | None = None
    lanes: int | None = None
    step: float | None = None
    step_decay: float | None = None
    update: str = "step"
    policy: dict[str, Any] | list[Any] | None = None
    iterations: int = 100
    samples: int | None = Field(None, ge=1)

    @property
    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return self.model_dump(exclude={"algorithm", "gamma", "features"}, exclude_defaults=True)


class Spec(_Section):
    name: Name
    states: Annotated[int, Field(ge=1, le=MOST_FEATURES, strict=True)] | list[Label] | None = None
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
        labels = self.states if isinstance(self.states, list) else []
        for place, label in enumerate(labels):
            if label.isdecimal() and place != int(label) < len(labels):
                raise SpecError(
                    f"states: the label {label!r} would be confused with state number {int(label)}, since states count "
                    f"from 0; put a word in the labels, or give `states` as a count"
                )
        for name, model in self.models.items():
            with _under(f"models.{name}"):
                self._check_model(model)
        return self

    def _check_model(self, model: ModelSpec) -> None:
        for option in model.options.keys() - _OPTIONS[model.algorithm]:
            raise SpecError(f"{'lambda' if option == 'lam' else option}: it does not apply to {model.algorithm}")
        _settings(model)
        self._features(model)
        if model.algorithm == "td" and self.shards > 1:
            raise SpecError(
                "algorithm: TD's weights do not add across shards, as LSTD's sums do; use lstd or one shard"
            )
        if model.algorithm in ("lstdq", "lspi") and self.actions is None:
            raise SpecError(f"algorithm: {model.algorithm} needs `actions` at the top of the spec")
        if model.algorithm == "lspi" and self.rewards and len(self.rewards) > 1:
            raise SpecError("algorithm: lspi maximises one reward, and this stream has several")
        if model.algorithm == "lstdq":
            self._target(model)

    @property
    def schema(self) -> Schema:  # type: ignore[override]  # pydantic has a deprecated method of this name
        labels = tuple(self.states) if isinstance(self.states, list) else None
        names = tuple(self.rewards) if self.rewards else None
        states = len(self.states) if isinstance(self.states, list) else self.states
        return Schema(states, self.state_size, self.actions, len(names) if names else None, labels, names)

    def features(self, name: str) -> Features:
        return self._features(self.models[name])

    def _features(self, model: ModelSpec) -> Features:
        schema = self.schema
        implied: dict[str, dict[str, Any]] = {
            "tabular": {"states": schema.states},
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

    def _target(self, model: ModelSpec) -> TargetPolicy:
        description = model.policy if isinstance(model.policy, dict) else {"table": model.policy}
        return TargetPolicy.from_description(description, self.schema, Estimate.from_bytes)

    def build(self, name: str) -> Model:
        """A new, empty model."""
        model = self.models[name]
        features = self._features(model)
        if model.algorithm == "lspi":
            raise SpecError(f"models.{name}: lspi keeps no statistics; it runs on samples, through `improve`")
        options = model.options | {"gamma": model.gamma, "schema": self.schema}
        if model.algorithm == "lstdq":
            options |= {"actions": self.actions, "policy": self._target(model)}
        # Imported here, so that reading a spec never loads Numba.
        module = import_module(f"tdstream.estimators.{model.algorithm}")
        built: Model = getattr(module, model.algorithm.upper())(features, **options)
        return built

    def improve(self, name: str, batch: Transitions, start: Policy | None = None) -> Policy:
        """Run an lspi model on samples."""
        from tdstream.estimators.lspi import lspi

        model = self.models[name]
        options = {key: value for key, value in model.options.items() if key in _OPTIONS["lspi"] - {"samples"}}
        features, actions = self._features(model), self.actions or 0
        return lspi(batch, features, actions, model.gamma, start=start, schema=self.schema, **options)

    def sample_limit(self, name: str) -> int:
        model = self.models[name]
        return model.samples or layout.sample_limit(self._features(model))

    def check_memory(self) -> None:
        for name, model in self.models.items():
            with _under(f"models.{name}", ": "):
                if model.algorithm == "td":
                    layout.check_td_memory(self._features(model), self.schema)
                else:
                    blocks = 1 if model.algorithm == "lstd" else self.actions or 1
                    layout.Layout.of(self._features(model), self.schema, _settings(model), blocks)

    def with_models(self, models: Mapping[str, ModelSpec | dict[str, Any]]) -> Spec:
        """This stream with exactly these models. Those given as dicts come from the user, who may name code."""
        adopted = {name: _adopt(model, Path()) if isinstance(model, dict) else model for name, model in models.items()}
        return _validated(dict(self) | {"models": adopted})

    def to_stored(self) -> str:
        return self.model_dump_json(by_alias=True, exclude_none=True)

    @staticmethod
    def from_stored(text: str | bytes) -> Spec:
        """A spec that came from a server. It neither allows code nor reads files."""
        with _explained():
            return Spec.model_validate_json(text)


def load_spec(source: str | os.PathLike[str] | Mapping[str, Any] | Spec) -> Spec:
    """Read the user's own TOML file or dict. The functions that it names become allowed."""
    if isinstance(source, Spec):
        return source
    if isinstance(source, Mapping):
        return _from_user(dict(source), Path())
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
        if isinstance(part := model.get(key), dict) and isinstance(part.get("function"), str):
            with _under(key):
                allow(part["function"], folder)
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


def _settings(model: ModelSpec) -> Settings:
    return Settings(model.gamma, **{k: v for k, v in model.options.items() if k in Settings.__dataclass_fields__})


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
        if isinstance(cause, SpecError) and not first["loc"]:
            raise cause from None
        key = ".".join(str(part) for part in first["loc"] if part not in ("[key]", "constrained-int"))
        message = f"{first['msg'][0].lower()}{first['msg'][1:]}, got {first['input']!r:.60}"
        raise SpecError(f"{key}: {cause or _EXPLANATIONS.get(first['type'], message)}") from None


@contextmanager
def _under(prefix: str, joint: str = ".") -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise type(error)(f"{prefix}{joint}{error}") from None
