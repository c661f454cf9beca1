"""Small logs, and a slow row-by-row reading of them that is easy to check by eye."""

import math
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pandas as pd
from click.testing import CliRunner

import tdstream
from tdstream import Transitions
from tdstream.cli.main import main

TABULAR = {"kind": "tabular"}
PLANS = ["trial", "paid", "paused"]
CUSTOMERS = """\
customer,date,plan,amount,left
anna,2024-01-05,trial,0.5,false
bob,2024-01-07,trial,1200.25,false
anna,2024-02-15,paid,19.99,false
bob,2024-03-02,paid,29.5,true
anna,2024-03-20,paused,3,false
"""
CUSTOMER_COLUMNS = {
    "trajectory": "customer",
    "time": "date",
    "time_unit": "days",
    "state": "plan",
    "reward": "amount",
    "terminated": "left",
}
# state, reward, next state, ending, duration
CUSTOMER_STEPS = [(0, 0.5, 1, "", 41), (0, 1200.25, 1, "", 55), (1, 19.99, 2, "cut", 34), (1, 29.5, None, "end", 0)]


def spec_of(columns=None, **top):
    return {"name": "log", **(top or {"states": 1000}), "columns": columns or {}}


def customer_spec(**changes):
    return spec_of(CUSTOMER_COLUMNS | changes, states=PLANS)


def fitting_spec(states, gamma=0.9, **columns):
    return spec_of(columns, states=states, models={"m": {"gamma": gamma, "features": TABULAR}})


def values_of(source, states, **keys):
    estimate = tdstream.fit(fitting_spec(states, **keys), source)["m"]
    return estimate.value(estimate.schema.all_states)


def read_all(source, spec):
    return Transitions.concatenate(list(tdstream.read(source, spec)))


def walks(episodes):
    random, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        state = 2
        while 0 <= state < 5:
            following = state + int(random.choice([-1, 1]))
            rows.append((episode, state, following == 5, following in (-1, 5)))
            state = following
    return pd.DataFrame(rows, columns=["episode", "state", "reward", "terminated"])


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def steps(batch):
    """Each transition as a plain tuple, like CUSTOMER_STEPS."""
    listed = []
    for row in range(len(batch)):
        ending = "end" if batch.terminated[row] else "cut" if batch.truncated[row] else ""
        following = None if ending == "end" else batch.next_state[row].tolist()
        duration = () if batch.duration is None else (batch.duration[row].item(),)
        listed.append((batch.state[row].tolist(), batch.reward[row].tolist(), following, ending, *duration))
    return listed


def by_lane(batch):
    lanes = defaultdict(list)
    for lane, step in zip(batch.trajectory.tolist(), steps(batch), strict=True):
        lanes[lane].append(step)
    return dict(lanes)


def expected_by_lane(records, silence=None):
    """Records are dicts with lane, time, state, reward, and perhaps terminated, truncated and start."""
    lanes = defaultdict(list)
    for record in sorted(records, key=lambda record: record["time"]):
        lanes[record["lane"]].append(dict(record))
    expected = {lane: _lane_steps(rows, silence) for lane, rows in lanes.items()}
    return {lane: listed for lane, listed in expected.items() if listed}


def _lane_steps(rows, silence):
    for row, following in pairwise(rows):
        row["truncated"] = row.get("truncated") or following.get("start")
    if silence:
        rows = _with_silence(rows, **silence)
    rows[-1]["truncated"] = True
    listed = []
    for row, following in zip(rows, [*rows[1:], None], strict=True):
        if row.get("terminated"):
            listed.append((row["state"], row["reward"], None, "end", 0))
        elif not row.get("truncated"):
            ending = "cut" if following.get("truncated") and not following.get("terminated") else ""
            listed.append((row["state"], row["reward"], following["state"], ending, following["time"] - row["time"]))
    return listed


def _with_silence(rows, every, states, until):
    filled = []
    for row, following in zip(rows, [*rows[1:], {"time": math.inf}], strict=True):
        filled.append(row)
        step, ended = 1, row.get("terminated") or row.get("truncated")
        while not ended and (time := row["time"] + step * every) < following["time"] and time <= until:
            filled.append({"time": time, "state": states[min(step, len(states)) - 1], "reward": 0})
            step += 1
    return [row | {"terminated": False, "truncated": True} if row["time"] > until - every else row for row in filled]
