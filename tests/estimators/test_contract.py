"""What every registered estimator must do. A new one is tested by being registered."""

import copy
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tdstream
from tdstream.data.archive import pack, unpack
from tdstream.data.schema import Schema
from tdstream.errors import FormatError, InputError, SpecError
from tdstream.estimators.registry import ESTIMATORS
from tdstream.numerics import layout
from tdstream.numerics.sums import Sums
from tests.estimators.samples import FAMILIES, experience, learned, split

pytestmark = pytest.mark.usefixtures("small_samples")
STORABLE = [name for name, estimator in ESTIMATORS.items() if not estimator.needs_all_samples]
every_estimator = pytest.mark.parametrize("algorithm", ESTIMATORS)
every_storable = pytest.mark.parametrize("algorithm", STORABLE)
some_families = pytest.mark.parametrize("family", ["tabular", "polynomial", "tiles hashed large"])


def half_and_half(states):
    return np.full((len(states), 2), 0.5)


def build(algorithm, family):
    estimator, features = ESTIMATORS[algorithm], FAMILIES[family][0]
    options = {name: value for name, value in {"lam": 0.6, "policy": half_and_half}.items() if name in estimator.takes}
    return estimator.build(
        features, features.schema(actions=2), options | {"gamma": 0.8 if estimator.is_discounted else 1}
    )


def rows_for(algorithm, family, seed=0):
    batch = experience(FAMILIES[family][1], seed, rows=1100, actions=2, durations=True)
    if not ESTIMATORS[algorithm].is_discounted:
        batch = batch.replace(terminated=False, truncated=batch.terminated | batch.truncated)
    rng = np.random.default_rng(seed)
    ratios = np.where(np.arange(len(batch)) < 400, 1, rng.choice([0.5, 1.5], len(batch)))
    return batch.replace(ratio=ratios, weight=rng.choice([0, 1, 2.5], len(batch)))


def assert_alike(model, other, states):
    one, two = model.estimate(), other.estimate()
    assert model.counts == other.counts
    assert np.abs(one.coefficients).max() > 0.01
    assert_allclose(one.coefficients, two.coefficients, atol=1e-7)
    assert_allclose(one.interval(states), two.interval(states), rtol=1e-5, atol=1e-6)


@every_estimator
@some_families
def test_any_batching_and_learn_one_give_the_same(algorithm, family):
    batch = rows_for(algorithm, family)
    whole, single = learned(build(algorithm, family), batch), build(algorithm, family)
    for seed in range(2):
        assert_alike(learned(build(algorithm, family), *split(batch, seed, 12)), whole, batch.state)
    columns = batch.columns()
    for row in range(len(batch)):
        single.learn_one(**{name: column[row] for name, column in columns.items()})
    assert_alike(single, whole, batch.state)


@some_families
def test_any_batching_gives_the_same_with_true_online_updates(family):
    batch, features = rows_for("td", family).replace(ratio=None), FAMILIES[family][0]
    whole, parts = (tdstream.TD(features, 0.8, 0.6, update="true_online") for _ in range(2))
    assert_alike(learned(parts, *split(batch, 0, 12)), learned(whole, batch), batch.state)


@every_estimator
def test_a_small_batch_is_copied_counted_and_checked_at_once(algorithm):
    batch, model = rows_for(algorithm, "polynomial"), build(algorithm, "polynomial")
    for start in range(0, len(batch), 25):
        reused = copy.deepcopy(batch[start : start + 25])
        model.learn_many(reused)
        reused.state[:], reused.reward[-1] = 0, np.nan
        with pytest.raises(InputError, match="row 24"):
            model.learn_many(reused)
        assert model.transitions == start + 25
    assert_alike(model, learned(build(algorithm, "polynomial"), batch), batch.state)


