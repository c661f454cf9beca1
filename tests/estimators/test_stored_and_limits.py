"""Models that 0.1 stored, the user's own families, and machines with little memory or no folder to write to."""

import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import tdstream
from tdstream import LSTD, TD, Transitions
from tdstream.cli.main import main
from tdstream.data.archive import pack, unpack
from tdstream.errors import CapacityError, InputError
from tdstream.features import Features, Identity, Rows, Tabular
from tdstream.numerics import memory
from tests import reference
from tests.estimators.samples import FAMILIES, learned, rows

# Written by 0.1: for each family and update, a checkpoint of 60 rows and the delta of 30 more, out of 150.
OLD_TD = np.load(Path(__file__).parents[1] / "fixtures" / "td-0.1.npz")


@pytest.mark.parametrize("family", ["tiles", "tabular large", "identity"])
@pytest.mark.parametrize("update", ["step", "episode", "true_online", "automatic"])
def test_td_of_format_1_goes_on_with_its_open_traces(family, update):
    features, options = FAMILIES[family][0], {} if update == "automatic" else {"step": 0.02, "update": update}
    columns = ("state", "reward", "next_state", "terminated", "truncated", "trajectory")
    batch = Transitions(*(OLD_TD[f"{family}|{name}"] for name in columns))
    chain = [unpack(OLD_TD[f"{family}|{update}|{link}"].tobytes()) for link in range(2)]
    model, restarted = (TD(features, 0.9, 0.7, **options) for _ in range(2))
    for checkpoint in chain:
        model.restore(checkpoint)
    assert_allclose(model.estimate().coefficients, OLD_TD[f"{family}|{update}|coefficients"])
    for checkpoint in [*chain, learned(model, batch[90:120]).checkpoint(full=False)]:
        restarted.restore(checkpoint)
    weights = learned(restarted, batch[120:]).estimate().coefficients
    assert_allclose(weights, learned(model, batch[120:]).estimate().coefficients, atol=1e-12)
    if options:
        tolerance = 0.05 if update == "true_online" else 1e-10  # format 1 let other lanes' updates into V − V_old
        alone = batch.replace(reward=batch.reward[:, 1])
        assert_allclose(weights[:, 1], reference.td(features, alone, 0.9, 0.7, **options), atol=tolerance)


def test_an_archive_that_numpy_2_1_gave_one_array_too_many():
    buffer = io.BytesIO()
    np.savez(buffer, array_count=1, sums=np.arange(3))
    with zipfile.ZipFile(buffer, "a") as archive, archive.open("allow_pickle.npy", "w") as member:
        np.save(member, False)
    assert unpack(buffer.getvalue()).keys() == unpack(pack({"sums": np.arange(3)})).keys() == {"sums"}


MINE = """
import numpy as np
from tdstream.features import Features, Rows
print("imported")

class Scaled(Features):
    count = state_size = 1
    def __init__(self, factor):
        self.factor = factor
    def rows(self, states):
        return Rows.of(self.factor * states)
"""


