"""The adapter records what really happened, whatever the environment's way of resetting."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tdstream import Transitions, sim
from tdstream.errors import SpecError
from tests.sim.environments import Counter


def make(mode, *makers):
    return makers[0]() if mode == "single" else SyncVectorEnv(makers, autoreset_mode=mode, copy=False)


def episodes(env, count, **options):
    source = sim.gym_source(env, seed=0, steps=5, **options)
    return Transitions.concatenate(list(sim.first_episodes(source, count, getattr(env, "num_envs", 1))))


every_mode = pytest.mark.parametrize("mode", ["single", *AutoresetMode])


@every_mode
@pytest.mark.parametrize("flags", [(True, False), (False, True), (True, True)])
def test_no_row_joins_two_episodes_and_terminated_wins(mode, flags):
    batch = episodes(make(mode, lambda: Counter(2, *flags)), 4)
    assert batch.state.ravel().tolist() == [0, 1, 100, 101, 200, 201, 300, 301]
    np.testing.assert_array_equal(batch.next_state, batch.state + 1)
    assert batch.terminated.tolist() == [False, flags[0]] * 4
    assert batch.truncated.tolist() == [False, not flags[0]] * 4
    assert set(batch.action) <= {0, 1}


@every_mode
def test_the_autoreset_step_is_not_learned(mode):
    batch = episodes(make(mode, lambda: Counter(stride=0)), 6)
    features, following = (np.column_stack([np.ones(len(batch)), s]) for s in (batch.state, batch.next_state))
    matrix = features.T @ (features - 0.9 * following * ~batch.terminated[:, None])
    assert np.linalg.solve(matrix, features.T @ batch.reward)[0] == pytest.approx(1.9)


@pytest.mark.parametrize(("mode", "other"), list(itertools.permutations(AutoresetMode, 2)))
def test_another_environments_mode_does_not_leak_through_shared_metadata(mode, other):
    env, neighbour = make(mode, Counter), make(other, Counter)
    env.metadata = neighbour.metadata  # as Gymnasium 1.1 to 1.3 leave them
    batch = episodes(gym.vector.VectorWrapper(env), 3)
    assert batch.state.ravel().tolist() == [0, 1, 100, 101, 200, 201]
    np.testing.assert_array_equal(batch.next_state, batch.state + 1)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_lanes_end_at_their_own_times(mode):
    batch = episodes(make(mode, lambda: Counter(2), lambda: Counter(3)), 4)
    assert batch.state[batch.trajectory == 0].ravel().tolist() == [0, 1, 100, 101]
    assert batch.next_state[batch.trajectory == 1].ravel().tolist() == [1, 2, 3, 101, 102, 103]


@every_mode
def test_the_users_policy_is_followed(mode):
    batch = episodes(make(mode, Counter), 4, policy=lambda states: states[:, 0] % 2 == 1)
    assert batch.action.tolist() == [0, 1] * 4


@every_mode
def test_frozen_lake_returns_match_the_values_from_its_table(mode):
    env = make(mode, *[lambda: gym.make("FrozenLake-v1", desc=["SF", "HG"])] * 4)
    exact = sim.gym_table(gym.make("FrozenLake-v1", desc=["SF", "HG"])).values(1.0)
    assert exact[0] == pytest.approx(1 / 3)
    assert episodes(env, 1000).reward.sum() / 1000 == pytest.approx(exact[0], abs=0.05)


def test_cliff_walking_is_thirteen_steps_at_best():
    assert sim.gym_table(gym.make("CliffWalking-v1")).optimal_q(1.0)[36].max() == -13


@every_mode
def test_box_actions_are_sampled_reproducibly_and_not_recorded(mode):
    first, again = (next(sim.gym_source(make(mode, lambda: gym.make("Pendulum-v1")), seed=3)) for _ in range(2))
    assert first.action is None
    assert first.state.shape == (64, 3)
    np.testing.assert_array_equal(first.next_state, again.next_state)


def test_neighbouring_seeds_share_no_lane():
    zero, one = (next(sim.gym_source(gym.make_vec("CartPole-v1", 3, "sync"), seed, steps=1)) for seed in (0, 1))
    assert not np.isin(zero.state, one.state).any()


def test_unsupported_environments_say_what_to_do():
    env = Counter()
    env.observation_space = gym.spaces.Dict(mission=gym.spaces.Text(9))
    with pytest.raises(SpecError, match=r"mission is a Text space.*FilterObservation"):
        next(sim.gym_source(env))
    with pytest.raises(SpecError, match="no table"):
        sim.gym_table(gym.make("CartPole-v1"))


def test_the_last_observation_is_found_in_a_list_of_infos():
    batch = episodes(gym.wrappers.vector.DictInfoToList(make(AutoresetMode.SAME_STEP, Counter, Counter)), 4)
    np.testing.assert_array_equal(batch.next_state, batch.state + 1)
