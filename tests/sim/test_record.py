"""`Record` writes every real step of the user's own loop once, and nothing else."""

import signal
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import tdstream
from benchmarks.blackjack import exact
from tdstream import Transitions, sim, spec_for
from tdstream.errors import InputError, ServiceError, SpecError
from tests.sim.environments import Counter

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


@pytest.fixture
def stream(client, name):
    return client.create(spec_for(Counter(), gamma=0.9, name=name))


@pytest.fixture
def lingering(monkeypatch):
    """No step leaves before a flush, so a reset always finds the one before it."""
    monkeypatch.setattr("tdstream.service.producer.outbox.LINGER_SECONDS", 60)


def written(stream):
    return Transitions.concatenate(list(stream.retained()))


def as_steps(batch):
    columns = batch.state[:, 0], batch.next_state[:, 0], batch.action, batch.terminated, batch.filled("truncated")
    return list(zip(*(column.tolist() for column in columns), strict=True))


class Listener:
    def __init__(self):
        self.heard = []

    def __call__(self, states):
        return np.zeros(len(states), int)

    def observe(self, rewards, ended):
        self.heard.append((rewards.tolist(), ended.tolist()))

    def cut(self, lanes):
        self.heard.append(lanes.tolist())


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "async", "async by pipe"])
def test_a_loop_that_resets_at_any_time_writes_what_its_lanes_did(stream, lingering, kind, mode):
    reuses = kind == "sync" or mode is not SAME
    makers = [partial(Counter, 2 + lane, lane != 0, lane != 1, reuses_on_reset=reuses) for lane in range(3)]
    vector = SyncVectorEnv if kind == "sync" else partial(AsyncVectorEnv, shared_memory=kind == "async")
    env, rng = sim.Record(vector(makers, autoreset_mode=mode, copy=False), stream), np.random.default_rng(0)
    assert isinstance(env, gym.vector.VectorWrapper)
    env.reset()
    env.step(actions := np.full(3, 5))
    for _ in range(150):
        actions[:] = rng.integers(5, 7, 3)
        _, _, terminated, truncated, _ = env.step(actions)
        mask = (rng.random(3) < 0.15) | ((terminated | truncated) & (mode is DISABLED))
        if rng.random() < 0.05:
            env.reset()
        elif mask.any():
            env.reset(options={"reset_mask": mask})
    lanes = env.unwrapped.get_attr("steps")
    env.close()
    batch = written(stream)
    found = [as_steps(batch[batch.trajectory == lane]) for lane in np.unique(batch.trajectory)]
    assert sorted(found) == sorted(lanes)
    assert env.unwrapped.closed


@pytest.mark.parametrize("resets_itself", [False, True])
def test_a_single_environment_writes_what_it_did(stream, lingering, resets_itself):
    inner, rng = Counter(3, False, True), np.random.default_rng(0)
    with sim.Record(gym.wrappers.Autoreset(inner) if resets_itself else inner, stream) as env:
        assert isinstance(env, gym.Wrapper)
        assert isinstance(env, sim.Record)
        env.reset()
        env.step(5)
        for _ in range(200):
            truncated = env.step(rng.integers(5, 7))[3]
            if rng.random() < 0.1 or (truncated and not resets_itself):
                env.reset()
    assert as_steps(written(stream)) == inner.steps
    with pytest.raises(ServiceError, match="closed"):
        [env.step(5) for _ in range(2)]


@pytest.mark.parametrize("has_left", [False, True])
@pytest.mark.parametrize("is_vector", [False, True])
def test_a_loop_with_its_own_cap_has_a_start_value(client, name, lingering, is_vector, has_left):
    """Whether or not the last step has left by the time of the reset."""
    spec = {"name": name, "states": 16, "actions": 4, "models": {"m": {"gamma": 0.9, "features": "tabular"}}}
    env = gym.make_vec("FrozenLake-v1", 3, "sync") if is_vector else gym.make("FrozenLake-v1")
    with sim.Record(env, stream := client.create(spec)) as env:
        for episode in range(40):
            env.reset(seed=3 * episode)
            env.step([1] * 3 if is_vector else 1)
            env.step([3] * 3 if is_vector else 3)
            if has_left:
                env.writer.flush()
    tdstream.Learner(client, name).run(burst=True)
    estimate = stream.estimate()
    assert estimate.diagnostics["cuts"] == 0
    assert estimate.starts.episodes == (120 if is_vector else 40)
    assert estimate.starts.states.tolist() == [[0]]
    estimate.start_value()


