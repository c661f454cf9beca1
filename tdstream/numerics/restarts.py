"""Looks at the row that follows each ending, and recognises those that a Gymnasium vector environment adds.

After an ending, such an environment spends one step on its reset. A loop that logs it gets a row from the last state
to the next start, with no reward. A single row like that proves nothing, since many logs put the next start into an
ending's `next_state`. So rows are left out only while all the evidence agrees, in the whole stream or in their lane.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.jit import kernel, leaf, part
from tdstream.jit.primitives import record_type, unsigned
from tdstream.numerics.lanes import fingerprint
from tdstream.numerics.links import Links

_BUCKETS = 509  # a prime, so that neither consecutive labels nor multiples collide
_FEWEST, _FEWEST_IN_A_LANE = 8, 20
_REWARD_STRIDE = 13
_TRUNCATED, _TERMINATED = 1, 2

_RECORD = record_type(
    label="<i8",
    ended="<i8",  # how that lane's last row ended, if it did
    last_state="<u8",  # the fingerprint of its next_state
    last_move="<f8",  # the squared distance that it covered
    suspects="<i8",  # rows with no reward that start where the episode before them ended
    suspect_state="<u8",
    varied="<i8",  # suspects that start from another state than the suspect before
    leaps="<i8",  # suspects that cover far more distance than the ending before them
    restarts="<i8",  # suspects that lead to the stream's first state
    first_state="<u8",
    cleared="<i8",  # other rows that follow an ending
    rewards="<i8",  # a sample of the remaining rows
    zeros="<i8",  # those among them with no reward
    unpaid_openings="<i8",  # lanes whose very first row has no reward, so that real first steps may have none
)


def new_history() -> Array:
    """One record for each bucket of lanes, and a last one for the whole stream."""
    return np.zeros(_BUCKETS + 1, _RECORD)


@kernel
def find_restarts(
    history: Array, states: Floats, rewards: Floats, next_states: Floats, terminated: Array, durations: Floats,
    links: Links, clock: int, discrete: bool, may_be_autoresets: bool,
) -> tuple[Array, Array]:  # fmt: skip
    """Returns which rows carry on from where a truncation left off, and the rows that are autoresets."""
    count, whole = len(states), history[_BUCKETS]
    resumes, suspects, found = np.zeros(count, np.bool_), np.empty(count, np.int64), 0
    if clock == 0:
        whole.first_state = fingerprint(states, 0)
    for row in _edges(links.starts, links.ends):
        label = links.labels[links.lane[row]]
        lane = history[label % _BUCKETS]
        if links.starts[row] and lane.ended and lane.label == label:
            goes_on = fingerprint(states, row) == lane.last_state
            resumes[row] = goes_on and lane.ended == _TRUNCATED
            is_blank = rewards[row, 0] == 0 and not links.ends[row] and (len(durations) == 0 or durations[row] == 1)
            if goes_on and is_blank and may_be_autoresets:
                leaps = _move(states, next_states, row) > 2 * lane.last_move
                restarts = fingerprint(next_states, row) == whole.first_state
                _note_suspect(whole, lane.last_state, leaps, restarts)
                _note_suspect(lane, lane.last_state, leaps, restarts)
                suspects[found] = row
                found += 1
            else:
                whole.cleared, lane.cleared = whole.cleared + 1, lane.cleared + 1
            lane.ended = 0
        elif links.starts[row] and rewards[row, 0] == 0:
            whole.unpaid_openings, lane.unpaid_openings = whole.unpaid_openings + 1, lane.unpaid_openings + 1
        if links.ends[row]:
            lane.label, lane.ended = label, _TERMINATED if terminated[row] else _TRUNCATED
            lane.last_state, lane.last_move = fingerprint(next_states, row), _move(states, next_states, row)
    for row in range(-clock % _REWARD_STRIDE, count, _REWARD_STRIDE):
        whole.rewards += int(not links.starts[row])
        whole.zeros += int(not links.starts[row] and rewards[row, 0] == 0)
    kept, is_vector = 0, states.shape[1] > 1 and not discrete
    for row in suspects[:found]:
        lane = history[links.labels[links.lane[row]] % _BUCKETS]
        suspects[kept] = row
        kept += int(
            _is_proven(whole, whole, _FEWEST, discrete, is_vector)
            or _is_proven(lane, whole, _FEWEST_IN_A_LANE, discrete, is_vector)
        )
    return resumes, suspects[:kept]


@part
def _edges(starts: Array, ends: Array) -> Array:
    """The rows that start or end a trace."""
    count = 0
    for row in range(len(starts)):
        count += starts[row] | ends[row]
    rows, found, row = np.empty(count + 1, np.uint32), 0, 0
    while found < count:
        rows[unsigned(found)] = row
        found, row = found + int(starts[unsigned(row)] | ends[unsigned(row)]), row + 1
    return rows[:count]


@leaf
def _move(states: Floats, next_states: Floats, row: int) -> float:
    total = 0.0
    for place in range(states.shape[1]):
        total += (next_states[row, place] - states[row, place]) ** 2
    return total


@leaf
def _note_suspect(record: Any, state: int, leaps: bool, restarts: bool) -> None:
    record.restarts += int(restarts)
    record.varied += int(record.suspects > 0 and state != record.suspect_state)
    record.suspects, record.leaps, record.suspect_state = record.suspects + 1, record.leaps + int(leaps), state


@leaf
def _is_proven(record: Any, whole: Any, fewest: int, discrete: bool, is_vector: bool) -> bool:
    """Nearly every ending is followed by a suspect, and something sets the suspects apart.

    Either they lead from many states to the one start, or both their reward and their move are unusual.
    Distance means nothing between discrete states. Between vectors, enough leaps are proof by themselves.
    """
    if record.suspects < fewest or 50 * record.cleared > record.suspects:
        return False
    if record.restarts == record.suspects and record.varied >= fewest:
        return True
    unusual_reward = record.unpaid_openings == 0 and 10 * whole.zeros < whole.rewards
    if 5 * record.leaps >= 4 * record.suspects:
        return bool(unusual_reward or (is_vector and record.suspects >= _FEWEST_IN_A_LANE))
    return bool(unusual_reward and discrete and record.varied > 0)
