"""Least-squares action values, LSTDQ.

    A += φ(s, a) (φ(s, a) − γ Σ π(a'|s') φ(s', a'))ᵀ        b += φ(s, a) r        A θ = b

φ(s, a) is φ(s) in the a-th block of the weights. It is never built: a row adds to the blocks of A that it touches.
Lagoudakis and Parr (2003), "Least-squares policy iteration".
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.data.schema import Schema
from tdstream.estimators.estimate import Policy
from tdstream.estimators.model import Model
from tdstream.features import Features
from tdstream.features.base import Rows
from tdstream.jit import kernel
from tdstream.jit.primitives import Buffers, add_product, copy_row
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.sparse_matrix import QUEUE_LENGTH, flush, new_queue
from tdstream.numerics.steps import Steps
from tdstream.numerics.sums import Sums, add_features_to_column
from tdstream.numerics.vectors import add_features, add_squares, value_at

_BLOCK_ROWS = 256


class LSTDQ(Model):
    """The action values of `policy`, from samples that any behaviour collected.

        model = LSTDQ(Tabular(4), actions=2, gamma=0.9, policy=[1, 1, 0, 0])

    `policy` is a table or a function that gives each state an action or a row of probabilities, or a `Policy` whose
    greedy actions to take. A function is given a batch of states.
    """

    algorithm = "lstdq"
    takes = ("policy", "ridge", "half_life", "intervals", "autoresets")
    keeps = Sums
    learns_actions = True
    uses_ratios = False  # the action is given, so how it was chosen does not matter

    def __init__(
        self,
        features: Features,
        actions: int,
        gamma: float,
        policy: Any,
        *,
        schema: Schema | None = None,
        **options: Any,
    ) -> None:
        self._start(features, schema, actions, options | {"gamma": gamma, "policy": policy})

    def estimate(self) -> Policy:
        return Policy(target=self.options.policy, **self._described(self._solved().fields()))

    def _update(self, chunk: Chunk, steps: Steps) -> None:
        add_following(self._state, add_taken(self._state, self.features.count, chunk, steps), *chunk.next_actions)


class Samples(NamedTuple):
    """What is needed to add a chunk's next states to A, for any policy."""

    size: int  # features in a block
    phi: Rows
    next_phi: Rows
    group: Array
    action: Array
    band: Array  # numbers the pairs of a group and an action
    pull: Floats  # −γ, times the row's weight; 0 after a termination


def add_taken(sums: Sums, size: int, chunk: Chunk, steps: Steps) -> Samples:
    """A += φ(s, a) φ(s, a)ᵀ and b += φ(s, a) r, which need no policy."""
    action = np.array(chunk.batch.action, np.int64)
    band = steps.group.astype(np.int64) * (sums.table.shape[2] // size) + action
    samples = Samples(size, chunk.phi, chunk.next_phi(), steps.group, action, band, -steps.discount * steps.gain)
    sums.note_endings(chunk.phi, chunk.terminated, action * size)
    _add_rewards(sums.table, samples, chunk.rewards, steps.gain)
    _add_pairs(sums, samples, chunk.phi, np.arange(len(chunk)), action, steps.gain)
    return samples


def add_following(sums: Sums, samples: Samples, rows: Array, next_actions: Array, shares: Any) -> None:
    """A −= share · γ φ(s, a) φ(s', a')ᵀ, for each of `rows`."""
    _add_pairs(sums, samples, samples.next_phi, rows, next_actions, samples.pull[rows] * shares)


def _add_pairs(sums: Sums, samples: Samples, right: Rows, rows: Array, others: Array, weights: Floats) -> None:
    """For the k-th of `rows`: A[its action's block, block others[k]] += weights[k] · φ rightᵀ."""
    if not right.dense:
        pairs = np.ascontiguousarray(rows), np.ascontiguousarray(others), weights
        _add_sparse_pairs(sums.table, sums.sparse_table(right), sums.dense, samples, right, *pairs)
        return
    actions = sums.table.shape[2] // samples.size
    block = samples.band[rows] * actions + others
    order = np.argsort(block.astype(np.min_scalar_type(len(sums.table) * actions**2)), kind="stable")
    _add_dense_pairs(sums.table, samples, right.values, np.ascontiguousarray(rows), weights, block, order)


@kernel
def _add_rewards(table: Floats, samples: Samples, rewards: Floats, gain: Floats) -> None:
    first = table.shape[1] - 1 - rewards.shape[1]
    for t in range(len(rewards)):
        sums, start = table[samples.group[t]], samples.action[t] * samples.size
        for signal in range(rewards.shape[1]):
            if rewards[t, signal] != 0:
                add_features(sums[first + signal, start:], gain[t] * rewards[t, signal], samples.phi, t)
        add_squares(sums[-1, start:], gain[t], samples.phi, t)


@kernel
def _add_dense_pairs(
    table: Floats, samples: Samples, right: Floats, rows: Array, weights: Floats, block: Array, order: Array
) -> None:
    """In that `order`, rows of one `block` of one group's A come together, so that BLAS can add them."""
    size, phi, filled = samples.size, samples.phi.values, 0
    lefts, rights = np.empty((_BLOCK_ROWS, size)), np.empty((_BLOCK_ROWS, size))
    for place, k in enumerate(order):
        t = rows[k]
        copy_row(lefts, filled, phi, t, weights[k])
        copy_row(rights, filled, right, t)
        filled += 1
        if filled == _BLOCK_ROWS or place + 1 == len(order) or block[order[place + 1]] != block[k]:
            column = block[k] * size % table.shape[2]
            add_product(table[samples.group[t]], column, samples.action[t] * size, rights, lefts, filled)
            filled = 0


@kernel
def _add_sparse_pairs(
    table: Floats,
    sparse: Buffers,
    dense: bool,
    samples: Samples,
    right: Rows,
    rows: Array,
    others: Array,
    weights: Floats,
) -> None:
    size, active = samples.size, right.indices.shape[1]
    queue = new_queue(0 if dense else QUEUE_LENGTH + active**2)
    for k, t in enumerate(rows):
        for place in range(active):
            column, factor = others[k] * size + right.indices[t, place], weights[k] * value_at(right, t, place)
            add_features_to_column(
                table, queue, samples.group[t], column, factor, samples.phi, t, samples.action[t] * size
            )
        if queue.length[0] >= QUEUE_LENGTH:
            flush(sparse, queue)
    flush(sparse, queue)
