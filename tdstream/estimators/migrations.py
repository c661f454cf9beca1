"""Reads a model's checkpoint of format 1 as one of format 2. The numbers here are format 1's, and never change."""

from __future__ import annotations

from math import log
from typing import Any

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.features import Features


def from_format_1(header: dict[str, Any], arrays: Arrays, features: Features) -> tuple[dict[str, Any], Arrays]:
    model, totals = dict(header["model"]), dict(header["progress"])
    signals = model["signals"] or 1
    sampled = min(2e6 // (8 * (features.state_size + signals + 3)), 16_384, (model["half_life"] or np.inf) / log(2))
    layout = {
        "groups": model.pop("groups", 1),
        "dense": model.pop("dense", False),
        "whole_traces": features.active is None or (model["lam"] > 0 and features.count <= 2048),
        "sampled": max(64, int(sampled)),
    }
    model.setdefault("unknowns", features.count)
    del totals["turn"], totals["turn_ends"]
    totals["shortfall"] = totals["transitions"] - totals["ratio_sum"]
    totals["shortfall_square"] = totals["shortfall"] - totals["ratio_sum"] + totals["ratio_square_sum"]
    arrays = arrays | {"lanes.carried": np.zeros((len(arrays["lanes.slots"]), 0))}
    arrays["lanes.group"] = arrays["lanes.group"] * (32 // layout["groups"])
    if model["algorithm"] == "td":
        layout["groups"] = 8
        arrays |= _td_lanes(arrays, signals, model["lam"], model["update"], bool(layout["whole_traces"]))
    return {"full": header["full"], "model": model, "layout": layout, "totals": totals}, arrays


def new_in_format_2(live: Arrays, features: Features) -> Arrays:
    """The arrays that format 1 lacked, given those that it had."""
    new = {"rewards": np.tile([np.inf, -np.inf, -np.inf, np.inf], (len(live["rewards"]), 1))}  # no bounds are known
    if "returns.taken" in live:
        # Where a return stopped was not kept, and the complete returns alone may be the unusually short ones.
        taken, complete = live["returns.taken"] > 0, live["returns.unseen"] <= 0.01
        is_fair = np.count_nonzero(taken & complete) >= 0.9 * np.count_nonzero(taken)
        new |= {"returns.weight": 1.0 * (taken & complete & is_fair), "returns.tails": live["returns.states"]}
    if "unit" in live:
        new["moments"] = np.zeros(live["moments"].shape) + np.array([[0], [1], [0], [0], [0]])  # no scaling so far
        # Without units, what TD had seen is taken as learned. With them it may be far off, so its step starts again.
        constant = None if features.has_units else features.constant()
        new["unit"] = live["seen"] * (0.0 if constant is None else constant)
        new["upkeep"], new["tally"] = live["upkeep"].copy(), live["tally"].copy()
        new["upkeep"]["lacks_unit"], new["upkeep"]["learned"] = constant is None, 1
        new["tally"]["rows"] *= not features.has_units
    return new


def _td_lanes(arrays: Arrays, signals: int, lam: float, update: str, whole: bool) -> Arrays:
    """A record held the trace, each signal's pending update, the features if they were listed, and the old values.

    True online TD now carries what its last update did to the next value, which was not kept, and is taken as 0.
    """
    records = np.split(arrays["lanes.traces"], np.cumsum(arrays["lanes.lengths"]))[:-1]
    padded, episodic = signals + 2 - signals % 2, update == "episode"
    carried, traces = np.zeros((len(records), padded * (update == "true_online"))), []
    for record in records:
        parts = record[:-signals].reshape(1 + signals * episodic + (not whole), -1)
        vectors = np.zeros((1 + padded * episodic, parts.shape[1]))
        vectors[: 1 + signals * episodic] = parts[: 1 + signals * episodic]
        vectors[0] /= lam or 1  # it had decayed by λ already
        traces.append((vectors if whole else np.vstack([parts[-1], vectors, np.ones(parts.shape[1])]).T).ravel())
    lengths = np.array([len(trace) for trace in traces], np.int64)
    return {"lanes.traces": np.concatenate([np.empty(0), *traces]), "lanes.lengths": lengths, "lanes.carried": carried}
