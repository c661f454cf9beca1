"""Least-squares temporal difference learning, LSTD(λ).

    z = ρ (γλ z + φ)        A += z (φ − γφ')ᵀ        b += z r        A θ = b

Boyan (2002), "Technical update: least-squares temporal difference learning".
"""

from __future__ import annotations

from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.estimators.estimate import Estimate
from tdstream.estimators.model import Model
from tdstream.features.base import Rows
from tdstream.jit import disjoint, kernel, leaf
from tdstream.jit.primitives import Buffers, unsigned
from tdstream.numerics import cores
from tdstream.numerics.audit import audited, has_many_cuts, has_wild_ratios
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.links import Links, continues
from tdstream.numerics.sparse_matrix import QUEUE_LENGTH, Queue, flush, new_queue
from tdstream.numerics.steps import Steps
from tdstream.numerics.sums import Blocks, Sums, add_features_to_column, add_outer, add_shortfall, multiply_block
from tdstream.numerics.traces import FAINTEST, Trace, add_trace, add_visit, decay, load, normalise, stored_size, unload
from tdstream.numerics.vectors import add_features, add_squares, prefetch_beyond, value_at


class LSTD(Model):
    """The values of the policy that made the rows, or with `ratio`, of another.

        model = LSTD(Tabular(5), gamma=1.0, lam=0.5)
        model.learn_many(batch)
        model.estimate().value([0, 2, 4])

    `half_life` is in transitions. `intervals` overrides the memory budget that decides whether they are kept.
    `lanes` is how many trajectories may be open at once.
    """

    algorithm = "lstd"
    takes: ClassVar[tuple[str, ...]] = ("lam", "ridge", "half_life", "intervals", "lanes", "autoresets")
    keeps = Sums
    is_emphatic: ClassVar[bool] = False

    def estimate(self) -> Estimate:
        solution = self._solved()
        fields, background, totals = solution.fields(), solution.background, self._totals[0]
        lam = 1 if self.is_emphatic else self.options.lam  # the emphasis is carried along a lane as a trace is
        is_wild = has_wild_ratios(totals, self.options.gamma * lam)
        if lam and self._sample and (is_wild or has_many_cuts(totals, background)):
            fields = audited(fields, self.features, self._sample.probes, background, totals, lam, is_wild)
        return Estimate(**self._described(fields))

    def _update(self, chunk: Chunk, steps: Steps) -> None:
        sums, traces = self._state, self._lanes.traces
        rows = chunk.rewards, chunk.links, steps
        if self._observed.may_be_a_table:
            sums.note_endings(chunk.phi, chunk.terminated & (steps.gain > 0))
        if len(chunk.column("ratio")):
            add_shortfall(sums.shortfall, chunk.phi, steps.interest, steps.gain)
        if chunk.phi.dense:
            if self.options.lam > 0:
                _open_traces(traces, self.features.count, chunk.links, steps)
            learn = partial(_dense, sums.table, traces, chunk.phi.values, chunk.tails.values, *rows)
            with cores.from_blas(sums.most_parts(len(chunk))) as threads:
                cores.side_by_side(learn, sums.blocks(threads))
        elif self.options.lam == 0:
            _one_step(sums.table, sums.sparse_table(chunk.phi), sums.dense, chunk.phi, chunk.tails, *rows)
        else:
            _sparse(sums.table, sums.sparse_table(chunk.phi), self._trace, traces, chunk.phi, chunk.tails, *rows)

    @cached_property
    def _trace(self) -> Trace:
        return Trace.of(self.features.count, self._layout.whole_traces)


# Dense features: rows of z and of [φ − γφ', r] are gathered in blocks, and BLAS adds their product to [A, b].
# Each thread takes a range of z, and so of the rows of A.


