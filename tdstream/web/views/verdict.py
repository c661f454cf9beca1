"""In words: which model is best, and whether there is enough data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.estimators.estimate import Estimate
from tdstream.estimators.ranking import Ranking
from tdstream.spec import Spec
from tdstream.web.views.answers import ROUNDING, Fields, answers
from tdstream.web.views.space import Space

_JUDGED_STATES, _JUDGED_NUMBERS = 1000, 100_000
_MOSTLY = 0.9
_NARROW = 0.25  # of the values' standard deviation: with such margins, most pairs of states can be told apart


def comparison(spec: Spec, rankings: Sequence[Ranking], rows: Mapping[str, int], apart: Mapping[str, str]) -> list[str]:
    """The rankings, and why any model is in none. Each has learned `rows`; `apart` has the caller's own reasons."""
    if len(spec.models) < 2:
        return ["There is only one model, so there is nothing to compare it with."] * len(spec.models)
    sentences = list(map(str, rankings))
    if len(rankings) > 1:
        sentences.append("Those sets differ in γ, in half-life or in the rows that they saw, so neither is ahead.")
    if rankings and spec.rewards and len(spec.rewards) > 1:
        sentences.append(f"Models are ranked by the first reward, {spec.rewards[0]}.")
    ranked = [name for ranking in rankings for name in ranking.order]
    apart = {**never_ranked(spec), **apart}
    peers = ranked + [name for name in spec.models if name not in ranked and name not in apart]
    by_reason: dict[str, list[str]] = {}
    for name in (name for name in spec.models if name not in ranked):
        reason = apart.get(name) or _difference(spec, name, [peer for peer in peers if peer != name], rows)
        by_reason.setdefault(reason, []).append(name)
    return sentences + [f"Not ranked: {', '.join(names)}. {reason}" for reason, names in by_reason.items()]


def never_ranked(spec: Spec) -> dict[str, str]:
    """The models that have no held-out error, and why."""
    return {
        name: "The logged returns cannot judge the value of another policy."
        if model.estimator.learns_actions
        else "An average reward has no returns to be judged by."
        for name, model in spec.models.items()
        if model.estimator.learns_actions or not model.estimator.is_discounted
    }


def _difference(spec: Spec, name: str, peers: list[str], rows: Mapping[str, int]) -> str:
    def horizon(model: str) -> tuple[Any, ...]:
        return spec.models[model].options.gamma, spec.models[model].options.half_life

    if not peers:
        return "No other model can be compared with it."
    if not (alike := [peer for peer in peers if horizon(peer) == horizon(name)]):
        return "No other model has the same γ and half-life, so the values mean different things."
    if all(rows[peer] != rows[name] for peer in alike):
        counts = ", ".join(f"{model} {rows[model]:,}" for model in sorted([name, *alike]))
        return f"The models saw different rows ({counts}), so their errors cannot be compared."
    return "There is no held-out error on the same rows: that takes on-policy rows, intervals, and enough episodes."


def sufficiency(space: Space, estimate: Estimate, signal: int) -> Fields:
    """Judged on states like those in the data. `enough` is None if there is no telling."""
    states = space.sample_for(estimate, min(_JUDGED_STATES, max(20, _JUDGED_NUMBERS // space.schema.width)))
    if not len(states):
        return {"enough": None, "words": "No sample of the states is kept, so there is no telling."}
    found = answers(estimate, states, signal)
    values, valued = found["values"], ~np.isnan(found["values"])
    if valued.mean() < _MOSTLY:
        return {"enough": False, "words": f"It has no value for {(~valued).mean():.0%} of the states in the data."}
    if not estimate.has_intervals:
        return {"enough": None, "words": "This model has no intervals, so there is no telling."}
    margins = (found["high"] - found["low"]) / 2
    if (unbounded := np.isinf(margins).mean()) > 1 - _MOSTLY:
        return {"enough": False, "words": f"{unbounded:.0%} of the states in the data have too little for an interval."}
    margin, spread = float(np.median(margins)), float(values[np.isfinite(margins)].std())
    words = f"The median 95% margin is ±{_short(margin)}"
    if spread <= ROUNDING * np.nanmax(abs(values)):
        return {"enough": None, "words": f"{words}. Every state in the data has the same value."}
    words += f", and values differ between states by {_short(spread)} (their standard deviation)."
    if not (is_enough := margin <= _NARROW * spread):
        times = math.ceil((margin / (_NARROW * spread)) ** 2)
        words += f" To tell most states apart would take at least {_short(times)} times the data."
    if unbounded:
        words += f" {max(unbounded, 0.01):.0%} of the states have no interval yet."
    if len(found.get("actions", ())) > 1:
        words += f" The best action is clear of the others' intervals in {_clear_choices(found).mean():.0%} of states."
    return {"enough": is_enough, "words": words}


def _clear_choices(found: Fields) -> Floats:
    low, high = (np.column_stack([action[side] for action in found["actions"]]) for side in ("low", "high"))
    is_best = found["greedy"][:, None] == np.arange(low.shape[1])
    return np.asarray(np.where(is_best, low, -np.inf).max(axis=1) > np.where(is_best, -np.inf, high).max(axis=1))


def _short(number: float) -> str:
    return f"{float(f'{number:.3g}'):,.9g}"
