"""The published finite problems. States are numbered from 0."""

import numpy as np

from tdstream.data.transitions import Transitions
from tdstream.errors import SpecError
from tdstream.sim.finite import FiniteProblem


def random_walk(states: int = 5) -> FiniteProblem:
    """From the middle, one step left or right. The right exit pays 1, so V(s) = (s + 1) / (states + 1)."""
    return _walk(states, jump=1, left_reward=0.0)


def long_walk(states: int = 1000) -> FiniteProblem:
    """Sutton and Barto's 1000-state walk: jumps of 1 to 100 either way, and exits that pay −1 and +1."""
    return _walk(states, jump=100, left_reward=-1.0)


def _walk(states: int, jump: int, left_reward: float) -> FiniteProblem:
    _need(states, 1)
    landing = np.arange(states)[:, None] + np.r_[-jump:0, 1 : jump + 1]
    left, right = landing < 0, landing >= states
    reward = np.where(left, left_reward, right)
    return FiniteProblem(landing.clip(0, states - 1), reward, left | right, starts=(states - 1) // 2, gamma=1.0)


def boyan_chain(states: int = 13) -> FiniteProblem:
    """From the top, one or two steps down for −3; from state 1, to the end at state 0 for −2. V(s) = −2s."""
    _need(states, 2)
    state = np.arange(states)[:, None]
    landing = np.maximum(state - [1, 2], 0)
    reward = np.select([state >= 2, state == 1], [-3.0, -2.0])
    return FiniteProblem(landing, reward, landing == 0, starts=states - 1, gamma=1.0)


def endless_chain(states: int = 10) -> FiniteProblem:
    """A ring with no ending: forward with 0.6, stay with 0.2, back with 0.2. Landing on 0 pays 1, and γ = 0.9."""
    _need(states, 1)
    state = np.arange(states)
    landing = (state[:, None] + [1, 1, 1, 0, -1]) % states
    return FiniteProblem(landing, landing == 0, False, starts=state, gamma=0.9)


def chain_walk(states: int = 4) -> FiniteProblem:
    """Lagoudakis and Parr's chain. Left (0) and right (1) succeed with 0.9, the ends hold, and γ = 0.9.

    The reward is that of the state left: 1 in the two middle states of four, and at the two ends of any other size.
    """
    _need(states, 2)
    state = np.arange(states)[:, None, None]
    moves = np.outer([-1, 1], [1] * 9 + [-1])
    reward = np.isin(state, [1, 2] if states == 4 else [0, states - 1])
    return FiniteProblem((state + moves).clip(0, states - 1), reward, False, starts=state.ravel(), gamma=0.9)


class BairdStar(FiniteProblem):
    """Baird's counterexample, on which off-policy TD(0) diverges though every value is 0.

    The behaviour goes to any of the seven states, and the target policy always to the last. Rows hold the states'
    eight features, for `Identity(8)`, and the importance ratio. `initial` has the customary first weights.
    """

    def __init__(self) -> None:
        super().__init__(np.tile(np.arange(7), (7, 1)), 0.0, False, starts=np.arange(7), gamma=0.99)
        self.features = np.column_stack([np.diag([2.0] * 6 + [1.0]), [1.0] * 6 + [2.0]])
        self.initial = np.array([1.0] * 6 + [10.0, 1.0])

    def observed(self, batch: Transitions) -> Transitions:
        return batch.replace(
            state=self.features[batch.state],
            next_state=self.features[batch.next_state],
            ratio=7.0 * (batch.next_state == 6),
        )


def _need(states: int, least: int) -> None:
    if states < least:
        raise SpecError(f"this problem needs {least} or more states, not {states}")
