"""Environments whose every step is known."""

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Counts up for `length` steps from 0, then from 100, and so on, always in the same array."""

    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2, start=5)

    def __init__(self, length=2, terminated=True, truncated=False, stride=100, reuses_on_reset=True):
        self.length, self.flags, self.stride = length, (terminated, truncated), stride
        self.position, self.episode, self.reuses_on_reset = np.zeros(1), -1, reuses_on_reset
        self.steps = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.steps and not self.steps[-1][3]:
            self.steps[-1] = (*self.steps[-1][:4], True)  # a reset truncates
        self.episode += 1
        self.position = self.position if self.reuses_on_reset else np.zeros(1)
        self.position[0] = self.stride * self.episode
        return self.position, {}

    def step(self, action):
        assert action in (5, 6)
        self.position += 1
        ended = self.position[0] % 100 == self.length
        terminated, truncated = ended and self.flags[0], ended and self.flags[1]
        self.steps.append(
            (self.position[0] - 1, self.position[0], action - 5, terminated, truncated and not terminated)
        )
        return self.position, 1.0, terminated, truncated, {}