@disjoint
def _dense_row(
    phi: Floats, next_phi: Floats, keep: float, gain: float, discount: float,
    carried: Floats, z: Floats, difference: Floats, mass: Floats,
) -> None:  # fmt: skip
    for k in range(len(phi)):
        trace = keep * carried[k] + gain * phi[k]
        z[k] = trace = trace if abs(trace) > FAINTEST else 0.0
        difference[k] = phi[k] - discount * next_phi[k]
        carried[k] = discount * trace
        mass[k] += gain * phi[k] * phi[k]


@disjoint
def _subtract(phi: Floats, next_phi: Floats, discount: float, difference: Floats) -> None:
    for k in range(len(phi)):
        difference[k] = phi[k] - discount * next_phi[k]


@leaf
def _dense_lane(
    table: Floats, blocks: Blocks, carried: Floats, phi: Floats, tails: Floats, rewards: Floats,
    links: Links, steps: Steps, row: int,
) -> None:  # fmt: skip
    count, size = phi.shape
    while row >= 0:
        t = unsigned(row)
        group, following = steps.group[t], unsigned(links.following[t])
        next_phi = phi[following] if following < count else tails[following - count]
        prefetch_beyond(next_phi)
        place = unsigned(blocks.filled[group])
        z, right = blocks.left[group, place], blocks.right[group, place]
        here, keep, gain, discount = phi[t], steps.keep[t], steps.gain[t], steps.discount[t]
        if len(z) == size:
            _dense_row(here, next_phi, keep, gain, discount, carried, z, right, table[group, -1])
        else:
            low, high, mass = blocks.start, blocks.start + len(z), table[group, -1]
            _subtract(here[:low], next_phi, discount, right)
            _dense_row(here[low:high], next_phi[low:], keep, gain, discount, carried[low:], z, right[low:], mass[low:])
            _subtract(here[high:], next_phi[high:], discount, right[high:])
        for signal in range(rewards.shape[1]):
            right[unsigned(size + signal)] = rewards[t, signal]
        blocks.filled[group] = place + 1
        if place + 1 == blocks.left.shape[1]:
            multiply_block(table, blocks, int(group))
        row = links.after[t]


@kernel
def _open_traces(traces: Buffers, size: int, links: Links, steps: Steps) -> None:
    for lane, slot in enumerate(steps.slots):
        if len(traces[slot]) == 0 and not links.ends[links.last[lane]]:
            traces[slot] = np.zeros(size)


@kernel
def _dense(
    table: Floats, traces: Buffers, phi: Floats, tails: Floats, rewards: Floats, links: Links, steps: Steps,
    blocks: Blocks,
) -> None:  # fmt: skip
    scratch = np.zeros(phi.shape[1])
    for lane, slot in enumerate(steps.slots):
        carried = traces[slot] if len(traces[slot]) else scratch
        _dense_lane(table, blocks, carried, phi, tails, rewards, links, steps, links.first[lane])
    for group in range(len(table)):
        if blocks.filled[group]:
            multiply_block(table, blocks, group)


# Sparse features at λ = 0: z is φ, and A += φ (φ − γφ')ᵀ one column at a time.


@leaf
def _one_step_rows(
    table: Floats, queue: Queue, phi: Rows, tails: Rows, rewards: Floats, links: Links, steps: Steps, row: int
) -> int:
    """Goes on until enough additions wait, and returns the next row."""
    count, signals = rewards.shape
    while row < count and queue.length[0] < QUEUE_LENGTH:
        t = unsigned(row)
        group, gain, following = steps.group[t], steps.gain[t], unsigned(links.following[t])
        next_phi, u = (phi, following) if following < count else (tails, unsigned(following - count))
        for place in range(phi.indices.shape[1]):
            here, there = phi.indices[t, place], next_phi.indices[u, place]
            plus, minus = gain * value_at(phi, t, place), gain * steps.discount[t] * value_at(next_phi, u, place)
            if here != there and minus != 0:  # a tile that stays adds to its column once
                add_features_to_column(table, queue, group, there, -minus, phi, t, 0)
            add_features_to_column(table, queue, group, here, plus - minus if here == there else plus, phi, t, 0)
        for signal in range(signals):
            add_features(table[group, table.shape[1] - 1 - signals + signal], gain * rewards[t, signal], phi, t)
        add_squares(table[group, -1], gain, phi, t)
        row += 1
    return row


