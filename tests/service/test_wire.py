import numpy as np
import pytest

from tdstream import Transitions
from tdstream.data.schema import Schema
from tdstream.errors import InputError
from tdstream.service.entries import wire
from tests.estimators.samples import experience


def through_the_wire(batch):
    return Transitions.concatenate(wire.decode(b"".join(frame.data for frame in wire.frames(batch))))


def assert_same(found, batch):
    assert found.columns().keys() == batch.columns().keys()
    for name, column in batch.columns().items():
        np.testing.assert_array_equal(getattr(found, name), column, err_msg=name)


def rollout(steps, environments, dtype=np.float32):
    rng = np.random.default_rng(0)
    path = rng.normal(size=(steps + 1, environments, 4)).astype(dtype)
    state, next_state = path[:-1].reshape(-1, 4), path[1:].reshape(-1, 4).copy()
    ended = rng.random(len(state)) < 0.02
    next_state[ended] = np.nan
    lanes = np.tile(np.arange(environments), steps)
    return Transitions(state, np.ones(len(state), np.float32), next_state, ended, trajectory=lanes)


@pytest.mark.parametrize("seed", range(40))
def test_any_batch_comes_back_the_same(seed):
    rng = np.random.default_rng(seed)
    top = int(rng.choice([2, 300, 70_000, 2**33]))
    draw = [lambda rng: rng.integers(top), lambda rng: rng.normal(size=3), lambda rng: rng.integers(-2, 2, 2)][seed % 3]
    options = {"signals": rng.choice([None, 1, 3]), "actions": rng.choice([None, 4]), "lanes": rng.choice([1, 1, 5])}
    batch = experience(draw, seed, rng.choice([1, 2, 9, 200]), durations=seed % 2, ratios=seed % 5 == 0, **options)
    assert_same(through_the_wire(batch), batch)


@pytest.mark.parametrize("dtype", [">f4", np.float16, np.longdouble, np.uint8, np.int16])
def test_unusual_types_and_strides_keep_their_values(dtype):
    states = np.asfortranarray(np.arange(60).reshape(20, 3).astype(dtype))
    batch = Transitions(states[:-2:2], np.arange(9), states[2::2])
    assert_same(through_the_wire(batch), batch)


@pytest.mark.parametrize("environments", [1, 16])
def test_next_states_that_repeat_a_later_state_are_left_out(environments):
    batch = rollout(4096 // environments, environments)
    assert sum(len(frame.data) for frame in wire.frames(batch)) < 21.5 * len(batch)  # 16 of state, 4 of reward
    assert_same(through_the_wire(batch), batch)


def test_a_large_batch_is_split():
    batch = rollout(100_000, 1, np.float64)
    assert max(len(frame.data) for frame in wire.frames(batch)) <= wire.FRAME_BYTES
    assert_same(through_the_wire(batch), batch)


def test_damaged_frames_raise_only_input_errors():
    (frame,), rng, refused = wire.frames(rollout(8, 2)), np.random.default_rng(0), 0
    for _ in range(2000):
        data = bytearray(frame.data[: rng.choice([len(frame.data), rng.integers(1, len(frame.data))])])
        data[rng.integers(min(len(data), 240))] = rng.integers(256)
        try:
            for batch in wire.decode(bytes(data)):
                Schema(state_size=4).check(batch)
        except InputError:
            refused += 1
    assert refused > 1000


def test_a_later_format_is_named():
    (frame,) = wire.frames(rollout(8, 2))
    with pytest.raises(InputError, match="format 9, from a later release"):
        wire.decode(b"TDS\x09" + frame.data[4:])
