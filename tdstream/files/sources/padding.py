"""The zeros at the end of a replay buffer that was saved before it was full, and without its position."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.sources.table import chunk_rows

FLAG = re.compile("done|termin|trunc|timeout|absorbing|episode_start", re.IGNORECASE)
_LONGER = 4  # the last of ten real runs is this many times as long as all others in one log in 1,000


def zero_steps(arrays: Mapping[str, Any]) -> Array:
    """Which steps are zero in every array."""
    zero = np.ones(length := step_count(arrays), bool)
    for array in by_step(arrays).values():
        size = chunk_rows(math.prod(array.shape[1:]))
        for start in range(0, length, size):
            part = array[start : start + size]
            zero[start : start + size] &= ~np.any(part != 0, axis=tuple(range(1, part.ndim)))
    return zero


def filled_length(zero: Array) -> int:
    return int(np.flatnonzero(~zero).max(initial=-1)) + 1


def check_padding(arrays: Mapping[str, Any], has_environments: bool) -> None:
    """Last steps of zeros are real if the step before leads to them, and an earlier run was of about that length."""
    arrays = by_step(arrays)
    flags = [array for name, array in arrays.items() if FLAG.search(name)]
    if not flags or not (filled := filled_length(zero := zero_steps(arrays))) or filled == len(zero):
        return
    last = slice(filled - 1, filled)
    reached = [array[last] for name, array in arrays.items() if name.startswith("next_")]
    jumps = any(np.any(state != 0) for state in reached) and not any(np.any(flag[last] != 0) for flag in flags)
    longest = int(np.diff(np.flatnonzero(~zero), prepend=-1).max()) - 1
    only_a_state = not (reached or has_environments)  # as the last row of any log may be
    if jumps or len(zero) - filled > max(_LONGER * longest, only_a_state):
        raise InputError(
            f"the steps from {filled:,} on are all zeros, as in a buffer that is not full: cut each array to"
            ' [:buffer.pos], or add to [columns] padding = "skip" to leave them out, or padding = "real"'
        )


def step_count(arrays: Mapping[str, Any]) -> int:
    """The length of the flags, or else of the longest array."""
    lengths = ((bool(FLAG.search(name)), array.shape[0]) for name, array in arrays.items() if array.shape)
    return int(max(lengths, default=(False, 0))[1])


def by_step(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Without arrays of objects, such as infos, which an archive holds as pickles."""
    length = step_count(arrays)
    return {
        name: array
        for name, array in arrays.items()
        if array.shape[:1] == (length,) and (isinstance(array, np.ndarray) or not array.dtype.hasobject)
    }
