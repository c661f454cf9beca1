"""Bad input is refused with its row and column, and changes nothing."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tdstream import LSTD, LSTDQ, TD, Transitions, lspi
from tdstream.errors import CapacityError, InputError, SpecError
from tdstream.features import Function, Identity, Polynomial, Sparse, Tabular, Tiles
from tests.estimators.samples import learned, rows

GOOD = {"state": [0, 1, 2], "reward": [1.0, 2.0, 3.0], "next_state": [1, 2, 0]}


def assert_same(checkpoint, other):
    assert checkpoint.keys() == other.keys()
    for name in checkpoint:
        assert_array_equal(checkpoint[name], other[name], name)


@pytest.mark.parametrize("build", [LSTD, TD])
@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [
        ("state", 3, "3 is outside 0 to 2"),
        ("state", -1, "-1 is outside"),
        ("state", 0.5, "whole number"),
        ("state", np.nan, "not a finite number"),
        ("state", None, "expected a number"),
        ("state", 10**400, "expected a number"),
        ("next_state", 7, "outside"),
        ("reward", np.inf, "not a finite number"),
        ("reward", 1e200, "outside"),
        ("reward", None, "expected a number"),
        ("terminated", 2, "true, false, 0 or 1"),
        ("truncated", np.nan, "true, false, 0 or 1"),
        ("duration", -1, "outside"),
        ("ratio", -0.1, "outside"),
        ("ratio", np.nan, "not a finite number"),
    ],
)
def test_a_bad_cell(build, column, value, problem):
    model = learned(build(Tabular(3), 0.9, 0.5), Transitions(**GOOD))
    before, cells = model.checkpoint(), [*GOOD.get(column, [1, 1])[:2], value]
    with pytest.raises(InputError, match=f"row 2, column {column}: .*{problem}"):
        model.learn_many(Transitions(**GOOD | {column: cells}))
    with pytest.raises(InputError, match=f"column {column}: .*{problem}"):
        model.learn_one(**{"state": 0, "reward": 1.0, "next_state": 1, column: value})
    assert_same(model.checkpoint(), before)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"reward": [1.0]}, "column reward: it has 1 rows, but state has 2"),
        ({"state": [[1, 2, 3], [4, 5, 6]]}, "column state: expected 2 values a row, got 3"),
        ({"state": [[1, 2], [3]]}, "row 1, column state: the rows differ in length"),
        ({"state": [["a", "b"], ["c", "d"]]}, "row 0, column state: expected a number, got 'a'"),
        ({"next_state": [[1, 2], [3, np.nan]]}, r"row 1, column next_state\[1\]: nan"),
        ({"duration": pd.to_timedelta([1, 2], unit="D")}, "column duration: expected numbers, got times"),
        ({"duration": np.array([1, np.timedelta64(1, "D")], object)}, "row 1, column duration: expected a number"),
        ({"reward": [[1, 2], [3, 4]]}, "column reward: expected 1 value a row, got 2"),
        ({"state": [[1, 2], [1e30, 0]]}, r"row 1, column state\[0\]: 1e\+30 is outside"),
    ],
)
def test_bad_vectors(columns, message):
    good = {"state": [[0, 1], [1, 0]], "reward": [1, 1], "next_state": [[1, 0], [0, 1]]}
    model = learned(LSTD(Polynomial(2, 3), 0.9), Transitions(**good))
    with pytest.raises(InputError, match=message):
        model.learn_many(Transitions(**good | columns))
    assert model.transitions == 2


@pytest.mark.parametrize(
    ("features", "state"), [(Polynomial(1, 4), [1e20]), (Sparse(5, 1), [5]), (Sparse(5, 1), [0.5])]
)
def test_learn_one_refuses_at_once_what_the_features_cannot_take(features, state):
    model = LSTD(features, 0.9)
    for _ in range(3):
        model.learn_one([1], 1.0, [2])
    with pytest.raises(InputError, match="column state"):
        model.learn_one(state, 1.0, [2])
    assert model.estimate().transitions == 3


@pytest.mark.parametrize("junk", [None, np.nan, -1, "END", [1, 2, 3], 1e300])
def test_whatever_follows_a_termination_is_ignored(junk):
    for features in (Tabular(2), Polynomial(1, 1), Sparse(2, 1)):
        model = learned(LSTD(features, 1.0), Transitions([0, 1], [1, 1], [1, junk], [False, True]))
        model.learn_one(1, 1, junk, terminated=True)
        if isinstance(junk, float):
            model.learn_many(Transitions(np.array([0, 1]), [1, 1], np.array([1, junk]), [False, True]))
        assert_allclose(model.estimate().value([0, 1]), [2, 1])


@pytest.mark.parametrize("build", [LSTD, TD])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    ("value", "row"), [(np.nan, 90_000), (np.inf, 0), (1e60, 70_000), (np.nan, 100_000), (1e60, 100_000)]
)
def test_a_bad_cell_deep_in_a_large_batch(build, shared, value, row):
    path = np.random.default_rng(0).normal(size=(100_001, 16))
    good = Transitions(path[:-1], path[1:, 0].copy(), path[1:] if shared else path[1:].copy())
    model, untouched = (learned(build(Identity(16), 0.9, 0.5), good[:50]) for _ in range(2))
    assert_same(model.checkpoint(), untouched.checkpoint())
    bad = path.copy()
    bad[row, 3] = value
    with pytest.raises(InputError, match=rf"row {min(row, 99_999)}, column (next_)?state\[3\]"):
        model.learn_many(good.replace(state=bad[:-1], next_state=bad[1:] if shared else bad[1:].copy()))
    assert_same(learned(model, good[50:99]).checkpoint(False), learned(untouched, good[50:99]).checkpoint(False))


@pytest.mark.parametrize("build", [LSTD, TD])
def test_a_large_batch_equals_its_small_parts(build):
    rng = np.random.default_rng(0)
    path, ended = rng.normal(size=(100_001, 16)), rng.random(100_000) < 0.01
    batch = Transitions(path[:-1], path[1:, 0], np.where(ended[:, None], np.nan, path[1:]), ended)
    for rows_given in (batch, batch.replace(next_state=path[1:])):
        whole = learned(build(Identity(16), 0.9, 0.5), rows_given)
        parts = learned(build(Identity(16), 0.9, 0.5), *(rows_given[at : at + 5000] for at in range(0, 100_000, 5000)))
        assert_allclose(whole.estimate().coefficients, parts.estimate().coefficients, atol=1e-10)
        assert whole.counts == parts.counts


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda states: np.where(states > 0, np.nan, 1.0), "row 39999, column features"),
        (lambda states: states[:, 0] if states.max() > 0 else states, "must return"),
        (lambda states: states + 1 / int(1 - states.max()), "raised ZeroDivisionError"),
    ],
)
def test_a_users_function_that_fails_late(fault, message):
    model, states = LSTD(Function(fault, 1), 0.9), np.r_[np.zeros(39_999), 1]
    with pytest.raises(InputError, match=message):
        model.learn_many(Transitions(states, 1.0, np.roll(states, -1)))
    assert model.transitions == 0


@pytest.mark.parametrize(
    ("action", "message"),
    [(None, "column action: it is missing"), ([0, 2], "row 1, column action: 2 is outside 0 to 1")],
)
def test_bad_actions(action, message):
    batch = rows((0, 1, 1), (1, 1, "T"), action=action)
    with pytest.raises(InputError, match=message):
        LSTDQ(Tabular(2), 2, 0.9, [0, 1]).learn_many(batch)
    with pytest.raises(InputError, match=message):
        lspi(batch, Tabular(2), 2, 0.9)


def test_probabilities_must_sum_to_one():
    with pytest.raises(SpecError, match=r"state 1: the probabilities sum to 0\.9"):
        LSTDQ(Tabular(2), 2, 0.9, [[0.5, 0.5], [0.5, 0.4]])
    model = LSTDQ(Tabular(2), 2, 0.9, lambda states: np.column_stack([states * 0 + 1, states]))
    with pytest.raises(InputError, match="row 2, column policy: the probabilities sum to 2"):
        model.learn_many(rows((1, 1, "T"), (0, 1, 0), (0, 1, 1), action=[0, 0, 0]))
    assert model.transitions == 0


def test_ratios_need_the_td_variant_that_corrects_for_them():
    with pytest.raises(InputError, match='only with update="step"'):
        TD(Tabular(1), 0.9, update="true_online").learn_one(0, 1, 0, ratio=2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LSTD(Tabular(2), 1.5), "gamma: expected a number from 0 to 1"),
        (lambda: LSTD(Tabular(2), 0.9, np.nan), "lambda"),
        (lambda: LSTD(5, 0.9), "features: expected a family"),
        (lambda: TD(Tabular(2), 0.9, step=0), "step"),
        (lambda: TD(Tabular(2), 0.9, update="batch"), "update: expected one of"),
        (lambda: TD(Tabular(2), 0.9) + TD(Tabular(2), 0.9), "do not add"),
        (
            lambda: learned(LSTD(Tabular(2), 0.9), rows((0, 1, 1))) + learned(LSTD(Tabular(2), 0.8), rows((0, 1, 1))),
            "same",
        ),
        (lambda: Tiles([0, -np.inf], [1, np.inf], 4, 4), "dimension 1 is unbounded"),
        (lambda: Tiles([-3.4e38], [3.4e38], 4, 4), "dimension 0 is unbounded"),
        (lambda: Tiles([1], [1], 4, 4), "must be below high"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(SpecError, match=message):
        build()


def test_a_model_too_large_for_memory_is_refused_with_its_size():
    with pytest.raises(CapacityError, match=r"1,000,000 features needs 48,000\.\d GB"):
        LSTD(Identity(10**6), 0.9)
    with pytest.raises(CapacityError, match="give `size` to hash them"):
        Tiles([0] * 12, [1] * 12, 8, 10)


def test_a_masked_cell_is_not_learned():
    with pytest.raises(InputError, match="row 1, column reward: the cell is masked"):
        Transitions([0, 0], np.ma.array([1, 99], mask=[0, 1]), [0, 0])


def test_vectors_from_a_data_frame_with_no_next_states():
    batch = Transitions(pd.Series([[1, 0], [0, 1]]), pd.Series([3, 4]), None, terminated=True)
    assert_allclose(learned(LSTD(Identity(2), 0.9), batch).estimate().coefficients, [3, 4])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (LSTDQ(Tabular(1), 2, 0.5, [0]), LSTDQ(Tabular(1), 2, 0.5, [1])),
        (LSTD(Function(lambda states: states, 1), 0.5), LSTD(Function(lambda states: 10 * states, 1), 0.5)),
        (LSTD(Identity(1), 0.5), LSTD(Tabular(1), 0.5)),
        (LSTD(Tabular(1), 0.5, ridge=1), LSTD(Tabular(1), 0.5)),
    ],
)
def test_unlike_models_do_not_add_even_when_one_is_empty(one, other):
    with pytest.raises(SpecError, match="same features, signals and settings"):
        one + learned(other, rows((0, 1, 0), action=[0]))
