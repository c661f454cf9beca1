"""What a spec says of the rows and the models."""

from typing import Any

from tdstream.data.named import Field
from tdstream.spec import ModelSpec, Spec


def spec_facts(spec: Spec) -> dict[str, Any]:
    schema = spec.schema
    return {
        "name": spec.name,
        "states": schema.states,
        "labels": list(schema.label_numbers) or None,
        "codes": schema.codes,
        "state_size": schema.state_size,
        "state": schema.named and [_field_facts(field) for field in schema.named.fields],
        "actions": schema.actions,
        "action_names": schema.action_names,
        "rewards": schema.signal_names,
        "models": [_model_facts(key, model) for key, model in spec.models.items()],
    }


def _field_facts(field: Field) -> dict[str, Any]:
    kind = "label" if field.is_label else "vector" if field.size else "number"
    return {"kind": kind} | {key: getattr(field, key) for key in ("name", "labels", "size", "low", "high", "bins")}


def _model_facts(name: str, model: ModelSpec) -> dict[str, Any]:
    takes, options = model.estimator.takes, model.options
    return {
        "name": name,
        "algorithm": model.algorithm,
        "gamma": model.gamma,
        "lambda": "auto" if model.leaves_lambda else options.lam if "lam" in takes else None,
        "features": model.features["kind"].lower(),
        "has_q": model.estimator.learns_actions,
        "has_intervals": "intervals" in takes and options.intervals is not False,
    }
