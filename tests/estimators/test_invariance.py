"""Changes to the rows whose effect on the values is known, for every estimator and family."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tdstream import LSTD, EmphaticLSTD, EmphaticTD, Transitions, sim
from tdstream.estimators.registry import ESTIMATORS
from tdstream.features import Function, Identity, Interpolated, Sparse
from tdstream.numerics.sums import Sums
from tests.estimators.samples import FAMILIES, experience, learned
from tests.estimators.test_contract import half_and_half

GAMMA = 0.8
DISCOUNTED = [name for name, estimator in ESTIMATORS.items() if estimator.is_discounted]
# An offset can move the values only if the features can represent a constant.
WITH_A_CONSTANT = {
    name: FAMILIES[name]
    for name in ("tabular", "tabular large", "polynomial", "interpolated", "rbf", "fourier", "tiles", "function")
} | {
    "tiles hashed large": (FAMILIES["tiles hashed large"][0], lambda rng: rng.random(2) / 6),
    "identity": (Identity(3), lambda rng: np.r_[50 * rng.normal(size=2), 2]),
    "identity one-hot": (Identity(6), lambda rng: np.eye(6)[rng.integers(6)]),
    "sparse": (Sparse(9, 2), lambda rng: rng.integers([0, 4], [4, 8])),
    "function sparse": (Function(lambda states: np.floor(states * 5), 6, active=1), lambda rng: rng.random(1)),
}


def estimate_of(algorithm, features, batch):
    estimator = ESTIMATORS[algorithm]
    options = {name: value for name, value in {"lam": 0.5, "policy": half_and_half}.items() if name in estimator.takes}
    return learned(estimator.build(features, features.schema(2), options | {"gamma": GAMMA}), batch).estimate()


def assert_moves(algorithm, features, batch, scale, offset):
    before = estimate_of(algorithm, features, batch)
    after = estimate_of(algorithm, features, batch.replace(reward=scale * batch.reward + offset))
    values = before.value(batch.state)
    assert np.isfinite(values).mean() > 0.8
    assert_allclose(
        after.value(batch.state), scale * values + offset / (1 - GAMMA), atol=1e-5 * scale + 1e-8 * abs(offset)
    )
    assert_allclose(after.unsupported(batch.state), before.unsupported(batch.state), atol=1e-6)
    if ESTIMATORS[algorithm].learns_actions:
        assert_array_equal(after.greedy(batch.state), before.greedy(batch.state))


@pytest.mark.parametrize("algorithm", DISCOUNTED)
@pytest.mark.parametrize("family", WITH_A_CONSTANT)
def test_an_offset_and_a_scale_on_a_continuing_task(algorithm, family):
    """One state in the features' range has no rows of its own, though some lead to it."""
    features, draw = WITH_A_CONSTANT[family]
    for seed in range(3):
        rng = np.random.default_rng(seed)
        batch = experience(draw, seed, rows=2500, actions=2).replace(terminated=False)
        starts_there, leads_there = (
            (states == batch.state[0]).reshape(len(batch), -1).all(axis=1) for states in (batch.state, batch.next_state)
        )
        batch = batch[~starts_there & (~leads_there | (rng.random(len(batch)) < 0.2))]
        assert_moves(algorithm, features, batch, 10 ** rng.uniform(-3, 3), rng.normal() * 100)


@pytest.mark.parametrize("algorithm", DISCOUNTED)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_scale_on_an_episodic_task(algorithm, family):
    features, draw = FAMILIES[family]
    assert_moves(algorithm, features, experience(draw, 1, rows=2500, actions=2), 1000.0, 0.0)


@pytest.mark.parametrize("algorithm", [name for name in DISCOUNTED if ESTIMATORS[name].keeps is Sums])
@pytest.mark.parametrize("family", ["tabular", "rbf", "tiles"])
def test_a_trajectory_of_weight_three_gives_what_three_copies_do(algorithm, family):
    features, draw = FAMILIES[family]
    batch = experience(draw, 2, rows=600, actions=2)
    heavy = batch.trajectory == batch.trajectory[0]
    copies = Transitions.concatenate([batch, *(batch[heavy].replace(trajectory=label) for label in ("b", "c"))])
    weighted = estimate_of(algorithm, features, batch.replace(weight=1 + 2 * heavy))
    assert_allclose(weighted.value(batch.state), estimate_of(algorithm, features, copies).value(batch.state), atol=1e-8)


@pytest.mark.parametrize("algorithm", DISCOUNTED)
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_weights_in_any_unit(algorithm, unit):
    rng = np.random.default_rng(0)
    paid = rng.random(40_000) < 0.5
    batch = Transitions(
        np.zeros(40_000), paid, None, True, action=rng.integers(2, size=40_000), weight=unit * (1 + 2 * paid)
    )
    estimate = estimate_of(algorithm, FAMILIES["tabular"][0], batch)
    assert_allclose(estimate.value([0]), [0.75], atol=0.04)
    if estimate.has_intervals:
        assert 0.004 < np.ptp(estimate.interval([0])) < 0.03


@pytest.mark.parametrize("lam", [0, 0.5])
def test_emphatic_estimators_reach_the_emphatic_fixed_point(lam):
    """A θ = b with A = Φᵀ M (I − γλP)⁻¹ (I − γP) Φ, where M holds the emphasis d (I − P_λ)⁻¹."""
    chain, gamma, features = sim.chain_walk(6), 0.7, Interpolated([0, 5])
    target, table = np.array([[0.3, 0.7]] * 6), chain.table
    moves = np.zeros((6, 6))
    np.add.at(moves, (np.arange(6)[:, None, None], table.next_state), table.probability * target[:, :, None])
    phi, rewards, eye = features(np.arange(6)), table.reward[:, 0, 0], np.eye(6)
    traced = np.linalg.inv(eye - gamma * lam * moves)

    def fixed_point(weights):
        left = phi.T * weights @ traced
        return np.linalg.solve(left @ (eye - gamma * moves) @ phi, left @ rewards)

    visits = chain.distribution()
    exact = fixed_point(visits @ np.linalg.inv(traced @ (eye - gamma * moves)))
    batch = chain.path(2_000_000, 0)
    batch = batch.replace(ratio=2 * target[batch.state, batch.action])
    model = learned(EmphaticLSTD(features, gamma, lam), batch)
    print(f"λ={lam}: exact {exact}, emphatic LSTD {model.estimate().coefficients}, plain {fixed_point(visits)}")
    assert np.abs(exact - fixed_point(visits)).max() > 0.08
    assert_allclose(model.estimate().coefficients, exact, atol=0.01)
    assert_allclose(learned(EmphaticTD(features, gamma, lam), batch).estimate().coefficients, exact, atol=0.04)
    assert_allclose(learned(LSTD(features, gamma, lam), batch).estimate().coefficients, fixed_point(visits), atol=0.01)
