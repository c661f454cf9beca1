"""LSTD(λ) on dense features: a scan fills blocks of z and of φ − γφ', and BLAS adds their product to A and b."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tdstream.core.kernels.jit import FAINTEST, Buffers, add_product, kernel, leaf
from tdstream.core.kernels.links import Links
from tdstream.core.kernels.steps import Steps
from tdstream.core.layout import Layout
from tdstream.core.transitions import Array
from tdstream.features.base import Floats


class Blocks(NamedTuple):
    """Rows that wait for their product, by group."""

    traces: Floats  # (G, B, K)
    targets: Floats  # (G, B, K + R): φ − γφ', then the rewards
    filled: Array  # (G,)

    @staticmethod
    def of(layout: Layout) -> Blocks:
        groups, size = layout.groups, layout.unknowns
        rows = 64 if size <= 32 else 256 if size <= 256 else 512
        targets = np.empty((groups, rows, size + layout.signals))
        return Blocks(np.empty((groups, rows, size)), targets, np.zeros(groups, np.int64))


@kernel
def scan_dense(
    table: Floats,
    blocks: Blocks,
    traces: Buffers,
    phi: Floats,
    tails: Floats,
    rewards: Floats,
    links: Links,
    steps: Steps,
    traced: bool,
) -> None:
    size, call = phi.shape[1], np.empty(8, np.int32)
    scratch = np.zeros(size)
    for lane, slot in enumerate(steps.slots):
        if traced and len(traces[slot]) == 0 and not links.ends[links.last[lane]]:
            traces[slot] = np.zeros(size)
        carried = traces[slot] if len(traces[slot]) else scratch
        row = links.first[lane]
        while row >= 0:
            row, group = _fill(table, blocks, carried, phi, tails, rewards, links, steps, row)
            if group >= 0:
                _multiply(table, blocks, group, call)
    for group in range(len(table)):
        _multiply(table, blocks, group, call)


@kernel
def _multiply(table: Floats, blocks: Blocks, group: int, call: Array) -> None:
    if blocks.filled[group]:
        add_product(table[group], 0, 0, blocks.targets[group], blocks.traces[group], blocks.filled[group], call)
        blocks.filled[group] = 0


@leaf
def _fill(
    table: Floats,
    blocks: Blocks,
    carried: Floats,
    phi: Floats,
    tails: Floats,
    rewards: Floats,
    links: Links,
    steps: Steps,
    row: int,
) -> tuple[int, int]:
    """Scan a lane from `row` until it ends or a block is full. Returns the next row, and that block's group or -1."""
    count, size = phi.shape
    while row >= 0:
        group = steps.group[row]
        at = blocks.filled[group]
        keep, gain, discount = steps.keep[row], steps.gain[row], steps.discount[row]
        here, following = phi[row], links.following[row]
        there = phi[following] if following < count else tails[following - count]
        trace, target, mass = blocks.traces[group, at], blocks.targets[group, at], table[group, -1]
        for feature in range(size):
            value = here[feature]
            z = keep * carried[feature] + gain * value
            z = z if abs(z) > FAINTEST else 0.0
            trace[feature], carried[feature] = z, discount * z
            target[feature] = value - discount * there[feature]
            mass[feature] += gain * value * value
        for signal in range(rewards.shape[1]):
            target[np.uint64(size + signal)] = rewards[row, signal]
        blocks.filled[group] = at + 1
        row = links.after[row]
        if at + 1 == blocks.traces.shape[1]:
            return row, np.int64(group)
    return row, -1
