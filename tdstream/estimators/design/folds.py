"""The sample laid out for trying many models quickly: trajectories in order, in folds that are held out in turn."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from tdstream.data.numbers import Array, Floats, as_table
from tdstream.data.transitions import Transitions
from tdstream.jit import kernel
from tdstream.jit.tiers import tiers

FOLDS = 8
_PIECES = 64  # a longer trajectory than this share of the rows is cut, so that the folds come out even
_BLOCK_ROWS = 512
_STEPS_A_ROW = 300  # that the interpreter would take over a whole search
_MOST_CUTS = 0.2  # of the rows. A real log has gaps, but with more than this its order is in doubt


class Folds:
    """For n rows. `states` has their states, and then those next states that no row starts from."""

    def __init__(self, batch: Transitions, gamma: float, actions: int | None, most_rows: int) -> None:
        batch = batch[_in_folds(batch)[:most_rows]]
        self.rows = count = len(batch)
        tiers.expect(count * (actions or 1) * _STEPS_A_ROW)
        self.slices = [slice(*ends) for ends in pairwise(np.linspace(0, count, FOLDS + 1).astype(int))]
        self.parts = [slice(*ends) for ends in pairwise(np.linspace(0, count, 4 * FOLDS + 1).astype(int))]
        states, next_states = as_table(batch.state), as_table(batch.next_state)
        lanes = batch.filled("trajectory")
        should_go_on = ~(batch.terminated | batch.filled("truncated"))
        should_go_on &= np.append(lanes[1:] == lanes[:-1], False)
        self.goes_on = should_go_on & (next_states.view(np.int64) == np.roll(states, -1, 0).view(np.int64)).all(axis=1)
        self.is_in_order = self.goes_on.any() and (should_go_on & ~self.goes_on).sum() <= _PIECES + _MOST_CUTS * count
        self.goes_on[[part.stop - 1 for part in self.slices]] = False
        tails = np.flatnonzero(~self.goes_on & ~batch.terminated)
        self.states, self.following = np.vstack([states, next_states[tails]]), np.arange(count) + self.goes_on
        self.following[tails] = count + np.arange(len(tails))
        self.fold = np.repeat(np.arange(FOLDS), [part.stop - part.start for part in self.slices])
        self.fold = np.append(self.fold, self.fold[tails])
        self.discount = gamma ** batch.filled("duration").astype(float) * ~batch.terminated
        self.ratio = np.ones(count) if actions else batch.filled("ratio").astype(float)
        self.weight = batch.filled("weight").astype(float)
        self.horizon = min(count / max((1 - self.discount).sum(), 1), 1e4)
        self.rewards = self._standardised(as_table(batch.reward))
        self.actions, self.shares = actions or 1, np.ones((len(self.states), 1))
        if actions:  # the values are those of the logged behaviour, which takes the typical action after a tail
            taken = np.eye(actions)[batch.action]
            self.shares = np.vstack([taken, np.tile(taken.mean(axis=0), (len(tails), 1))])

    def _standardised(self, rewards: Floats) -> Floats:
        """Values lose the best constant, and each signal comes to count the same."""
        leaving, size = 1 - self.discount, np.abs(rewards).max(axis=0)
        rewards = rewards - np.outer(
            leaving, self.weight @ rewards / max(self.weight @ leaving, 1e-300) * leaving.any()
        )
        self.scale = np.sqrt(np.square(rewards).mean(axis=0))
        self.scale[self.scale < 1e-12 * size] = 0  # rounding is all that is left
        return np.asarray(rewards / np.where(self.scale > 0, self.scale, 1))

    def by_action(self, phi: Floats) -> Floats:
        """φ(s, a), which is φ(s) in the action's block."""
        return phi if self.actions == 1 else (self.shares[:, :, None] * phi[:, None]).reshape(len(phi), -1)

    def sums(self, phi: Floats, lam: float) -> Floats:
        """(folds, K, K + R): LSTD's A and b side by side."""
        size, width = phi.shape[1], phi.shape[1] + self.rewards.shape[1]
        sums, carried = np.zeros((FOLDS, size, width)), np.zeros(size)
        traces, right = np.empty((_BLOCK_ROWS, size)), np.empty((_BLOCK_ROWS, width))
        factors = np.column_stack(
            [self.ratio * self.weight, self.ratio, self.discount, lam * self.discount * self.goes_on]
        )
        for total, part in zip(sums, self.slices, strict=True):
            for start in range(part.start, part.stop, _BLOCK_ROWS):
                count = min(_BLOCK_ROWS, part.stop - start)
                _fill(phi, self.following, factors, self.rewards, start, carried, traces[:count], right[:count])
                total += traces[:count].T @ right[:count]
        return sums

    def errors(self, values: Floats, lam: float) -> Floats:
        """(n, C, R): λ-returns that bootstrap from each of C sets of values, less those values."""
        errors = self.rewards[:, None] + self.discount[:, None, None] * values[self.following] - values[: self.rows]
        _accumulate(errors.reshape(self.rows, -1), self.ratio, lam * self.discount * self.goes_on)
        return np.asarray(errors)


def _in_folds(batch: Transitions) -> Array:
    """An order in which short trajectories stay whole, and long ones are in shuffled pieces."""
    count, lanes = len(batch), batch.filled("trajectory")
    order = np.argsort(lanes, kind="stable")
    _, first, lane = np.unique(lanes[order], return_index=True, return_inverse=True)
    piece = np.cumsum((np.arange(count) - first[lane]) % -(-count // _PIECES) == 0) - 1
    return np.asarray(order[np.argsort(np.random.default_rng(0).permutation(piece[-1] + 1)[piece], kind="stable")])


@kernel
def _fill(
    phi: Floats, following: Array, factors: Floats, rewards: Floats, start: int, carried: Floats, traces: Floats,
    right: Floats,
) -> None:  # fmt: skip
    """Rows of z and of [φ − γφ', r]."""
    size = phi.shape[1]
    for place in range(len(traces)):
        row = start + place
        gain, ratio, discount, keep = factors[row, 0], factors[row, 1], factors[row, 2], factors[row, 3]
        own, ahead, z, difference = phi[row], phi[following[row]], traces[place], right[place]
        for k in range(size):
            z[k] = ratio * carried[k] + gain * own[k]
        for k in range(size):
            carried[k] = keep * z[k] if abs(z[k]) > 1e-15 else 0
        for k in range(size):
            difference[k] = own[k] - discount * ahead[k]
        for signal in range(rewards.shape[1]):
            difference[size + signal] = rewards[row, signal]


@kernel
def _accumulate(errors: Floats, ratio: Floats, keep: Floats) -> None:
    for row in range(len(errors) - 1, -1, -1):
        for column in range(errors.shape[1]):
            later = keep[row] * errors[row + 1, column] if keep[row] else 0.0
            errors[row, column] = ratio[row] * (errors[row, column] + later)