@every_estimator
@pytest.mark.parametrize("rows", [25, 1100])
def test_ctrl_c_in_the_midst_of_learning_loses_no_row(algorithm, rows, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    batch, model = rows_for(algorithm, "polynomial")[:rows], build(algorithm, "polynomial")
    update, calls = model._update, 0
    model._update = lambda *arguments: (signal.raise_signal(signal.SIGINT), update(*arguments))
    with pytest.raises(KeyboardInterrupt):
        for calls in range(1, 100):  # noqa: B007
            model.learn_many(batch)
    del model._update
    expected = learned(build(algorithm, "polynomial"), tdstream.Transitions.concatenate([batch] * calls))
    assert_alike(model, expected, batch.state)


@every_storable
@pytest.mark.parametrize("learner", [0, 1])
def test_a_model_and_its_copy_learn_apart(algorithm, learner):
    batch = rows_for(algorithm, "polynomial")
    pair = [model := learned(build(algorithm, "polynomial"), batch[:300]), model.copy()]
    before = learned(build(algorithm, "polynomial"), batch[:300]).copy().checkpoint()
    pair.pop(learner).learn_now(batch[300:])
    np.testing.assert_equal(pair[0].copy().checkpoint(), before)


@every_storable
@some_families
def test_restarts_change_nothing(algorithm, family):
    batch, saved = rows_for(algorithm, family), []
    for part in split(batch, 3, 4):
        model = build(algorithm, family)
        for checkpoint in saved:
            model.restore(unpack(checkpoint))
        saved.append(pack(learned(model, part).checkpoint(full=not saved)))
    assert_alike(model, learned(build(algorithm, family), batch), batch.state)


@every_estimator
@some_families
def test_save_and_load(algorithm, family, tmp_path):
    batch = rows_for(algorithm, family)
    whole = learned(build(algorithm, family), batch)
    tdstream.allow(half_and_half)
    whole.estimate().save(tmp_path / "estimate.npz")
    assert_allclose(
        tdstream.load(tmp_path / "estimate.npz").interval(batch.state), whole.estimate().interval(batch.state)
    )
    model = learned(build(algorithm, family), batch[:555])
    if algorithm not in STORABLE:
        with pytest.raises(SpecError, match="save its estimate"):
            model.save(tmp_path / "model.npz")
        return
    model.save(tmp_path / "model.npz")
    for twin in (tdstream.load(tmp_path / "model.npz"), type(model).load(tmp_path / "model.npz"), copy.deepcopy(model)):
        assert_alike(learned(twin, batch[555:]), whole, batch.state)
    with pytest.raises(FormatError, match="not a saved tdstream model"):
        type(model).load(tmp_path / "estimate.npz")


@every_estimator
@pytest.mark.parametrize(("column", "bad"), [("state", 6), ("reward", np.nan), ("action", 2), ("weight", -1)])
def test_a_bad_row_changes_nothing(algorithm, column, bad):
    batch = rows_for(algorithm, "tabular")
    model, cells = learned(build(algorithm, "tabular"), batch[:500]), getattr(batch, column).copy()
    cells[-1] = bad
    broken = batch.replace(**{column: cells})
    with pytest.raises(InputError, match=f"row 599, column {column}"):
        model.learn_many(broken[500:])
    with pytest.raises(InputError, match=f"column {column}"):
        model.learn_one(**{name: values[-1] for name, values in broken.columns().items()})
    assert_alike(learned(model, batch[500:]), learned(build(algorithm, "tabular"), batch), batch.state)


@every_storable
def test_saving_does_not_disturb_the_chain_of_checkpoints(algorithm, tmp_path):
    batch, model = rows_for(algorithm, "tiles hashed large"), build(algorithm, "tiles hashed large")
    restored = build(algorithm, "tiles hashed large")
    restored.restore(learned(model, batch[:300]).checkpoint())
    learned(model, batch[300:]).save(tmp_path / "model.npz")
    restored.restore(model.checkpoint(full=False))
    assert_alike(restored, model, batch.state)


@every_storable
def test_a_checkpoint_opens_after_the_layout_is_retuned(algorithm, monkeypatch):
    batch = rows_for(algorithm, "tabular")
    checkpoint = learned(build(algorithm, "tabular"), batch[:500]).checkpoint()
    whole = learned(build(algorithm, "tabular"), batch)
    for name, value in {"DENSE_UP_TO": 2, "_MANY_GROUPS_BYTES": 0, "_MOST_SAMPLED": 100}.items():
        monkeypatch.setattr(layout, name, value)
    model = build(algorithm, "tabular")
    model.restore(checkpoint)
    assert_alike(learned(model, batch[500:]), whole, batch.state)


def test_models_cross_to_other_processes_and_add():
    adding = [name for name in STORABLE if ESTIMATORS[name].keeps is Sums]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for algorithm in adding:
            batch = rows_for(algorithm, "polynomial")
            lanes = [batch[batch.trajectory == label] for label in np.unique(batch.trajectory)]
            first, *others = pool.map(learned, [build(algorithm, "polynomial")] * len(lanes), lanes)
            assert_allclose(sum(others, first).A, learned(build(algorithm, "polynomial"), batch).A, atol=1e-9)


def all_that_is_kept():
    """Lanes have labels of either sign, so that every group and every bit of the hashes is used."""
    kept = {}
    for algorithm in ESTIMATORS:
        for family in ("tabular", "polynomial", "tiles hashed large"):
            batch = rows_for(algorithm, family)[300:480]
            lanes = np.random.default_rng(0).integers(-(2**63), 2**63, 90).repeat(2)
            model = build(algorithm, family)
            model.learn_now(batch[:100].replace(trajectory=lanes[:100]), lanes[:100] // 3)
            model.learn_now(batch[100:])
            arrays = model._arrays() | {"coefficients": model.estimate().coefficients, "totals": model._totals}
            for name, array in arrays.items():
                for field in array.dtype.names or [...]:
                    kept[f"{algorithm} {family} {name} {field}"] = array[field]
    return kept


def test_kernels_give_the_same_uncompiled(tmp_path):
    script = (
        "import sys, numpy; from tests.estimators.test_contract import all_that_is_kept, layout;"
        f"layout._MOST_SAMPLED = {layout._MOST_SAMPLED};"
        "numpy.savez(sys.argv[1], **all_that_is_kept()); assert 'numba' not in sys.modules"
    )
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-W", "error", "-c", script, tmp_path / "plain.npz"], env=environment, check=True)
    plain = np.load(tmp_path / "plain.npz")
    for name, compiled in all_that_is_kept().items():
        if compiled.dtype.kind == "f":
            assert_allclose(plain[name], compiled, atol=1e-7, err_msg=name)
        else:
            assert_array_equal(plain[name], compiled, name)


def test_mixed_lane_labels_mean_the_same_in_every_batch():
    model = tdstream.LSTD.build(FAMILIES["tabular"][0], Schema(6), {"gamma": 1.0, "lam": 1.0})
    model.learn_many(tdstream.Transitions([0, 1], [0, 0], [2, 2], trajectory=[1, "a"]))
    model.learn_one(2, 1, None, terminated=True, trajectory=1)
    model.learn_one(2, 0, None, terminated=True, trajectory="a")
    assert_array_equal(model.b[:3], [1, 0, 1])


def test_every_estimator_is_listed_by_the_package():
    names = {estimator.__name__ for estimator in ESTIMATORS.values()} | {"fit"}
    assert names <= set(tdstream.__all__) == set(dir(tdstream))