def test_a_vector_environment_that_ignores_the_mask_joins_nothing(client, name):
    env = gym.make_vec("CartPole-v1", 40, "vector_entry_point")
    env = sim.Record(env, stream := client.create(spec_for(env, gamma=0.9, name=name)))
    env.reset(seed=0)
    paid = 0
    for step in range(100):
        paid += env.step(np.ones(40, int))[1].sum()
        if step % 11 == 10:
            env.reset(options={"reset_mask": np.arange(40) == 0})
    env.close()
    batch = written(stream)
    assert len(batch) == batch.reward.sum() == paid
    np.testing.assert_allclose(batch.next_state[:, 0], batch.state[:, 0] + 0.02 * batch.state[:, 1], atol=1e-6)


def test_more_rows_than_a_writer_holds_arrive_once_and_in_order(client, name):
    env = gym.make_vec("CartPole-v1", 3000, "vector_entry_point")
    env = sim.Record(env, stream := client.create(spec_for(env, gamma=0.9, name=name)))
    env.reset(seed=0)
    paid = sum(env.step(np.ones(3000, int))[1].sum() for _ in range(60))
    env.close()
    batch = written(stream)
    assert len(batch) == env.writer.acknowledged == paid
    batch = batch[batch.trajectory.argsort(kind="stable")]
    goes_on = (np.diff(batch.trajectory) == 0) & ~batch.terminated[:-1]
    np.testing.assert_array_equal(batch.next_state[:-1][goes_on], batch.state[1:][goes_on])


def test_columns_are_matched_by_name_so_a_spec_may_drop_or_reorder_them(client, name):
    stream = client.create({"name": name, "state": {"2": "number", "0": "number"}, "retain_mb": 1})
    with stream.writer() as writer, sim.Record(gym.make("Blackjack-v1"), writer) as env:
        hand, _ = env.reset(seed=0)
        env.step(0)
    assert written(stream).state.tolist() == stream.spec.schema.check_states(hand).tolist() == [[hand[2], hand[0]]]


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_reset_into_the_same_state_still_starts_another_trajectory(stream, is_vector):
    inner = Counter(50, stride=2)
    env = sim.Record(SyncVectorEnv([lambda: inner]) if is_vector else inner, stream)
    for _ in range(2):
        env.reset()
        for _ in range(2):
            env.step([5] if is_vector else 5)
    env.close()
    batch = written(stream)
    assert batch.state.ravel().tolist() == [0, 1, 2, 3]
    assert (np.diff(batch.trajectory) != 0).tolist() == [False, True, False]


def test_steps_after_a_termination_are_left_out_and_those_after_a_truncation_are_real(stream, caplog):
    for inner in (Counter(2), Counter(2, False, True)):
        with sim.Record(inner, stream) as env:
            env.reset()
            for _ in range(4):
                env.step(5)
    assert written(stream).state.ravel().tolist() == [0, 1, 0, 1, 2, 3]
    assert caplog.text.count("stepped after it terminated") == 1


def test_a_last_observation_that_a_worker_overwrote_is_not_taken_for_true(stream, caplog):
    env = sim.Record(AsyncVectorEnv([partial(Counter, 2, False, True)], autoreset_mode=SAME), stream)
    env.reset()
    for _ in range(4):
        env.step([5])
    env.close()
    assert [step[:2] for step in as_steps(written(stream))] == [(0, 1), (100, 101)]
    assert "reset must return a new array" in caplog.text


def test_wrappers_that_share_a_writer_keep_apart_and_leave_it_open(stream):
    lanes = [Counter(3), Counter(4)]
    with stream.writer() as writer:
        env = SyncVectorEnv([partial(sim.Record, lane, writer) for lane in lanes])
        env.reset()
        for _ in range(30):
            env.step([5, 6])
        env.close()
        assert writer.acknowledged == sum(len(lane.steps) for lane in lanes)
        writer.append([7], 1, [8], action=0)
    batch = written(stream)
    found = [as_steps(batch[batch.trajectory == lane]) for lane in np.unique(batch.trajectory)]
    assert sorted(found) == sorted([lanes[0].steps, lanes[1].steps, [(7, 8, 0, False, False)]])


