"""Every format gives the same transitions."""

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tdstream.errors import InputError
from tests.files.helpers import CUSTOMER_STEPS, CUSTOMERS, customer_spec, read_all, spec_of, steps

RANDOM = np.random.default_rng(0)
OBSERVATIONS = RANDOM.integers(-99, 99, (30, 3)).astype(np.float32) / 4
REWARDS = np.arange(30.0)
TERMINALS, TIMEOUTS = np.arange(30) == 9, np.arange(30) == 19
D4RL = {"observations": OBSERVATIONS, "rewards": REWARDS, "terminals": TERMINALS[:, None], "timeouts": TIMEOUTS}
EXPECTED = [
    (OBSERVATIONS[row].tolist(), row, None if row == 9 else OBSERVATIONS[row + 1].tolist(), ending)
    for row in range(29)
    if row != 19
    for ending in [{9: "end", 18: "cut", 28: "cut"}.get(row, "")]
]
VECTORS = spec_of(state_size=3)


def as_lists():
    return pd.DataFrame(D4RL | {"observations": OBSERVATIONS.tolist(), "terminals": TERMINALS})


def as_columns():
    return as_lists().drop(columns="observations").assign(**{f"obs_{n}": OBSERVATIONS[:, n] for n in range(3)})


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_parts(folder):
    folder.mkdir()
    for part in range(15):
        as_columns()[2 * part : 2 * part + 2].to_parquet(folder / f"part-{part}.parquet")


WRITERS = {
    "plain.npz": lambda path: np.savez(path, **D4RL, unused=np.array([{}]), scalar=1),
    "packed.npz": lambda path: np.savez_compressed(
        path, **D4RL | {"observations": np.asfortranarray(OBSERVATIONS, ">f8")}
    ),
    "d4rl.hdf5": lambda path: write_hdf5(path, D4RL | {"infos/qpos": REWARDS[:3], "metadata/name": "x"}),
    "lists.parquet": lambda path: as_lists().to_parquet(path, row_group_size=11),
    "columns.parquet": lambda path: as_columns().to_parquet(path),
    "folder": write_parts,
    "lists.csv": lambda path: as_lists().to_csv(path),
    "columns.tsv": lambda path: as_columns().to_csv(path, sep="\t", index=False),
    "lists.jsonl": lambda path: as_lists().to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files(tmp_path, small_chunks, name):
    WRITERS[name](tmp_path / name)
    assert steps(read_all(tmp_path / name, VECTORS)) == EXPECTED


@pytest.mark.parametrize(
    "source",
    [
        D4RL,
        as_lists(),
        as_lists().to_dict("list"),
        as_columns().assign(mixed=[1, "a"] * 15),
        pl.from_pandas(as_lists()),
    ],
    ids=["arrays", "pandas", "lists", "pandas with an unusable column", "polars"],
)
def test_objects(small_chunks, source):
    assert steps(read_all(source, VECTORS)) == EXPECTED


def test_typed_columns(saved, tmp_path):
    frame = pd.read_csv(saved(CUSTOMERS), parse_dates=["date"], dtype={"plan": "category"})
    frame["date"] = frame["date"].dt.tz_localize("Asia/Tokyo")
    assert steps(read_all(frame.set_index("date"), customer_spec())) == CUSTOMER_STEPS
    table = pl.read_csv(saved(CUSTOMERS), try_parse_dates=True).cast({"amount": pl.Decimal(10, 2)})
    table.write_parquet(tmp_path / "log.parquet")
    assert steps(read_all(table, customer_spec())) == CUSTOMER_STEPS
    assert steps(read_all(tmp_path / "log.parquet", customer_spec())) == CUSTOMER_STEPS


def test_minari(tmp_path, small_chunks):
    arrays = {}
    for episode in range(12):
        arrays[f"episode_{episode}/observations"] = 10 * episode + np.arange(3)
        arrays[f"episode_{episode}/actions"] = [0, 1]
        arrays[f"episode_{episode}/rewards"] = [0.0, 1.0]
        arrays[f"episode_{episode}/terminations"] = [False, episode % 2 == 0]
        arrays[f"episode_{episode}/truncations"] = [False, episode % 2 == 1]
    (tmp_path / "data").mkdir()
    write_hdf5(tmp_path / "data" / "main_data.hdf5", arrays)
    batch = read_all(tmp_path, spec_of(states=200, actions=2))
    assert steps(batch)[-4:] == [(100, 0, 101, ""), (101, 1, None, "end"), (110, 0, 111, ""), (111, 1, 112, "cut")]
    assert batch.trajectory.tolist() == np.repeat(range(12), 2).tolist()
    assert batch.action.tolist() == [0, 1] * 12


def test_what_follows_a_termination_is_ignored(saved):
    text = "state,reward,next_state,terminated\na,1,b,0\nb,2,THE END,1\na,3,,1\n"
    assert steps(read_all(saved(text), spec_of(states=["a", "b"]))) == [
        (0, 1, 1, ""),
        (1, 2, None, "end"),
        (0, 3, None, "end"),
    ]
    with pytest.raises(InputError, match="row 3, column next_state"):
        read_all(saved(text.replace("END,1", "END,0")), spec_of(states=["a", "b"]))


def test_signals_are_found_by_their_names(saved):
    batch = read_all(saved("Sales,state,cost\n1,0,2\n3,0,4\n"), spec_of(states=1, rewards=["cost", "sales"]))
    assert batch.reward.tolist() == [[2, 1]]


def test_next_states_are_found_by_the_states_names():
    log = {"x": [0, 1], "reward": [1, 1], "next_state": [5, 6]}
    assert read_all(log, spec_of({"state": "x"})).next_state.tolist() == [5, 6]
    assert read_all(log | {"next_x": [7, 8]}, spec_of({"state": "x"})).next_state.tolist() == [7, 8]
    assert read_all(log | {"state": [4, 5]}, spec_of({"state": "x"})).next_state.tolist() == [1]


def test_an_everyday_word_takes_no_role_beside_named_columns():
    calls = {"plan": [0, 1], "reward": [1, 2], "duration": [300, 20]}
    assert read_all(calls, spec_of({"state": "plan"})).duration is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (D4RL | {"rewards": REWARDS[:-1]}, "column rewards: it has 29 rows"),
        (D4RL | {"observations": OBSERVATIONS[:, :2]}, "row 0, column observations: expected a list of 3 numbers"),
        (D4RL | {"timeouts": REWARDS}, "row 2, column timeouts: expected true, false"),
        (as_columns().replace({"obs_1": {OBSERVATIONS[7, 1]: np.nan}}), "row 7, column obs_1: the cell is empty"),
        (as_lists().astype({"rewards": object}).replace({"rewards": {21: "x"}}), "row 21, column rewards: .*'x'"),
        ({"obs": OBSERVATIONS, "reward": REWARDS, "done": TERMINALS}, "column done: it may mark terminations or time"),
        ({"obs": OBSERVATIONS[:1], "reward": REWARDS[:1]}, "no transition"),
        ({"obs": OBSERVATIONS}, "no column holds the reward"),
        (pd.Series(REWARDS), "expected a path, a data frame or a dict"),
        (
            D4RL | {"observations": ["1,5,2"] * 30},
            "row 0, column observations: expected a list of 3 numbers in brackets",
        ),
        (OBSERVATIONS, "expected a path, a data frame or a dict"),
        ("no such file.csv", "does not exist"),
    ],
)
def test_refused(small_chunks, source, message):
    with pytest.raises(InputError, match=message):
        read_all(source, VECTORS)


