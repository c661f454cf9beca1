"""Episodes that are filled to one length raise a question, and clean logs with long waits in one state do not."""

import numpy as np
import pandas as pd
import pytest

from tdstream.errors import InputError
from tests.files.helpers import read_all, spec_of

NAMES = ["state", "action", "reward", "next_state", "terminated", "truncated"]
LENGTH = 20


def corridor(random):
    """An episode that starts at a wall, so that a step of zeros is common."""
    rows, state = [], 0
    while state < 3 and len(rows) < LENGTH:
        action = int(random.random() < 0.6)
        reached = max(0, state + 2 * action - 1)
        rows.append((state, action, int(reached == 3), reached, reached == 3, reached < 3 and len(rows) == LENGTH - 1))
        state = reached
    return rows


def log_of(fill, episodes=60):
    random = np.random.default_rng(0)
    parts = [corridor(random) for _ in range(episodes)]
    rows = [(number, *row) for number, part in enumerate(parts) for row in fill(part, LENGTH - len(part))]
    return pd.DataFrame(rows, columns=["episode", *NAMES])


AFTER = {
    "zeros": lambda rows, room: rows + [(0, 0, 0, 0, False, False)] * room,
    "still terminated": lambda rows, room: rows + [(0, 0, 0, 0, True, False)] * room,
    "another value": lambda rows, room: rows + [(9, 0, -1, 9, False, False)] * room,
    "the last row": lambda rows, room: rows + rows[-1:] * room,
    "the last observation": lambda rows, room: (
        rows + [(3 * (not place), 0, 0, 0, False, False) for place in range(room)]
    ),
}
LAYOUTS = {
    "labelled": lambda log: log,
    "unlabelled": lambda log: log.drop(columns="episode"),
    "no next states": lambda log: log.drop(columns=["episode", "next_state"]),
    "interleaved": lambda log: log.iloc[np.argsort(log.groupby("episode").cumcount(), kind="stable")],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fill", AFTER)
def test_padding_after_endings(monkeypatch, fill, layout):
    monkeypatch.setattr("tdstream.files.sources.table._CHUNK_ROWS", 500)
    with pytest.raises(InputError, match="may be padding"):
        read_all(log := LAYOUTS[layout](log_of(AFTER[fill])), spec_of())
    assert len(read_all(log, spec_of({"padding": "real", "last_row": "truncated"}))) > 1100


def test_a_repeated_last_row_of_text():
    log = log_of(AFTER["the last row"]).astype({"state": str, "next_state": str})
    with pytest.raises(InputError, match="may be padding"):
        read_all(log, spec_of(states=list("0123")))


@pytest.mark.parametrize("state", [0, 9])
@pytest.mark.parametrize("layout", ["labelled", "interleaved"])
def test_padding_before_episodes(state, layout):
    log = log_of(lambda rows, room: [(state, 0, 0, state, False, False)] * room + rows)
    with pytest.raises(InputError, match=r"row 0: .*may be padding"):
        read_all(LAYOUTS[layout](log), spec_of())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_episodes_with_no_padding(layout):
    log = log_of(lambda rows, room: rows)
    assert read_all(LAYOUTS[layout](log), spec_of()).reward.sum() == log["reward"].sum()


def queue(random, rows, arrival, horizon):
    steps, waiting = [], 0
    for step, (comes, goes) in enumerate(random.random((rows, 2)) < [arrival, 0.5]):
        reached, ends = waiting + int(comes) - int(goes and waiting > 0), step % horizon == horizon - 1
        steps.append((waiting, -waiting, reached, ends))
        waiting = 0 if ends else reached
    names = ["state", "reward", "next_state", "terminated"]
    return dict(zip(names, np.array(steps).T, strict=True))


@pytest.mark.parametrize("horizon", [20, 1000])
def test_queues_that_are_often_empty(horizon):
    for seed in range(20):
        log = queue(np.random.default_rng(seed), 600, 0.03, horizon)
        for source in log, log | {"episode": np.arange(600) // horizon}:
            assert len(read_all(source, spec_of())) == 600