def run(script, folder, **environment):
    command = [sys.executable, "-c", f"import tdstream\n{script}"]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def test_the_users_own_family_is_loaded_only_once_allowed(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    spec = {
        "name": "s",
        "state_size": 1,
        "models": {"m": {"gamma": 0, "features": {"kind": "mine:Scaled", "factor": 2}}},
    }
    train = f"spec = tdstream.load_spec({spec}); m = spec.build('m'); m.learn_one(1, 6, 1); m.save('m.npz')"
    run(f"{train}; m.estimate().save('e.npz'); open('spec', 'w').write(spec.to_stored())", tmp_path).check_returncode()
    refused = run(
        "from tdstream.spec import Spec; Spec.from_stored(open('spec').read()); tdstream.load('e.npz')", tmp_path
    )
    assert refused.stdout == ""
    assert refused.stderr.count("--allow mine:Scaled") == 1
    assert "in load" in refused.stderr
    answers = "print(tdstream.load('e.npz').coefficients, tdstream.load('m.npz').estimate().value([2]))"
    assert run(f"tdstream.allow('mine:Scaled'); {answers}", tmp_path).stdout.split() == ["imported", "[3.]", "[12.]"]


class Bins(Features):
    count, state_size, active = 4, 1, 1

    def rows(self, states):
        return Rows.of(indices=states // 1)


def test_a_familys_indices_are_checked(tmp_path):
    model = learned(LSTD(Bins(), 0.5), rows((0.5, 1, 3.5), (3.2, 4, "T")))
    with pytest.raises(InputError, match=r"row 1, column features: 4\.0 is outside 0 to 3"):
        model.learn_many(rows((0.5, 1, 1.5), (4.5, 1, "T")))
    model.estimate().save(tmp_path / "bins.npz")
    assert_allclose(tdstream.load(tmp_path / "bins.npz").value([0.1, 3]), [3, 4])


class Projection(Features):
    count, state_size = 2, 1

    def __init__(self, matrix):
        self.matrix = matrix

    def rows(self, states):
        return Rows.of(np.cos(states @ self.matrix.T))


class Halved(Projection):
    def __init__(self, matrix):
        self.matrix = matrix / 2


def test_a_family_loads_as_it_was_or_is_not_saved(tmp_path):
    batch, matrix = rows((0.0, 1, "T"), (1.0, 3, "T")), np.array([[0.0], [1.0]])
    learned(LSTD(Projection(matrix), 0.0), batch).estimate().save(tmp_path / "kept.npz")
    assert_allclose(tdstream.load(tmp_path / "kept.npz").value([0, 1]), [1, 3])
    with pytest.raises(tdstream.SpecError, match="would not load as it is saved"):
        learned(LSTD(Halved(matrix), 0.0), batch).estimate().save(tmp_path / "changed.npz")


def test_models_add_only_if_their_labels_mean_the_same():
    models = []
    for labels in ("ab", "ab", "ba"):
        table = {"gamma": 0.5, "features": {"kind": "tabular"}}
        spec = tdstream.load_spec({"name": "x", "states": list(labels), "models": {"m": table}})
        models.append(learned(spec.build("m"), Transitions(["a", "b"], [0, 10], ["a", "b"], terminated=True)))
    assert_allclose(sum(models[:2]).estimate().value(["a", "b"]), [0, 10])
    with pytest.raises(tdstream.SpecError, match="labels must match"):
        sum(models)


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_is_respected(file, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    (tmp_path / file).write_text("100000000\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    with pytest.raises(CapacityError, match=r"this container may use 0\.1 GB"):
        LSTD(Identity(1000), 0.9)


def test_a_sparse_matrix_stops_growing_while_it_can_still_be_solved(monkeypatch):
    monkeypatch.setattr(memory, "_limits", lambda held: [(1e9, "this machine has")])
    path = np.random.default_rng(0).integers(10**5, size=200_001)
    model = LSTD(Tabular(10**5), 0.9, 0.9)
    with pytest.raises(CapacityError, match="a sparse A that has grown to"):
        model.learn_many(Transitions(path[:-1], 1.0, path[1:]))
    assert 0 < model.transitions < 200_000
    assert model.A.nnz < 6e6


def test_models_run_with_no_folder_to_cache_in(tmp_path):
    """Numba may look only in the user's cache folder, and that is a file."""
    (tmp_path / "cache").touch()
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    script = (
        "import numba, numpy; tdstream.LSTD; from tdstream.features import Polynomial; print(Polynomial(1, 2)([3]))"
    )
    assert run(script, tmp_path, **nowhere).stdout.strip() == "[[1. 3. 9.]]"


def test_a_family_in_a_spec_is_built_as_it_was_or_refused():
    def spec_with(features):
        return tdstream.load_spec({"name": "x", "state_size": 1, "models": {"m": {"gamma": 0, "features": features}}})

    matrix = np.array([[0.0], [1.0]])
    assert_allclose(spec_with(Projection(matrix)).features("m")([1.0]), [[1, np.cos(1)]])
    with pytest.raises(tdstream.SpecError, match="would not load as it is saved"):
        spec_with(Halved(matrix))


@pytest.mark.parametrize("words", [["value", "m.npz", "0"], ["export", "m.npz", "values", "--out", "values.csv"]])
def test_commands_refuse_a_saved_model_in_place_of_an_estimate(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    learned(LSTD(Tabular(1), 0.0), rows((0, 1, "T"))).save("m.npz")
    assert "is not a tdstream estimate" in CliRunner().invoke(main, words).output
