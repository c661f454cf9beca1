"""The layouts that RL libraries write give the steps that were taken."""

import base64
import json

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tdstream.errors import InputError
from tests.files.helpers import by_lane, read_all, spec_of, steps

# Two episodes of two steps. The first terminates, and the second meets its time limit.
STEPS = [(0, 1, 1, ""), (1, 1, None, "end"), (5, 1, 6, ""), (6, 1, 7, "cut")]
BASE = {"state": [0, 1, 5, 6], "next_state": [1, 2, 6, 7], "reward": [1] * 4}
ENDED, CUT, EITHER = [0, 1, 0, 0], [0, 0, 0, 1], [0, 1, 0, 1]


@pytest.mark.parametrize(
    "flags",
    [
        {"dones": EITHER, "timeouts": CUT},
        {"terminals": ENDED, "episode_terminals": EITHER},
        {"absorbing": ENDED, "last": EITHER},
        {"done": EITHER, "terminal": CUT, "pscore": [0.5] * 4, "info": {}, "state_keys": None},
        {"terminateds": ENDED, "truncateds": CUT, "dones": EITHER, "weights": [9] * 4, "t": [0, 1, 0, 1]},
    ],
    ids=["Stable-Baselines3", "d3rlpy 1", "MushroomRL", "SCOPE-RL", "RLlib"],
)
def test_ending_flags(flags):
    batch = read_all(BASE | flags, spec_of())
    assert steps(batch) == STEPS
    assert batch.weight is None


def test_done_and_terminal_alone_can_be_read_two_ways():
    log = BASE | {"done": EITHER, "terminal": CUT}
    with pytest.raises(InputError, match=r'row 1, column done: it disagrees with terminal: .*truncated = "terminal"'):
        read_all(log, spec_of())
    assert steps(read_all(log, spec_of({"done": "done", "truncated": "terminal"}))) == STEPS


def test_scope_rl_trajectories_have_a_fixed_length(tmp_path, small_chunks):
    log = {"state": np.arange(12), "reward": np.ones(12), "done": np.zeros(12), "terminal": np.zeros(12)}
    np.savez(tmp_path / "log.npz", **log, pscore=np.ones(12), step_per_trajectory=3, action_keys=None)
    assert read_all(tmp_path / "log.npz", spec_of()).next_state.tolist() == [1, 2, 4, 5, 7, 8, 10, 11]


def test_rllib_agents_share_an_episode():
    log = {"eps_id": [4] * 4, "agent_index": [0, 1, 0, 1], "obs": [0, 5, 1, 6], "rewards": [1] * 4}
    assert [step[:3:2] for step in steps(read_all(log, spec_of()))] == [(0, 1), (5, 6)]


def test_rllib_pickles_are_refused_by_name(saved):
    packed = base64.b64encode(pa.compress(b"a pickle", "lz4", asbytes=True)).decode()
    line = json.dumps({"type": "SampleBatch", "obs": packed, "rewards": [1, 1]})
    for source in saved(line, "log.json"), {"obs": [packed] * 2, "rewards": [1, 1]}:
        with pytest.raises(InputError, match=r"column obs: RLlib has pickled it.*output_compress_columns=\[\]"):
            read_all(source, spec_of(state_size=4))
    with pytest.raises(InputError, match="multi-agent"):
        read_all(saved('{"type": "MultiAgentBatch", "policy_batches": {}}', "log.json"), spec_of())


def test_an_episode_a_line(saved):
    path = saved('{"obs": [0, 1], "rewards": [1, 1]}\n{"obs": [5, 6], "rewards": [1, 1]}\n', "log.jsonl")
    with pytest.raises(InputError, match=r'trajectory = \["line"\]'):
        read_all(path, spec_of())
    assert read_all(path, spec_of({"trajectory": "line"})).next_state.tolist() == [1, 6]


def buffer(length, environments):
    states = 1 + np.arange(length)[:, None] + 100 * np.arange(environments)
    return {
        "observations": states[..., None] * 1.0,
        "rewards": np.ones(states.shape),
        "episode_starts": states % 5 == 1,
    }


def test_each_environment_of_a_buffer_is_a_trajectory(small_chunks):
    lanes = by_lane(read_all(buffer(10, 3), spec_of()))
    assert [[step[2] % 100 for step in lane] for lane in lanes.values()] == [[2, 3, 4, 5, 7, 8, 9, 10]] * 3
    assert [lane[0][0] for lane in lanes.values()] == [1, 101, 201]


