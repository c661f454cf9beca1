"""The reference problems have their published answers, and their samples follow their models."""

import subprocess
import sys

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from tdstream import Transitions, sim
from tdstream.errors import InputError, NoValueError, SpecError

FINITE = [sim.random_walk(), sim.boyan_chain(), sim.endless_chain(), sim.chain_walk(), sim.chain_walk(20)]


def take(source, rows):
    return Transitions.concatenate(list(sim.first_transitions(source, rows)))


@pytest.mark.parametrize("states", [1, 2, 5, 19, 100_000])
def test_walk_values_rise_in_equal_steps(states):
    np.testing.assert_allclose(sim.random_walk(states).values(), np.arange(1, states + 1) / (states + 1), rtol=1e-6)


def test_boyan_chain_has_the_published_weights():
    np.testing.assert_allclose(sim.boyan_chain().values()[[12, 8, 4, 0]], [-24, -16, -8, 0], atol=1e-12)


def test_long_walk_has_the_published_fixed_point_at_lambda_one():
    walk = sim.long_walk()
    first_group = np.average(walk.values()[:100], weights=walk.distribution()[:100])
    assert first_group == pytest.approx(-0.830053, abs=1e-6)


def test_chains_have_the_published_policies():
    four, twenty = sim.chain_walk(4).optimal_q(), sim.chain_walk(20).optimal_q()
    assert four.argmax(axis=1).tolist() == [1, 1, 0, 0]
    np.testing.assert_allclose(four.max(axis=1), [8.1, 9.1, 9.1, 8.1])
    assert twenty.argmax(axis=1).tolist() == [0] * 10 + [1] * 10


def test_a_policy_is_a_function_a_list_of_actions_or_probabilities():
    chain = sim.chain_walk()
    for policy in (lambda states: states < 2, [1, 1, 0, 0], np.eye(2)[[1, 1, 0, 0]]):
        np.testing.assert_allclose(chain.q_values(policy), chain.optimal_q())
        batch = next(chain.source(0, policy=policy))
        np.testing.assert_array_equal(batch.action, batch.state < 2)


def test_a_stochastic_table_is_followed():
    batch = next(sim.chain_walk().source(0, policy=[[0.2, 0.8]] * 4))
    assert batch.action.mean() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(
    ("policy", "message"),
    [([[0.5, 0.6]] * 4, "sum to one"), ([0, 1, 2, 0], "action 2"), (lambda states: 0, "one integer for each")],
)
def test_a_bad_policy_is_named(policy, message):
    with pytest.raises(InputError, match=message):
        next(sim.chain_walk().source(0, policy=policy))


def test_an_endless_problem_has_no_episodes_and_no_undiscounted_value():
    with pytest.raises(SpecError, match="never ends"):
        sim.endless_chain().episodes(1)
    with pytest.raises(NoValueError):
        sim.endless_chain().values(gamma=1.0)


@pytest.mark.parametrize("problem", FINITE)
@pytest.mark.parametrize("way", ["source", "path"])
def test_samples_satisfy_the_bellman_equation_of_the_exact_values(problem, way):
    batch = problem.path(200_000, 0) if way == "path" else take(problem.source(0, lanes=50), 200_000)
    values = problem.values()
    errors = batch.reward + problem.gamma * values[batch.next_state] * ~batch.terminated - values[batch.state]
    for state in np.unique(batch.state):
        own = errors[batch.state == state]
        assert abs(own.mean()) <= 4.5 * own.std() / np.sqrt(len(own)) + 1e-9
    shares = np.bincount(batch.state, minlength=problem.states) / len(batch)
    np.testing.assert_allclose(shares, problem.distribution(), atol=0.015)


@pytest.mark.parametrize("problem", [sim.random_walk(), sim.boyan_chain(), sim.long_walk(), sim.Pendulum()])
@pytest.mark.parametrize("count", [40, 400])
def test_episodes_are_whole_in_order_and_seeded(problem, count):
    batch = problem.episodes(count, seed=1)
    assert batch.terminated.sum() == count
    assert batch.terminated[-1]
    within = ~batch.terminated[:-1]
    np.testing.assert_array_equal(batch.state[1:][within], batch.next_state[:-1][within])
    np.testing.assert_array_equal(batch.state, problem.episodes(count, seed=1).state)
    assert not np.array_equal(batch.state, problem.episodes(count, seed=2).state)


def test_lanes_continue_across_batches_and_restart_after_endings():
    batch = take(sim.random_walk().source(0, lanes=3, steps=7), 21 * 20)
    for lane in range(3):
        rows = batch[batch.trajectory == lane]
        np.testing.assert_array_equal(rows.state[1:], np.where(rows.terminated, 2, rows.next_state)[:-1])


def test_a_time_limit_truncates():
    chain = sim.endless_chain()
    assert chain.episodes(2, 0, time_limit=3).truncated.tolist() == [False, False, True] * 2
    chain.time_limit = 3
    assert next(chain.source(0, lanes=1, steps=6)).truncated.tolist() == [False, False, True] * 2


def test_first_episodes_does_not_favour_short_ones():
    batch = Transitions.concatenate(list(sim.first_episodes(sim.random_walk().source(0, lanes=3000), 4000, 3000)))
    assert batch.terminated.sum() == 4000
    assert len(batch) / 4000 == pytest.approx(9, abs=0.4)


def test_baird_star_makes_off_policy_td_diverge():
    star = sim.BairdStar()
    batch, weights = star.path(3000, 0), star.initial.copy()
    for state, next_state, ratio in zip(batch.state, batch.next_state, batch.ratio, strict=True):
        weights += 0.01 * ratio * (star.gamma * next_state - state) @ weights * state
    assert np.abs(weights).max() > 1000
    assert batch.ratio.mean() == pytest.approx(1, abs=0.15)
    assert not star.values().any()


def test_pendulum_follows_the_papers_equation():
    class NoNoise:
        def uniform(self, low, high, size):
            return np.zeros(size)

    def derivative(_time, state, u=50, a=0.1, m=2, length=0.5):
        angle, speed = state
        top = 9.8 * np.sin(angle) - a * m * length * speed**2 * np.sin(2 * angle) / 2 - a * u * np.cos(angle)
        return speed, top / (4 * length / 3 - a * m * length * np.cos(angle) ** 2)

    states = np.array([[0.1, -0.3], [-0.8, 2.0], [1.5, 3.0]])
    rewards, next_states, fallen = sim.Pendulum().step(states, np.full(3, 2), NoNoise())
    exact = [solve_ivp(derivative, (0, 0.1), state, rtol=1e-10).y[:, -1] for state in states]
    np.testing.assert_allclose(next_states, exact, atol=1e-3)
    assert (rewards.tolist(), fallen.tolist()) == ([0, 0, -1], [False, False, True])


def test_a_simple_controller_balances_the_pendulum_and_chance_does_not():
    pendulum = sim.Pendulum()
    assert pendulum.steps_balanced(lambda states: 2 * (states @ [3, 1] > 0), episodes=3, seed=0) == 3000
    assert pendulum.steps_balanced(None, seed=0) < 20


def test_sampling_imports_nothing_heavy():
    code = (
        "import sys; from tdstream import sim; next(sim.long_walk().source()); sim.Pendulum().episodes(2);"
        "print({'numba', 'scipy', 'gymnasium'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
