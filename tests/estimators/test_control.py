"""LSTDQ, policy iteration and off-policy values on published problems."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tdstream import LSTD, LSTDQ, TD, Transitions, lspi, sim
from tdstream.errors import DivergedError
from tdstream.features import RBF, Identity, Polynomial, Sparse, Tabular
from tests import reference
from tests.estimators.samples import learned, round_the_star, rows


@pytest.fixture(scope="module")
def cliff():
    """Every state and action of CliffWalking once, and its table. It is deterministic, so that is all there is."""
    table = gym.make("CliffWalking-v1").unwrapped.P
    steps = [(state, action, *table[state][action][0][1:]) for state in table for action in table[state]]
    state, action, next_state, reward, ended = map(np.array, zip(*steps, strict=True))
    return Transitions(state, reward, next_state, ended, action=action)


def backed_up(batch, gamma, value_of):
    q = np.zeros((48, 4))
    for _ in range(2000):
        q = (batch.reward + gamma * ~batch.terminated * value_of(q)[batch.next_state]).reshape(48, 4)
    return q


def test_lstdq_gives_the_exact_q_of_a_stochastic_policy(cliff):
    policy = np.random.default_rng(0).dirichlet(np.ones(4), 48)
    exact = backed_up(cliff, 0.95, lambda q: (policy * q).sum(axis=1))
    estimate = learned(LSTDQ(Tabular(48), 4, 0.95, policy), cliff).estimate()
    assert_allclose(estimate.q(range(48)), exact, rtol=1e-9)
    assert_allclose(estimate.value(range(48)), (policy * exact).sum(axis=1), rtol=1e-9)


@pytest.mark.parametrize("gamma", [0.95, 1.0])
@pytest.mark.parametrize("states", [48, 1000])
def test_lspi_equals_value_iteration(cliff, gamma, states):
    exact = backed_up(cliff, gamma, lambda q: q.max(axis=1))
    policy = lspi(cliff, Tabular(states), 4, gamma)
    assert policy.converged
    assert_allclose(policy.q(range(48)), exact, rtol=1e-9)
    assert_allclose(policy.value(range(48)), exact.max(axis=1), rtol=1e-9)
    assert_allclose(learned(LSTDQ(Tabular(states), 4, gamma, policy), cliff).estimate().q(range(48)), exact, rtol=1e-9)
    assert lspi(cliff, Tabular(states), 4, gamma, start=policy).iterations == 1


def test_the_four_state_chain():
    batch = sim.chain_walk(4).episodes(20_000, 0, time_limit=1)
    assert_array_equal(lspi(batch, Polynomial(1, 2), 2, 0.9).greedy(range(4)), [1, 1, 0, 0])
    assert_allclose(lspi(batch, Tabular(4), 2, 0.9).value(range(4)), [8.1, 9.1, 9.1, 8.1], atol=0.15)


def test_the_twenty_state_chain():
    samples = (sim.chain_walk(20).episodes(5000, seed, time_limit=1) for seed in range(10))
    wrong = [
        np.sum(lspi(batch, Polynomial(1, 4), 2, 0.9).greedy(range(20)) != (np.arange(20) >= 10)) for batch in samples
    ]
    print("states with another action than the published one, by sample set:", wrong)
    assert np.median(wrong) == 0
    assert max(wrong) <= 2


def test_the_pendulum_balances():
    pendulum = sim.Pendulum()
    policy = lspi(pendulum.episodes(1000, 0), RBF(pendulum.centers, 1.0), 3, pendulum.gamma)
    assert np.mean(pendulum.steps_balanced(policy.greedy, 10, 0)) >= 2850


def test_incremental_iteration_equals_rebuilding():
    pendulum = sim.Pendulum()
    batch, features = pendulum.episodes(60, 1), RBF(pendulum.centers[::2], 1.0)
    policy = lspi(batch, features, 3, 0.9, ridge=0)
    a, b = reference.lstdq(features, batch, 3, 0.9, lambda state: np.eye(3)[policy.greedy([state])[0]])
    assert policy.converged
    assert policy.iterations > 1
    assert_allclose(policy.coefficients, np.linalg.solve(a, b), rtol=1e-6)


def test_lspi_says_how_it_ended(cliff):
    capped = lspi(cliff, Tabular(48), 4, 0.95, iterations=1)
    assert (capped.outcome, capped.iterations, capped.converged) == ("cap", 1, False)
    rng = np.random.default_rng(0)
    noise = [
        Transitions(*(rng.normal(size=shape) for shape in ((12, 2), 12, (12, 2))), action=np.arange(12) % 2)
        for _ in range(30)
    ]
    assert {lspi(batch, Identity(2), 2, 0.99).outcome for batch in noise} == {"converged", "cycling"}


@pytest.mark.parametrize("features", [Tabular(2), Sparse(2, 1, weighted=False)])
def test_an_action_with_no_data_is_never_chosen(features):
    policy = lspi(rows((0, -1, 1), (1, -5, "T"), (1, -7, "T"), action=[2, 1, 2]), features, 3, 1.0)
    assert_allclose(policy.q([0, 1]), [[np.nan, np.nan, -6], [np.nan, -5, -7]])
    assert_array_equal(policy.greedy([0, 1]), [2, 1])


def test_q_intervals_cover():
    chain, policy, covered = sim.chain_walk(4), np.array([[0.2, 0.8]] * 4), []
    truth = chain.q_values(policy)
    for seed in range(100):
        model = learned(LSTDQ(Tabular(4), 2, 0.9, policy), chain.episodes(100, seed, time_limit=20))
        low, high = model.estimate().q_interval(range(4))
        covered.append((low <= truth) & (truth <= high))
    assert 0.9 <= np.mean(covered) <= 0.99


@pytest.mark.parametrize("lam", [0.0, 0.5])
def test_off_policy_values_on_frozen_lake(lam):
    env, rng = gym.make("FrozenLake-v1"), np.random.default_rng(0)
    target = np.tile([0.1, 0.4, 0.4, 0.1], (16, 1))
    table, outcomes = env.unwrapped.P, rng.integers(3, size=400_000)
    frozen = [state for state in table if len(table[state][0]) == 3]
    following = np.array(
        [[[step[1:] for step in table[state][action] * 3][:3] for action in range(4)] for state in table], float
    )
    actions, states, state = rng.integers(4, size=len(outcomes)), [], 0
    for action, outcome, restart in zip(
        actions.tolist(), outcomes.tolist(), rng.choice(frozen, len(actions)).tolist(), strict=True
    ):
        states.append(state)
        _, state, _, ended = table[state][action][outcome]
        state = restart if ended else state
    next_state, reward, ended = following[states, actions, outcomes].T
    batch = Transitions(states, reward, next_state, ended, ratio=target[states, actions] / 0.25)
    estimate, exact = learned(LSTD(Tabular(16), 0.95, lam), batch).estimate(), sim.gym_table(env).values(0.95, target)
    error = np.abs(estimate.value(frozen) - exact[frozen]).max()
    print(f"λ={lam}: largest error {error:.4f}")
    assert error < 0.01
    assert np.abs(sim.gym_table(env).values(0.95, np.full((16, 4), 0.25)) - exact).max() > 0.05
    assert estimate.diagnostics["effective_samples"] == pytest.approx(len(batch) / 1.36, rel=0.01)


@pytest.mark.parametrize("step", [None, 0.005])
def test_td_stays_bounded_on_bairds_star_and_improves(step):
    star = sim.BairdStar()
    model, errors = TD(Identity(8), star.gamma, step=step, initial=star.initial), []
    batch = round_the_star(star, 100_000 if step else 500_000)
    for part in np.array_split(np.arange(len(batch)), 100):
        errors.append(np.sqrt(np.mean((star.features @ learned(model, batch[part]).estimate().coefficients) ** 2)))
    first = np.sqrt(np.mean((star.features @ star.initial) ** 2))
    print(f"step {step}: RMS error {first:.2f}, at most {max(errors):.2f}, finally {errors[-1]:.2f}")
    assert max(errors) < 3 * first
    assert errors[-1] < first * (0.5 if step else 0.9)  # the regularised correction is slower on this one problem
    assert step or np.isnan(model.estimate().value(star.features)).all()  # since the values are still far from 0


def test_plain_td_diverges_on_bairds_star():
    star = sim.BairdStar()
    batch = round_the_star(star, 50_000)
    with pytest.raises(DivergedError):
        TD(Identity(8), star.gamma, step=0.07, initial=star.initial).learn_many(
            batch[batch.ratio > 0].replace(ratio=None)
        )
