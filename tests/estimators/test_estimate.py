"""Estimates and checkpoints as stored data."""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tdstream
from tdstream import LSTD, LSTDQ, TD, Estimate, Transitions, lspi
from tdstream.data.archive import pack, unpack
from tdstream.errors import FormatError, InputError
from tdstream.features import Function, Tabular
from tests.estimators.samples import FAMILIES, experience, learned, rows

TILES, DRAW = FAMILIES["tiles"]
BATCH = experience(DRAW, 0, rows=2000, actions=2)
MAKERS = {
    "lstd": lambda: learned(
        LSTD(TILES, 0.9, 0.5), BATCH.replace(reward=np.c_[BATCH.reward, BATCH.reward**2])
    ).estimate(),
    "td": lambda: learned(TD(TILES, 0.9), BATCH).estimate(),
    "lspi": lambda: lspi(BATCH, TILES, 2, 0.9),
    "lstdq": lambda: learned(LSTDQ(TILES, 2, 0.5, lspi(BATCH, TILES, 2, 0.9)), BATCH).estimate(),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_saving_keeps_every_answer(kind, tmp_path):
    estimate = MAKERS[kind]()
    estimate.save(tmp_path / "saved.npz")
    loaded = tdstream.load(tmp_path / "saved.npz")
    assert (type(loaded), loaded.transitions, loaded.diagnostics) == (type(estimate), 2000, estimate.diagnostics)
    assert_array_equal(loaded.coefficients, estimate.coefficients)
    assert_allclose(loaded.value(BATCH.state), estimate.value(BATCH.state))
    assert_allclose(loaded.interval(BATCH.state, 0.8), estimate.interval(BATCH.state, 0.8))
    assert [path.name for path in tmp_path.iterdir()] == ["saved.npz"]
    assert loaded.value(np.empty((0, 2))).shape[0] == loaded.interval([])[0].shape[0] == 0


def test_an_estimate_does_not_change_with_its_model():
    model = learned(TD(Tabular(1), 0.0, step=0.5), rows((0, 1, 0)))
    estimate = model.estimate()
    model.learn_many(rows((0, 1, 0)))
    assert_array_equal(estimate.coefficients, [0.5])
    with pytest.raises(ValueError, match="read-only"):
        estimate.coefficients[0] = 2


def test_signals_share_one_solve():
    both = MAKERS["lstd"]()
    alone = learned(LSTD(TILES, 0.9, 0.5), BATCH.replace(reward=BATCH.reward**2)).estimate()
    assert both.coefficients.shape == (len(TILES), 2)
    assert_allclose(np.array(both.interval(BATCH.state))[..., 1], alone.interval(BATCH.state))


def test_a_flipped_bit_is_caught_or_harmless():
    estimate = learned(LSTD(Tabular(3), 0.9), rows((0, 1, 1), (1, 2, "T"))).estimate()
    data, caught = estimate.to_bytes(), 0
    for place in range(0, len(data), 3):
        damaged = bytearray(data)
        damaged[place] ^= 1 << place % 8
        try:
            assert Estimate.from_bytes(bytes(damaged)).to_bytes() == data
        except FormatError:
            caught += 1
    assert caught > len(data) / 6


def test_other_files_and_later_formats_are_named(tmp_path):
    with pytest.raises(FormatError, match="not a tdstream estimate"):
        Estimate.from_bytes(pack({"x": np.zeros(3)}))
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(FormatError, match=r"notes\.txt: .*not an npz"):
        tdstream.load(tmp_path / "notes.txt")
    arrays = unpack(MAKERS["td"]().to_bytes())
    later = json.dumps(json.loads(arrays["facts"].tobytes()) | {"format": 3}).encode()
    with pytest.raises(FormatError, match=r"format 3.*upgrade"):
        Estimate.from_bytes(pack(arrays | {"facts": np.frombuffer(later, np.uint8)}))


def test_a_file_cannot_make_us_import_code(tmp_path):
    (tmp_path / "mine.py").write_text("print('imported')\ndef double(states):\n    return 2 * states\n")
    estimate = learned(LSTD(Function(lambda states: 2 * states, 1), 0.0), rows((1.0, 6, "T"))).estimate()
    estimate.replace(features=Function("mine:double", 1)).save(tmp_path / "saved.npz")

    def query(first=""):
        script = f"import tdstream; {first} print(tdstream.load('saved.npz').value([2]).round(6))"
        return subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)

    refused = query()
    assert refused.stdout == ""
    assert "--allow mine:double" in refused.stderr
    assert query("tdstream.allow('mine:double');").stdout.split() == ["imported", "[12.]"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda estimate: estimate.value([[0, np.nan]]), r"row 0, column state\[1\]"),
        (lambda estimate: estimate.value([[0, 1, 2]]), "expected 2 values"),
        (lambda estimate: estimate.interval([[0, 1]], 95), "level must lie between 0 and 1"),
        (lambda estimate: estimate.sum_interval([[0, 1]], [1, 2]), "one weight for each"),
    ],
)
def test_bad_queries(query, message):
    with pytest.raises(InputError, match=message):
        query(MAKERS["td"]())


def test_a_checkpoint_of_another_model_is_refused():
    with pytest.raises(FormatError, match="another model"):
        LSTD(Tabular(3), 0.8).restore(LSTD(Tabular(3), 0.9).checkpoint())


@pytest.mark.parametrize("half_life", [None, 50_000])
def test_a_delta_holds_only_what_changed(half_life):
    path = np.random.default_rng(0).integers(200_000, size=300_201)
    batch = Transitions(path[:-1], 1.0, path[1:])
    model = learned(LSTD(Tabular(200_000), 0.9, half_life=half_life), batch[:-200])
    full = model.checkpoint()
    delta = learned(model, batch[-200:]).checkpoint(full=False)
    assert len(pack(delta)) < 0.005 * len(pack(full))
    restored = LSTD(Tabular(200_000), 0.9, half_life=half_life)
    restored.restore(full)
    restored.restore(delta)
    assert (restored.A != model.A).nnz == 0
