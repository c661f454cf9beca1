"""Every kind of observation reaches specs, batches, policies and queries as it is."""

import tomllib

import gymnasium as gym
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

import tdstream
from tdstream import sim, spec_for
from tdstream.cli.main import main
from tdstream.errors import InputError, SpecError

SPACES = {
    "discrete": spaces.Discrete(4),
    "offset": spaces.Discrete(4, start=-1),
    "box": spaces.Box(-1, 1, (3,)),
    "scalar": spaces.Box(-1, 1, ()),
    "matrix": spaces.Box(-1, 1, (3, 2)),
    "choices": spaces.MultiDiscrete([3, 100, 5], start=[1, 0, 0]),
    "grid": spaces.MultiDiscrete([[2, 3], [4, 5]]),
    "bits": spaces.MultiBinary(3),
    "tuple": spaces.Tuple([spaces.Discrete(9)] * 3),
    "boxes": spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (2,))]),
    "nested": spaces.Dict(
        arm=spaces.Tuple([spaces.Dict(joints=spaces.MultiDiscrete([3, 3])), spaces.Box(0, 1, (2, 2))]),
        door=spaces.Discrete(2, start=4),
        heat=spaces.Box(0, 1, ()),
        lamps=spaces.MultiBinary([2, 3]),
    ),
    "tuples": spaces.Tuple([spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (3,))]), spaces.Discrete(3)]),
}
every_space = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)


class Samples(gym.Env):
    """Gives random observations, and remembers its steps. Every third one is cut off."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space, self.steps = space, []

    def reset(self, *, seed=None, options=None):
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        before, self.shown = self.shown, self.observation_space.sample()
        self.steps.append((before, self.shown))
        return self.shown, 1.0, False, len(self.steps) % 3 == 0, {}


def numbers(observation):
    if isinstance(observation, dict | tuple):
        parts = observation.values() if isinstance(observation, dict) else observation
        return [number for part in parts for number in numbers(part)]
    return np.ravel(observation).tolist()


def as_rows(states):
    return states.reshape(len(states), -1).tolist()


@every_space
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_queries_take_observations_alone_in_a_list_and_batched(space, count):
    spec = spec_for(Samples(space), gamma=0.9)
    schema = tdstream.load_spec(tomllib.loads(str(spec))).schema
    assert schema == spec.schema
    observations = [space.sample() for _ in range(count)]
    batched = concatenate(space, observations, create_empty_array(space, count))
    expected = list(map(numbers, observations))
    assert as_rows(schema.check_states(observations[0])) == expected[:1]
    assert as_rows(schema.check_states(observations)) == expected
    assert as_rows(schema.check_states(batched)) == expected


@every_space
@pytest.mark.parametrize("mode", ["single", *AutoresetMode])
def test_batches_fit_the_spec_and_policies_get_observations(space, mode):
    lane, asked = Samples(space), []
    env = lane if mode == "single" else SyncVectorEnv([lambda: lane], autoreset_mode=mode)
    schema = spec_for(env, gamma=0.9).schema

    def policy(observations):
        is_flattened = isinstance(space, spaces.Box)
        assert is_flattened or observations in batch_space(space, 1)
        asked.append(numbers(observations if is_flattened else next(iterate(batch_space(space, 1), observations))))
        return np.zeros(len(schema.check_states(observations)), int)

    batch = schema.check(next(sim.gym_source(env, 0, policy=policy, steps=7)))
    assert as_rows(batch.state) == [numbers(before) for before, _ in lane.steps]
    assert as_rows(batch.next_state) == [numbers(after) for _, after in lane.steps]
    assert asked[:3] == as_rows(batch.state)[:3]


def test_the_parts_keep_their_names():
    assert spec_for(Samples(SPACES["nested"]), gamma=0.9).state == {
        "arm/0/joints[0]": [0, 1, 2],
        "arm/0/joints[1]": [0, 1, 2],
        "arm/1": {"shape": [2, 2]},
        "door": [4, 5],
        "heat": "number",
        "lamps": {"shape": [2, 3], "low": 0, "high": 1, "bins": 2},
    }


def test_a_tuple_of_tuples_is_several_states_and_true_is_one():
    schema = spec_for(gym.make("Blackjack-v1"), gamma=1).schema
    hands = ((9, 2, True), (8, 3, False), (1, 0, True))
    assert schema.check_states(hands).tolist() == [[9, 2, 1], [8, 3, 0], [1, 0, 1]]
    with pytest.raises(InputError, match="lacks '2'"):
        schema.check_states((13, 2))


def test_a_policy_table_has_a_row_for_each_observation_from_the_first():
    batch = next(sim.gym_source(Samples(SPACES["offset"]), 0, policy=[1, 0, 0, 0]))
    np.testing.assert_array_equal(batch.action, batch.state == -1)


def test_init_writes_a_control_spec_for_an_id(tmp_path):
    words = ["init", "--env", "MountainCar-v0", "--control", "--out", str(tmp_path / "car.toml")]
    result = CliRunner().invoke(main, words)
    assert "simulate MountainCar-v0 --follow" in result.output
    assert tomllib.loads((tmp_path / "car.toml").read_text()) == {
        "name": "MountainCar-v0",
        "state_size": 2,
        "actions": 3,
        "models": {"auto": {"algorithm": "lspi", "gamma": 0.99}},
    }


def test_simulate_follows_a_policy_in_the_environment_that_names_the_stream(client, server_url):
    stream = client.create(spec_for(gym.make("Blackjack-v1"), gamma=1, control=True, features="tabular"))
    for more in (["--transitions", "3000"], ["--transitions", "192", "--lanes", "3", "--follow", "--epsilon", "0"]):
        words = ["simulate", "Blackjack-v1", "--seed", "0", "--url", server_url, *more]
        assert CliRunner().invoke(main, words).exit_code == 0
        if not stream.version():
            policy = stream.improve()
    followed = tdstream.Transitions.concatenate(list(stream.retained()))[3000:]
    np.testing.assert_array_equal(followed.action, policy.greedy(followed.state))
    assert len(followed) == 192
    client.delete(stream.name)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "either a log's files, or --env"),
        (["log.csv", "--env", "CartPole-v1"], "either a log's files, or --env"),
        (["--env", "CartPol-v1"], "Did you mean: `CartPole`"),
        (["--env", "Pendulum-v1", "--control"], "Discrete actions, and these are Box"),
        (["--env", "CartPole-v1", "--reward", "paid"], "reward: it says how to read a log"),
    ],
)
def test_init_says_what_is_wrong(words, complaint):
    result = CliRunner().invoke(main, ["init", *words, "--out", "-"])
    assert result.exit_code != 0
    assert complaint in result.output


@pytest.mark.parametrize(
    ("space", "complaint"),
    [
        (spaces.Box(0, 255, (210, 160, 3), np.uint8), "100,800 numbers"),
        (spaces.Dict({"a/b": spaces.Discrete(2), "a": spaces.Dict(b=spaces.Discrete(2))}), "one name"),
    ],
)
def test_an_observation_that_cannot_be_a_state_is_refused(space, complaint):
    with pytest.raises(SpecError, match=complaint):
        spec_for(Samples(space), gamma=0.9)