@kernel
def _one_step(
    table: Floats, sparse: Buffers, dense: bool, phi: Rows, tails: Rows, rewards: Floats, links: Links, steps: Steps
) -> None:
    queue, row = new_queue(0 if dense else QUEUE_LENGTH + 2 * phi.indices.shape[1] ** 2), 0
    while row < len(rewards):
        row = _one_step_rows(table, queue, phi, tails, rewards, links, steps, row)
        flush(sparse, queue)


# Sparse features with a trace. Summed by parts, A = Σ (z_t − γ z_{t−1}) φ_tᵀ, less γ z φ'ᵀ wherever a run of rows ends.
# A row then adds to the columns of φ alone; and at λ = 1 it adds just φ φᵀ, however long the trace.


@leaf
def _sparse_rows(
    table: Floats, queue: Queue, z: Trace, no_weights: Floats, phi: Rows, tails: Rows, rewards: Floats,
    links: Links, steps: Steps, row: int, joined: bool,
) -> tuple[int, bool]:  # fmt: skip
    """Follows a lane until enough additions wait. `joined` says that the last row's −γ z φ'ᵀ is still to be added."""
    count, signals = rewards.shape
    while row >= 0 and queue.length[0] < QUEUE_LENGTH:
        t = unsigned(row)
        group, keep, gain, discount = steps.group[t], steps.keep[t], steps.gain[t], steps.discount[t]
        add_outer(table, queue, group, keep - joined, z, phi, t)
        for place in range(phi.indices.shape[1]):
            add_features_to_column(
                table, queue, group, phi.indices[t, place], gain * value_at(phi, t, place), phi, t, 0
            )
        decay(z, no_weights, keep)
        if len(z.features) and z.head[0].scale != 1:  # what has faded must add no entries
            normalise(z, no_weights)
        add_visit(z, no_weights, gain, phi, t)
        for signal in range(signals):
            add_trace(table[group, table.shape[1] - 1 - signals + signal], rewards[t, signal], z)
        add_squares(table[group, -1], gain, phi, t)
        following = unsigned(links.following[t])
        joined = continues(links, t) and steps.group[following] == group
        if not joined:
            next_phi, u = (phi, following) if following < count else (tails, unsigned(following - count))
            add_outer(table, queue, group, -discount, z, next_phi, u)
        decay(z, no_weights, discount)
        row = links.after[t]
    return row, joined


@kernel
def _sparse(
    table: Floats, sparse: Buffers, z: Trace, traces: Buffers, phi: Rows, tails: Rows, rewards: Floats,
    links: Links, steps: Steps,
) -> None:  # fmt: skip
    active, longest, no_weights = phi.indices.shape[1], 0, np.empty((0, 0))
    for slot in steps.slots:
        longest = max(longest, len(traces[slot]))
    most_a_row = active * (2 * min(len(z.features), longest + phi.indices.size) + active)
    queue = new_queue(QUEUE_LENGTH + most_a_row if len(z.features) else 0)
    for lane, slot in enumerate(steps.slots):
        load(z, traces[slot])
        row, joined = links.first[lane], False
        while row >= 0:
            row, joined = _sparse_rows(table, queue, z, no_weights, phi, tails, rewards, links, steps, row, joined)
            if queue.length[0] >= QUEUE_LENGTH:
                flush(sparse, queue)
        normalise(z, no_weights)
        if len(traces[slot]) != stored_size(z):
            traces[slot] = np.empty(stored_size(z))
        unload(z, traces[slot])
    flush(sparse, queue)