def test_a_refused_row_is_reported_and_takes_no_other_with_it(stream):
    def ratio(observations, actions):
        return np.where((observations[:, 0] == 3) & (actions == 6), np.nan, observations[:, 0] + actions)

    env = sim.Record(SyncVectorEnv([partial(Counter, 50)] * 2), stream, ratio=ratio)
    env.reset()
    for _ in range(4):
        env.step(np.array([5, 6]))
    env.writer.flush()
    with pytest.raises(InputError, match=r"ratio.*left out"):
        env.step(np.array([5, 6]))
    env.step(np.array([5, 6]))
    env.close()
    batch = written(stream)
    assert batch.ratio[batch.action == 0].tolist() == [5, 6, 7, 8, 9]
    assert batch.ratio[batch.action == 1].tolist() == [6, 7, 8, 10]


def test_mistakes_are_named_at_once(stream):
    env = sim.Record(gym.make("CartPole-v1"), stream)
    with pytest.raises(gym.error.ResetNeeded, match="after wrapping"):
        env.step(0)
    env.reset()
    with pytest.raises(InputError, match="expected 1 value a row, got 4"):
        env.step(0)
    env.close()
    with pytest.raises(SpecError, match="expected a stream"):
        sim.Record(Counter(), stream.name)


def test_a_policy_hears_of_each_step_and_each_cut(stream):
    steps = [([1, 1], [False, False]), ([1, 1], [True, False]), ([0, 1], [False, True]), ([1, 0], [False, False])]
    makers = [partial(Counter, 2), partial(Counter, 3)]
    next(sim.gym_source(SyncVectorEnv(makers), policy=(listener := Listener()), steps=4))
    assert listener.heard == steps
    next(sim.gym_source(Counter(), policy=(listener := Listener()), steps=3))
    assert listener.heard == [([1], [False]), ([1], [True]), ([1], [False])]

    env = sim.Record(SyncVectorEnv(makers), stream, policy=(listener := Listener()))
    env.reset()
    for _ in range(4):
        env.step([5, 5])
    env.reset()
    env.close()
    assert listener.heard == [*steps, [True, False]]


@pytest.mark.parametrize("ending", ["pass", "signal.raise_signal(signal.SIGTERM)"])
def test_a_program_that_never_closes_delivers_every_step(server_url, stream, ending):
    program = f"""
import signal, tdstream.sim
from tests.sim.environments import Counter
env = tdstream.sim.Record(Counter(-1), tdstream.connect({server_url!r}).open({stream.name!r}))
env.reset()
for _ in range(40_000):
    env.step(5)
del env
{ending}
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == (0 if ending == "pass" else -signal.SIGTERM)
    np.testing.assert_array_equal(written(stream).state.ravel(), np.arange(40_000))


class SoftThirteen(gym.Wrapper):
    """Sutton and Barto's example 5.4 starts every game from an ace and a two, against a two."""

    def reset(self, **options):
        self.env.reset(**options)
        game = self.unwrapped
        game.player, game.dealer[0] = [1, 2], 2
        return (13, 2, 1), {}


def sticks_on_twenty(hand, action):
    return 2.0 * (action == (hand[0] < 20))


def test_blackjack_gives_the_textbooks_off_policy_value(client, name):
    game = SoftThirteen(gym.make("Blackjack-v1"))
    stream = client.create(spec_for(game, gamma=1, name=name))
    with sim.Record(game, stream, name="table-7", ratio=sticks_on_twenty) as env:
        start, _ = env.reset(seed=0)
        for action in np.random.default_rng(0).integers(2, size=40_000):
            if env.step(action)[2]:
                env.reset()
    tdstream.Learner(client, name).run(burst=True)
    assert [(sender.name, sender.rows) for sender in stream.status().senders] == [("table-7", 40_000)]
    estimate = stream.estimate()
    (low,), (high,) = estimate.interval(start)
    assert low < -0.27726 < high
    assert low < estimate.value(start)[0] < high < low + 0.12
    (low,), (high,) = estimate.interval((20, 2, 0))  # where the behaviour's value is far from the target's
    assert 0.5 < low < exact("sticks on 20", 20, 2, 0) < high


def test_a_vector_environment_is_closed_by_with(client, name):
    env = gym.make_vec("CartPole-v1", 3, vectorization_mode="sync")
    stream = client.create(dict(tdstream.spec_for(env, gamma=0.9)) | {"name": name})
    with sim.Record(env, stream) as recorded:
        recorded.reset(seed=0)
        recorded.step(np.zeros(3, int))
    assert (env.closed, sum(map(len, stream.retained()))) == (True, 3)
