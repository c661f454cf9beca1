"""A column or a reward that is not accounted for raises a question, with a key that settles it. Others raise none."""

import numpy as np
import pandas as pd
import pytest

from tdstream.errors import InputError, SpecError
from tests.files.helpers import read_all, spec_of, steps

ROWS = np.arange(60)
LOG = {"state": ROWS, "reward": np.ones(60)}
ENDS = ROWS % 5 == 4
# The extra columns, what the question offers, and how many transitions there are when that is taken up.
UNEXPLAINED = {
    "ending": ({"game_over": ENDS}, {"terminated": "game_over"}, 60),
    "second ending": ({"terminated": ROWS == 59, "is_last": ENDS}, {"done": "is_last"}, 49),
    "ending in infos": ({"infos/TimeLimit.truncated": ENDS}, {"truncated": "infos/TimeLimit.truncated"}, 48),
    "start": ({"is_first": ROWS % 5 == 0}, {"start": "is_first"}, 48),
    "episode": ({"episode_index": ROWS // 5}, {"trajectory": ["episode_index"]}, 48),
    "change between chunks": ({"Customer ID": ROWS >= 14}, {"trajectory": ["Customer ID"]}, 58),
    "interleaved": ({"env_id": ROWS % 2}, {"trajectory": ["env_id"]}, 58),
    "run": ({"episode": ROWS // 5 % 2, "seed": ROWS // 10}, {"trajectory": ["seed", "episode"]}, 48),
    "any flag at the ends": ({"episode": ROWS // 5, "bought": ENDS}, {"terminated": "bought"}, 60),
    "next state": ({"state'": ROWS + 1}, {"next_state": ["state'"]}, 60),
}


@pytest.mark.parametrize(("extra", "answer", "count"), UNEXPLAINED.values(), ids=UNEXPLAINED)
def test_an_unexplained_column(small_chunks, extra, answer, count):
    ((key, value),), name = answer.items(), list(extra)[-1]
    with pytest.raises(InputError) as caught:
        read_all(LOG | extra, spec_of())
    assert caught.value.column == name
    assert f"{key} = " + (f'"{value}"' if isinstance(value, str) else f'["{value[0]}"') in str(caught.value)
    assert len(read_all(LOG | extra, spec_of(answer))) == count
    without = LOG | {other: extra[other] for other in extra if other != name}
    assert steps(read_all(LOG | extra, spec_of({"ignore": name}))) == steps(read_all(without, spec_of()))


@pytest.mark.parametrize(
    "extra",
    [
        {"id": ROWS},
        {"run": ["a"] * 60, "step": ROWS},
        {"terminated": ENDS, "session": ROWS // 5, "step": ROWS % 5, "is_last": ENDS, "mask": ~ENDS},
        {"episode": ROWS // 5, "weekend": ROWS % 7 > 4, "won": ROWS // 5 % 2},
        {"end": ["2024-01-01"] * 60, "discount": ROWS / 100, "last": ["Lee"] * 60},
        {"weight": ROWS + 50, "episode_returns": [5] * 12},
    ],
)
def test_a_column_that_changes_nothing_raises_no_question(small_chunks, extra):
    needed = {name: column for name, column in extra.items() if name in ("terminated", "episode")}
    batch = read_all(LOG | extra, spec_of())
    assert steps(batch) == steps(read_all(LOG | needed, spec_of()))
    assert batch.weight is None


def test_a_weight_counts_only_when_it_is_named():
    assert read_all(LOG | {"weight": ROWS}, spec_of({"weight": "weight"})).weight.tolist() == list(range(59))


def test_a_mask_is_the_opposite_of_an_ending():
    with pytest.raises(InputError, match="row 4, column masks: it may mark endings"):
        read_all(LOG | {"masks": 1.0 - ENDS}, spec_of())


def test_a_step_counter_that_restarts():
    with pytest.raises(InputError, match=r'row 4, column step: .*time = "step"'):
        read_all(LOG | {"step": ROWS % 5}, spec_of())
    assert len(read_all(LOG | {"step": ROWS % 5}, spec_of({"time": "step", "time_order": "restarts"}))) == 48


@pytest.mark.parametrize("flagged", [False, True])
@pytest.mark.parametrize("jitter", [0, 3])
def test_a_clock_that_may_restart(small_chunks, flagged, jitter):
    times = 1 + ROWS % 5 + jitter * np.random.default_rng(0).random(12).repeat(5)
    log = LOG | {"time": times, "truncated": ENDS & flagged}
    expected = [state for state in ROWS if state % 5]
    if jitter or not flagged:
        with pytest.raises(InputError, match=r'row 5, column time: time goes back here.*time_order = "restarts"'):
            read_all(log, spec_of())
    else:
        assert read_all(log, spec_of()).next_state.tolist() == expected
    assert read_all(log, spec_of({"time_order": "restarts"})).next_state.tolist() == expected
    assert len(read_all(log, spec_of({"time_order": "sort"}))) >= 47


def test_files_that_may_each_be_an_episode(saved, tmp_path):
    for episode in 0, 1:
        saved("state,reward\n0,1\n1,1\n", f"runs/episode_{episode}.csv")
    with pytest.raises(InputError, match=r'row 3, column file: .*trajectory = \["file"\].*\(in episode_0.csv\)'):
        read_all(tmp_path / "runs", spec_of())
    assert read_all(tmp_path / "runs", spec_of({"trajectory": "file"})).next_state.tolist() == [1, 1]


def episodes_with(rewards, last_rewards):
    table = np.column_stack([rewards, last_rewards])
    return {"episode": np.arange(table.size) // table.shape[1], "state": [0] * table.size, "reward": table.ravel()}


@pytest.mark.parametrize("seed", range(20))
def test_dropped_rewards_are_questioned_only_if_they_differ(seed):
    random = np.random.default_rng(seed)
    count, length = random.choice([30, 1000]), random.choice([2, 5, 20])
    for draw in random.normal, random.lognormal, lambda size: 50.0 * (random.random(size) < 0.05):
        assert len(read_all(episodes_with(draw(size=(count * 10, length)), draw(size=count * 10)), spec_of()))
    costs = random.normal(-1, 0.1, (count, length))
    assert len(read_all(episodes_with(costs, np.zeros(count)), spec_of()))
    for last in 50 * (np.arange(count) % 2), np.full(count, 2):
        with pytest.raises(InputError, match="unlike the rest"):
            read_all(episodes_with(costs, last), spec_of())
        assert len(read_all(episodes_with(costs, last), spec_of({"last_row": "truncated"}))) == costs.size


def test_last_row_ends_episodes_that_no_flag_or_limit_cut():
    log = {"episode": [0, 0, 1, 1, 2, 2, 2], "state": range(7), "reward": [1] * 7, "truncated": ROWS[:7] == 3}
    batch = read_all(log, spec_of({"last_row": "terminated", "time_limit": 3}))
    assert [step[::3] for step in steps(batch)] == [(0, ""), (1, "end"), (2, "cut"), (4, ""), (5, "cut")]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("stored_next", [False, True])
def test_steps_that_touch_a_blank_are_left_out_and_no_trace_crosses_them(small_chunks, seed, stored_next):
    random = np.random.default_rng(seed)
    log = pd.DataFrame({"trajectory": random.integers(3, size=60), "state": ROWS * 1.0, "reward": 1.0})
    log = log.mask(random.random(log.shape) < 0.1)
    expected = set()
    for _, lane in log.groupby("trajectory"):
        log.loc[lane.index, "next_state"] = following = lane["state"].shift(-1)
        whole = (lane["state"] + lane["reward"] + following).notna()
        endings = whole.shift(-1, fill_value=False).map({True: "", False: "cut"})
        expected |= set(zip(lane["state"][whole], lane["reward"][whole], following[whole], endings[whole], strict=True))
    blank = dict.fromkeys(["trajectory", "state", "reward"], "skip")
    assert (
        set(steps(read_all(log, spec_of({"blank": blank} | ({} if stored_next else {"next_state": False})))))
        == expected
    )


def test_a_blank_can_stand_for_a_state_and_a_word_for_a_blank(saved):
    spec = spec_of({"missing": ["-999", "?"], "blank": {"state": "unknown", "reward": 2}}, states=["a", "unknown"])
    for source in saved("state,reward\na,-999\n?,1\na,1\n"), {"state": ["a", "?", "a"], "reward": [-999, 1, 1]}:
        assert steps(read_all(source, spec)) == [(0, 2, 1, ""), (1, 1, 0, "cut")]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"terminated": True}, "columns.terminated: expected a column's name or false"),
        ({"reward": float("inf")}, "columns.reward"),
        ({"blank": {"trajectory": 0}}, "can only be left out"),
        ({"blank": {"reward": "none"}}, "expected a number"),
        ({"blank": {"colour": 0}}, "colour is not one of"),
        ({"encoding": "rot13"}, "columns.encoding: expected an encoding"),
    ],
)
def test_mistaken_keys(columns, message):
    with pytest.raises(SpecError, match=message):
        read_all(LOG, spec_of(columns))
