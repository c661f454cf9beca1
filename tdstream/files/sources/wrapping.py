"""A full replay buffer writes over its oldest steps, so its arrays need not start with the oldest."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.sources.padding import FLAG, by_step, filled_length, step_count, zero_steps
from tdstream.files.sources.table import TableRequest, chunk_rows


def spans_by_position(arrays: Mapping[str, Any]) -> list[range] | None:
    """A buffer's steps, oldest first, if it says how far it is filled. A full one has wrapped around at `pos`."""
    marks = [arrays[name] for name in ("pos", "full") if name in arrays]
    if "pos" not in arrays or any(mark.shape or mark.dtype.kind not in "biuf" for mark in marks):
        return None
    length = step_count(arrays)
    position = min(int(arrays["pos"][()]), length)
    overwritten = _shares_states(arrays)  # the newest next state has then taken the oldest state's place
    full = arrays["full"][()] if "full" in arrays else filled_length(zero_steps(arrays)) > position + overwritten
    return [range(position + overwritten, length), range(position)] if full else [range(position)]


def spans_by_states(
    arrays: Mapping[str, Any], environments: int, is_buffer: bool, request: TableRequest
) -> list[range] | None:
    """With no `pos`. It has wrapped if its last step leads to its first, and all others but one to the next."""
    arrays = by_step(arrays)
    is_replay = is_buffer and "dones" in arrays
    if request.columns.time_order or (steps := _Steps(arrays, environments)).length < 3:
        return None
    last = range(steps.length - 1, steps.length)
    if not steps.pairs:
        matters = is_replay and (_shares_states(arrays) or request.forgets)
        if matters and not steps.ends_far_from_start() and not zero_steps(arrays)[-1]:
            raise _unknown_position()
        return None
    if (not is_replay and steps.ended(last).all()) or steps.breaks(last, range(1)).any():
        return None
    found: list[int] = []
    for start in range(0, steps.length - 1, steps.at_once):
        stop = min(start + steps.at_once, steps.length - 1)
        found += (start + 1 + np.flatnonzero(steps.breaks(range(start, stop), range(start + 1, stop + 1)))).tolist()
        if len(found) > 1:
            break
    if len(found) == 1:
        return [range(found[0], steps.length), range(found[0])]
    if is_replay and request.forgets and not zero_steps(arrays)[-1]:
        raise _unknown_position()
    return None


def _shares_states(arrays: Mapping[str, Any]) -> bool:
    return "dones" in arrays and not any(name.startswith(("next_", "new_")) for name in arrays)


def _unknown_position() -> InputError:
    return InputError(
        "this replay buffer may have wrapped round, and nothing shows which step is the oldest: save `pos` and `full`"
        ' with its arrays, or add time_order = "sort" to [columns] if the oldest step comes first'
    )


class _Steps:
    """`pairs` has each array of states with that of the next states. `length` is 0 if endings cannot be told."""

    def __init__(self, arrays: Mapping[str, Any], environments: int) -> None:
        self._environments = environments
        flags = [array for name, array in arrays.items() if FLAG.search(name) and "start" not in name]
        are_plain = all(flag.dtype.kind in "biuf" and math.prod(flag.shape[1:]) == environments for flag in flags)
        self._flags, self.length = flags, flags[0].shape[0] if flags and are_plain else 0
        numbers = {
            name: array
            for name, array in arrays.items()
            if array.dtype.kind in "biuf" and (environments == 1 or array.shape[1:2] == (environments,))
        }
        self._observations = [array for name, array in numbers.items() if name.partition("/")[0] == "observations"]
        pairs = [(array, numbers[f"next_{name}"]) for name, array in numbers.items() if f"next_{name}" in numbers]
        self.pairs = [(states, reached) for states, reached in pairs if states.shape == reached.shape]
        self.at_once = 1 + chunk_rows(sum(math.prod(array.shape[1:]) for array in numbers.values()))

    def ends_far_from_start(self) -> bool:
        """Much further than any early step goes, so that the last step cannot have led to the first."""
        early, last = range(min(self.at_once, self.length)), range(self.length - 1, self.length)
        going_on, at_last = ~self.ended(early)[:-1], ~self.ended(last)
        for array in self._observations:
            states = self._part(array, early).astype(np.float32)
            longest = np.abs(np.diff(states, axis=0))[going_on].max(axis=0, initial=0)
            if np.any(np.abs(self._part(array, last) - states[:1])[at_last] > 2 * longest):
                return True
        return False

    def ended(self, steps: range) -> Array:
        return np.asarray(np.any([self._part(flag, steps) != 0 for flag in self._flags], axis=(0, 3)))

    def breaks(self, steps: range, following: range) -> Array:
        """For each step, whether an episode goes on from another state than it reached."""
        differs = [(self._part(end, steps) != self._part(start, following)).any(axis=2) for start, end in self.pairs]
        return np.asarray((np.any(differs, axis=0) & ~self.ended(steps)).any(axis=1))

    def _part(self, array: Any, steps: range) -> Array:
        return np.asarray(array[steps.start : steps.stop]).reshape(len(steps), self._environments, -1)
