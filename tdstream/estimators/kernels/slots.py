"""The containers behind open lanes. Called from Python, each of their methods would be compiled in every process."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import int64
from numba.typed import Dict

from tdstream.data.numbers import Array
from tdstream.estimators.kernels.jit import Buffers, kernel
from tdstream.estimators.kernels.steps import close_slot


@kernel
def new_index() -> Any:
    return Dict.empty(int64, int64)


@kernel
def count_open(slot_of: Any) -> int:
    return len(slot_of)


@kernel
def extend_traces(traces: Buffers, length: int) -> None:
    nothing = np.empty(0)
    while len(traces) < length:
        traces.append(nothing)


@kernel
def close_slots(lanes: Array, slot_of: Any, traces: Buffers, slots: Array) -> None:
    for slot in slots:
        close_slot(lanes, slot_of, traces, slot)


@kernel
def gather_traces(traces: Buffers, slots: Array) -> tuple[Array, Array]:
    lengths, total = np.empty(len(slots), np.int64), 0
    for index, slot in enumerate(slots):
        lengths[index] = len(traces[slot])
        total += lengths[index]
    joined, at = np.empty(total), 0
    for slot in slots:
        for number in traces[slot]:
            joined[at] = number
            at += 1
    return lengths, joined


@kernel
def reopen(lanes: Array, slot_of: Any, traces: Buffers, slots: Array, lengths: Array, joined: Array) -> None:
    at = 0
    for index, slot in enumerate(slots):
        traces[slot] = joined[at : at + lengths[index]].copy()
        at += lengths[index]
        if lanes[slot].open:
            slot_of[lanes[slot].label] = slot
