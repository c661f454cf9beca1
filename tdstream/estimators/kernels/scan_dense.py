"""LSTD(λ) on dense features: a scan fills blocks of z and of φ − γφ', and BLAS adds their product to A and b."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.kernels.blas import add_product, new_call
from tdstream.estimators.kernels.jit import (
    FAINTEST,
    ZERO,
    Buffers,
    aligned_zeros,
    disjoint,
    kernel,
    leaf,
    signed,
    unsigned,
)
from tdstream.estimators.kernels.links import Links
from tdstream.estimators.kernels.prefetch import prefetch_beyond
from tdstream.estimators.kernels.steps import Steps
from tdstream.estimators.layout import Layout


class Blocks(NamedTuple):
    """Rows that wait for their product, by group."""

    traces: Floats  # (G, B, K)
    targets: Floats  # (G, B, K + R): φ − γφ', then the rewards
    filled: Array  # (G,)
    call: Array

    @staticmethod
    def of(layout: Layout) -> Blocks:
        groups, size = layout.groups, layout.unknowns
        rows = 128 if size <= 256 else 512
        targets = aligned_zeros(groups, rows, size + layout.signals)
        return Blocks(aligned_zeros(groups, rows, size), targets, np.zeros(groups, np.int64), new_call())


@kernel
def scan_dense(
    table: Floats, blocks: Blocks, traces: Buffers, phi: Floats, tails: Floats, rewards: Floats,
    links: Links, steps: Steps, traced: bool,
) -> None:  # fmt: skip
    scratch = np.zeros(phi.shape[1])
    for lane, slot in enumerate(steps.slots):
        if traced and len(traces[slot]) == 0 and not links.ends[links.last[lane]]:
            traces[slot] = np.zeros(phi.shape[1])
        carried = traces[slot] if len(traces[slot]) else scratch
        _scan(table, blocks, carried, phi, tails, rewards, links, steps, lane)
    for group in range(len(table)):
        _multiply(table, blocks, group)


@leaf
def _scan(
    table: Floats, blocks: Blocks, carried: Floats, phi: Floats, tails: Floats, rewards: Floats,
    links: Links, steps: Steps, lane: int,
) -> None:  # fmt: skip
    count, size = phi.shape
    row = links.first[lane]
    while row >= 0:
        at = unsigned(row)
        group, following = steps.group[at], unsigned(links.following[at])
        place = unsigned(blocks.filled[group])
        there = phi[following] if following < count else tails[following - count]
        prefetch_beyond(there)
        target = blocks.targets[group, place]
        factors = steps.keep[at], steps.gain[at], steps.discount[at]
        _step(phi[at], there, *factors, carried, blocks.traces[group, place], target, table[group, -1])
        for signal in range(rewards.shape[1]):
            target[np.uint64(size + signal)] = rewards[at, signal]
        blocks.filled[group] = place + 1
        if place + 1 == blocks.traces.shape[1]:
            _multiply(table, blocks, signed(group))
        row = links.after[at]


@disjoint
def _step(
    here: Floats, there: Floats, keep: float, gain: float, discount: float,
    carried: Floats, trace: Floats, target: Floats, mass: Floats,
) -> None:  # fmt: skip
    for feature in range(len(here)):
        weighted = gain * here[feature]
        z = keep * carried[feature] + weighted
        z = z if abs(z) > FAINTEST else 0.0
        trace[feature], carried[feature] = z, discount * z
        target[feature] = here[feature] - discount * there[feature]
        mass[feature] += weighted * here[feature]


@leaf
def _multiply(table: Floats, blocks: Blocks, group: int) -> None:
    count = blocks.filled[group]
    if count:
        add_product(table[group], ZERO, ZERO, blocks.targets[group], blocks.traces[group], count, blocks.call)
        blocks.filled[group] = 0