@pytest.mark.parametrize("name", ["plain.npz", "d4rl.hdf5", "columns.parquet"])
def test_a_file_cut_short_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="cannot be read"):
        read_all(path, VECTORS)


def test_pickles_are_never_loaded(tmp_path):
    np.savez(tmp_path / "log.npz", **D4RL | {"rewards": REWARDS.astype(object)})
    with pytest.raises(InputError, match="column rewards: it holds pickled objects"):
        read_all(tmp_path / "log.npz", VECTORS)


def test_a_dot_in_a_parquet_name_is_no_path(tmp_path):
    pq.write_table(pa.table({"a.b": [3, 4], "a": [{"b": 1}, {"b": 2}], "reward": [1, 1]}), tmp_path / "log.parquet")
    assert steps(read_all(tmp_path / "log.parquet", spec_of({"state": "a.b"}))) == [(3, 1, 4, "cut")]


def test_a_stream_of_small_batches_with_their_own_dictionaries(tmp_path):
    parts = [
        pa.record_batch({"episode": pa.array(names).dictionary_encode(), "state": [at, at + 1], "reward": [1, 1]})
        for at, names in ((0, ["a", "a"]), (2, ["b", "a"]), (4, ["b", "b"]))
    ]
    with pa.ipc.new_stream(tmp_path / "log.arrows", parts[0].schema) as stream:
        for part in parts[0][:0], *parts:
            stream.write_batch(part)
    batch = read_all(tmp_path / "log.arrows", spec_of())
    assert sorted(zip(batch.state.tolist(), batch.next_state.tolist(), strict=True)) == [(0, 1), (1, 3), (2, 4), (4, 5)]


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_nan_in_a_frame_is_an_empty_cell(kind):
    """The columns of a frame that was made from one array are strided."""
    frame = pd.DataFrame(np.array([[0, 1, 7], [1, 2, 7], [2, 3, 7]], kind), columns=["state", "reward", "episode"])
    assert steps(read_all(frame, spec_of())) == [(0, 1, 1, ""), (1, 2, 2, "cut")]
    frame.loc[1, "episode"] = np.nan
    with pytest.raises(InputError, match="row 1, column episode: expected a trajectory's label, got an empty cell"):
        read_all(frame, spec_of())


@pytest.mark.parametrize("row", [0, 9, 19, 29])
def test_a_bad_vector_is_refused_in_any_row(small_chunks, row):
    """Rows 19 and 29 make no step, and are only next states."""
    observations = OBSERVATIONS.copy()
    observations[row, 1] = np.inf
    with pytest.raises(InputError, match=f"row {row}, column observations: inf is not a finite number"):
        read_all(D4RL | {"observations": observations}, VECTORS)
