"""The sample laid out for trying many models quickly: trajectories in order, in folds that are held out in turn."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats, as_table
from tdstream.data.transitions import Transitions
from tdstream.features.automatic import Basis
from tdstream.jit import kernel
from tdstream.jit.tiers import tiers

FOLDS = 8
_PIECES = 64  # a longer trajectory than this share of the rows is cut, so that the folds come out even
_BLOCK_ROWS = 1024
_SPREAD_OF_SIZE = 0.6  # the standard deviation of |x|, for a standard normal x
_STEPS_A_ROW = 300  # that the interpreter would take over a whole search
_FEW_NEW = 0.25  # of the features: with more, it is quicker to make all their sums afresh
_MOST_CUTS = 0.2  # of the rows. A real log has gaps, but with more than this its order is in doubt


class Block(NamedTuple):
    """Successive rows of one fold."""

    fold: int
    rows: slice
    states: Array  # theirs, and then the others that they lead to
    following: Array  # for each row, a place in `states`


class Folds:
    """For n rows. `states` has their states, and then those next states that no row starts from."""

    def __init__(self, batch: Transitions, gamma: float, actions: int | None, most_rows: int) -> None:
        order = _in_folds(batch)[:most_rows]
        states, next_states = as_table(batch.state), as_table(batch.next_state)
        batch = batch.replace(state=np.arange(len(batch)), next_state=np.arange(len(batch)))[order]  # states are large
        self.rows = count = len(batch)
        tiers.expect(count * (actions or 1) * _STEPS_A_ROW)
        self.slices = [slice(*ends) for ends in pairwise(np.linspace(0, count, FOLDS + 1).astype(int))]
        self.parts = [slice(*ends) for ends in pairwise(np.linspace(0, count, 4 * FOLDS + 1).astype(int))]
        lanes = batch.filled("trajectory")
        should_go_on = ~(batch.terminated | batch.filled("truncated"))
        should_go_on &= np.append(lanes[1:] == lanes[:-1], False)
        self.goes_on = should_go_on & _are_joined(states, next_states, order)
        self.is_in_order = self.goes_on.any() and (should_go_on & ~self.goes_on).sum() <= _PIECES + _MOST_CUTS * count
        self.goes_on[[part.stop - 1 for part in self.slices]] = False
        tails = np.flatnonzero(~self.goes_on & ~batch.terminated)
        self.states, self.following = np.empty((count + len(tails), states.shape[1])), np.arange(count) + self.goes_on
        states.take(order, axis=0, out=self.states[:count], mode="clip")  # any other mode would copy
        next_states.take(order[tails], axis=0, out=self.states[count:], mode="clip")
        self.following[tails] = count + np.arange(len(tails))
        self.fold = np.repeat(np.arange(FOLDS), [part.stop - part.start for part in self.slices])
        self.fold = np.append(self.fold, self.fold[tails])
        self._blocks = list(self._cut_into_blocks())
        self.discount = gamma ** batch.filled("duration").astype(float) * ~batch.terminated
        self.ratio = np.ones(count) if actions else batch.filled("ratio").astype(float)
        self.weight = batch.filled("weight").astype(float)
        self.horizon = min(count / max((1 - self.discount).sum(), 1), 1e4)
        self.cut_share = len(tails) / (len(tails) + count / self.horizon)  # of the returns
        self.rewards = self._standardised(as_table(batch.reward))
        self.paid = as_table(batch.reward)
        self.plain_rewards = self.paid / np.where(self.scale > 0, self.scale, np.inf)
        self.taken = batch.action if actions else None
        self.actions, self.shares = actions or 1, np.ones((len(self.states), 1))
        if actions:  # the values are those of the logged behaviour, which takes the typical action after a tail
            taken = np.eye(actions)[batch.action]
            self.shares = np.vstack([taken, np.tile(taken.mean(axis=0), (len(tails), 1))])

    def _cut_into_blocks(self) -> Iterator[Block]:
        for fold, part in enumerate(self.slices):
            for start in range(part.start, part.stop, _BLOCK_ROWS):
                rows = slice(start, min(start + _BLOCK_ROWS, part.stop))
                own, following = np.arange(rows.start, rows.stop), self.following[rows]
                states = np.append(own, np.sort(following[following >= rows.stop]))
                yield Block(fold, rows, states, np.searchsorted(states, following))

    def _standardised(self, rewards: Floats) -> Floats:
        """Values lose the best constant, and each signal comes to count the same."""
        leaving, size = 1 - self.discount, np.abs(rewards).max(axis=0)
        rewards = rewards - np.outer(
            leaving, self.weight @ rewards / max(self.weight @ leaving, 1e-300) * leaving.any()
        )
        self.scale = np.sqrt(np.square(rewards).mean(axis=0))
        self.scale[self.scale < 1e-12 * size] = 0  # rounding is all that is left
        return np.asarray(rewards / np.where(self.scale > 0, self.scale, 1))

    def features(self, basis: Basis, x: Floats, states: Array, out: Floats | None = None) -> Floats:
        """φ(s, a) of some `states`, which is φ(s) in the action's block. `x` has the inputs of all."""
        phi = basis(x.take(states, axis=0), out)
        return phi if self.actions == 1 else (self.shares[states, :, None] * phi[:, None]).reshape(len(phi), -1)

    def blocks(self, basis: Basis, x: Floats) -> Iterator[tuple[Block, Floats]]:
        """Each with its features, which last until the next. Making them anew costs less than holding them all."""
        memory = np.empty((2 * _BLOCK_ROWS, basis.count))
        for block in self._blocks:
            yield block, self.features(basis, x, block.states, memory[: len(block.states)])

    def sums(self, basis: Basis, x: Floats, lam: float, known: tuple[Basis, Floats] | None = None) -> Floats:
        """(folds, K, K + R): LSTD's A and b side by side. Those of a `known` basis serve for the features in both."""
        size, signals = basis.count * self.actions, self.rewards.shape[1]
        sums, new = np.zeros((FOLDS, size, size + signals)), np.arange(size)
        if known:
            places = np.tile(known[0].places_of(basis), self.actions)
            if len(lacking := np.flatnonzero(places < 0)) < _FEW_NEW * size:
                places += known[0].count * (np.arange(size) // basis.count)
                sums, new = known[1][np.ix_(np.arange(FOLDS), places, np.r_[places, -signals:0])], lacking
                sums[:, new] = sums[:, :, new] = 0
        carried, traces, right = np.zeros(size), np.empty((_BLOCK_ROWS, size)), np.empty((_BLOCK_ROWS, size + signals))
        factors = np.array([self.ratio * self.weight, self.ratio, self.discount, lam * self.discount * self.goes_on])
        for block, phi in self.blocks(basis, x) if len(new) else ():
            z, differences = traces[: len(block.following)], right[: len(block.following)]
            _fill(phi, block.following, factors, self.rewards, block.rows.start, carried, z, differences)
            if len(new) == size:
                sums[block.fold] += z.T @ differences
            else:
                columns = z.T @ differences[:, new]
                columns[new] = 0  # the rows have these
                sums[block.fold][:, new] += columns
                sums[block.fold][new] += z[:, new].T @ differences
        return sums

    def moments(self, x: Floats, y: Floats) -> Floats:
        """(parts, 2, inputs, R): sums of the rows' centred `y` times each input, and times its size."""
        y = y - y.mean(axis=0)
        return np.array([[x[rows].T @ y[rows], np.abs(x[rows]).T @ y[rows] / _SPREAD_OF_SIZE] for rows in self.parts])

    def errors(self, values: Floats, lam: float) -> Floats:
        """(n, C, R): λ-returns that bootstrap from each of C sets of values, less those values."""
        errors, keep = np.empty((self.rows, *values.shape[1:])), lam * self.discount * self.goes_on
        _errors(np.ascontiguousarray(values), self.following, self.rewards, self.discount, self.ratio, keep, errors)
        return errors


def _are_joined(states: Floats, next_states: Floats, order: Array) -> Array:
    """Whether each of the rows in `order` leads to the state of the one after it."""
    parts = (np.array_split(each, 1 + len(order) // _BLOCK_ROWS) for each in (order, np.roll(order, -1)))
    bits, next_bits = states.view(np.int64), next_states.view(np.int64)
    return np.concatenate([(next_bits[rows] == bits[after]).all(axis=1) for rows, after in zip(*parts, strict=True)])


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
        gain, ratio, discount, keep = factors[0, row], factors[1, row], factors[2, row], factors[3, row]
        own, ahead, z, difference = phi[place], phi[following[place]], traces[place], right[place]
        for k in range(size):
            z[k] = ratio * carried[k] + gain * own[k]
        for k in range(size):
            carried[k] = keep * z[k] if abs(z[k]) > 1e-15 else 0.0
        for k in range(size):
            difference[k] = own[k] - discount * ahead[k]
        for signal in range(rewards.shape[1]):
            difference[size + signal] = rewards[row, signal]


@kernel
def _errors(
    values: Floats, following: Array, rewards: Floats, discount: Floats, ratio: Floats, keep: Floats, errors: Floats
) -> None:
    for row in range(len(errors) - 1, -1, -1):
        for signal in range(errors.shape[2]):
            for each in range(errors.shape[1]):
                target = rewards[row, signal] + discount[row] * values[following[row], each, signal]
                later = keep[row] * errors[row + 1, each, signal] if keep[row] else 0.0
                errors[row, each, signal] = ratio[row] * (target - values[row, each, signal] + later)