def test_a_buffer_that_is_not_full():
    padded = {name: np.concatenate([array, 0 * array]) for name, array in buffer(10, 1).items()}
    with pytest.raises(InputError, match=r"not full: cut each array to \[:buffer.pos\]"):
        read_all(padded, spec_of())


def test_a_second_axis_is_not_guessed_at():
    log = {"state": np.arange(6).reshape(3, 2), "reward": np.ones((3, 2))}
    with pytest.raises(InputError, match=r"column reward: .*environments = 2"):
        read_all(log, spec_of())
    assert read_all(log, spec_of({"environments": 2})).next_state.tolist() == [2, 3, 4, 5]
    by_episode = {"observations": log["state"], "rewards": log["reward"], "dones": np.tile([0, 1], (3, 1))}
    with pytest.raises(InputError, match="if they are episodes and steps"):
        read_all(by_episode, spec_of({"terminated": "dones"}))


def observations(first):
    """A Dict space, with its keys out of order."""
    return {"speed": first + np.arange(3.0), "place": np.full((3, 2), first)}


DICT_STEPS = [
    ([0, 0, 0], 1, [0, 0, 1], ""),
    ([0, 0, 1], 2, None, "end"),
    ([5, 5, 5], 1, [5, 5, 6], ""),
    ([5, 5, 6], 2, [5, 5, 7], "cut"),
]


@pytest.mark.parametrize("kind", ["hdf5", "arrow", "parquet"])
def test_minari_with_dict_observations(tmp_path, kind):
    (data := tmp_path / "data").mkdir()
    (data / "metadata.json").write_text(json.dumps({"data_format": kind, "total_episodes": 2, "total_steps": 4}))
    for number, seen in enumerate(map(observations, (0, 5))):
        rest = {"rewards": [1.0, 2.0], "terminations": [False, number == 0], "truncations": [False, number == 1]}
        if kind == "hdf5":
            with h5py.File(data / "main_data.hdf5", "a") as file:
                file.create_group(f"episode_{number}").update(rest | {f"observations/{k}": v for k, v in seen.items()})
            continue
        (data / str(number)).mkdir()
        (data / str(number) / "metadata.json").write_text("{}")
        fields = [seen["speed"], pa.FixedSizeListArray.from_arrays(seen["place"].ravel(), 2)]
        padded = {name: np.pad(values, (0, 1)) for name, values in rest.items()}
        table = pa.table(padded | {"observations": pa.StructArray.from_arrays(fields, list(seen))})
        (pq.write_table if kind == "parquet" else pyarrow.feather.write_feather)(
            table, data / f"{number}/part-0.{kind}"
        )
    assert steps(read_all(tmp_path, spec_of(state_size=3))) == DICT_STEPS
    assert read_all(tmp_path, spec_of({"state": "observations/speed"})).next_state[2:].tolist() == [6, 7]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".feather"])
def test_dict_observations_in_records(tmp_path, suffix):
    def nested(state):
        return state and {"speed": state[2], "place": state[:2]}

    frame = pd.DataFrame(
        {"obs": nested(s), "reward": r, "next_obs": nested(n), "terminated": e == "end", "truncated": e == "cut"}
        for s, r, n, e in DICT_STEPS
    )
    writers = {".parquet": frame.to_parquet, ".feather": frame.to_feather}
    writers.get(suffix, lambda path: frame.to_json(path, orient="records", lines=True))(tmp_path / f"log{suffix}")
    assert steps(read_all(tmp_path / f"log{suffix}", spec_of(state_size=3))) == DICT_STEPS


def test_d3rlpy_tuples_and_unfinished_episodes(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update({"num_episodes": 11, "columns": ["observations", "rewards", "terminated"]})
        for number in range(11):
            parts = {f"observations_{number}_0": [[number]] * 2, f"observations_{number}_1": [[0, 0], [1, 1]]}
            file.update(parts | {f"rewards_{number}": [[1.0], [1.0]], f"terminated_{number}": number == 10})
    assert steps(read_all(tmp_path / "log.h5", spec_of(state_size=3)))[-3:] == [
        ([9, 0, 0], 1, [9, 1, 1], "cut"),
        ([10, 0, 0], 1, [10, 1, 1], ""),
        ([10, 1, 1], 1, None, "end"),
    ]
