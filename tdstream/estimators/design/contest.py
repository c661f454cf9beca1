"""Whether data has outgrown a design, and whether a model with a later design should replace the earlier one."""

from __future__ import annotations

import numpy as np

from tdstream.data.labels import Vocabulary
from tdstream.data.numbers import Array, Floats
from tdstream.errors import NoValueError
from tdstream.estimators.estimate import Estimate
from tdstream.estimators.held_out import by_part, mean_and_error, predictions
from tdstream.estimators.model import Model
from tdstream.estimators.ranking import rank
from tdstream.features import Features
from tdstream.features.automatic import Automatic
from tdstream.features.named import Table

_REAL = 2.36  # standard errors, as in a ranking
_FAR_FEWER = 0.5  # a share of the earlier model's rows
_SOME_UNKNOWN = 0.01  # a share of the states
_HALF_LIVES = 8  # older rows count for next to nothing
_SLIGHT = 0.05  # of a value: a new extreme that is just beyond the old one rests no more on what is unknown


def unknown(features: Features, states: Floats) -> Array:
    """Which states have a label that the features were not designed for, or lie outside their range or in a hole."""
    low, high = np.array(features.bounds() or np.full((2, features.state_size), [[-np.inf], [np.inf]]))
    is_unknown = np.zeros(len(states), bool)
    for axis in features.axes if isinstance(features, Table) else ():
        low[axis["place"]], high[axis["place"]] = axis.get("low", -np.inf), axis.get("high", np.inf)
    if isinstance(features, Automatic):  # a column that has not mattered so far may do so at new values
        places, least, most = (np.array(features.inputs["numbers"][key]) for key in ("place", "least", "most"))
        places, plain = np.unique(places.astype(int), return_index=True)  # a logarithm or a phase comes later
        low[places], high[places] = (2 * least - most)[plain], (2 * most - least)[plain]
        for column in features.inputs["labels"]:
            known = Vocabulary.of(column["labels"])
            is_unknown |= known.places(states[:, column["place"]]) == len(known)
    if (
        features.is_designed
        and len(states)
        and (novelty := features.novelty(states, features.compute(states), np.ones(features.count)))
    ):
        is_unknown |= novelty.share > _SLIGHT
    return np.asarray(is_unknown | ((states < low) | (states > high)).any(axis=1))


def should_replace(old: Model, new: Model, old_is_early: bool, recent_states: Floats) -> bool:
    """A real difference in error decides. A tie goes to the later design, but costs learned rows only if that
    design knows clearly more of the data. `old_is_early` says that the old design saw far fewer rows."""
    try:
        new_estimate = new.estimate()
    except NoValueError:
        return False
    try:
        old_estimate = old.estimate()
    except NoValueError:
        return True
    unknown_to_old, unknown_to_new = (np.count_nonzero(unknown(each.features, recent_states)) for each in (old, new))
    gained = (unknown_to_old - unknown_to_new) / max(1, len(recent_states))
    is_suspect = bool(gained >= _SOME_UNKNOWN) or "outgrown" in old_estimate.diagnostics
    if (verdict := _has_less_error(old, old_estimate, new, new_estimate, is_suspect)) is not None:
        return verdict
    rows = min(old.transitions, _HALF_LIVES * (old.options.half_life or np.inf))
    return bool(new.transitions >= rows * (_FAR_FEWER if old_is_early or gained >= _SOME_UNKNOWN else 1))


def _has_less_error(
    old: Model, old_estimate: Estimate, new: Model, new_estimate: Estimate, is_suspect: bool
) -> bool | None:
    """None for a tie, and for models whose returns are not of the policy that they value."""
    for ranking in rank({"old": old, "new": new}, {"old": old_estimate, "new": new_estimate}):
        # A ranking takes the richer features to have no bias, which a design that the data has left cannot claim.
        if ranking.ties or ranking.best == "new" or not is_suspect:
            return None if ranking.ties else ranking.best == "new"
    # They may have seen different rows. The old one's sample stands for all that it has learned, which a gain on the
    # newest rows must not cost.
    if _real_lead(old, old_estimate, new_estimate) > 0:
        return False
    lead = _real_lead(new, new_estimate, old_estimate)
    return lead > 0 if lead else None


def _real_lead(model: Model, estimate: Estimate, rival: Estimate) -> float:
    """In held-out squared error on the model's own sample, or 0 if that may be chance."""
    if not (scored := model.scored_rows(estimate)) or len(np.unique(scored[0].part)) < 2:
        return 0.0
    targets, predicted = scored
    theirs = predictions(rival.features, targets, lambda _: rival.weights)
    gains = (np.square(targets.returns - theirs) - np.square(targets.returns - predicted))[:, :1]
    [lead], [doubt] = mean_and_error(by_part(targets, gains), by_part(targets, np.ones_like(gains))[:, 0])
    return float(lead) if abs(lead) > _REAL * doubt else 0.0
