"""A 64-bit digest of each transition, by which a bulk load knows its rows again. Servers store sums of these."""

from collections.abc import Sequence

import numpy as np

from tdstream.data.columns import COLUMNS
from tdstream.data.numbers import Array
from tdstream.data.transitions import Transitions, lane_id

MODULUS = 2**64


def row_digests(batch: Transitions, label_places: Sequence[int] = ()) -> Array:
    """Of a checked batch. They do not depend on how the rows were stored, or on where their log stopped.

    So numbers count at single precision, an absent column is its default, and `truncated` does not count.
    The codes at a named state's `label_places` count in full.
    """
    return digests_and_contents(batch, label_places)[0]


def digests_and_contents(batch: Transitions, label_places: Sequence[int] = ()) -> tuple[Array, Array]:
    """The `row_digests`, and those that the rows would have without their trajectories' labels."""
    total = np.full(len(batch), 1, np.uint64)
    for name in batch.columns().keys() - {"truncated", "trajectory"}:
        total += _share(batch, name, label_places)
    contents = scrambled(total)
    return contents if batch.trajectory is None else scrambled(total + _share(batch, "trajectory", ())), contents


def _share(batch: Transitions, name: str, label_places: Sequence[int]) -> Array:
    """What one column adds to each row's digest."""
    column, values = COLUMNS[name], getattr(batch, name)
    if column.type in ("reward", "number") or values.ndim == 2:
        words = float_bits(values)
        if column.default:
            words -= float_bits(np.array([column.default]))
        for place in label_places if column.type == "state" else ():
            words[:, place] += _lost_digits(values[:, place])
    else:
        words = scrambled(values.astype(np.int64, copy=False).view(np.uint64))
    words = words.reshape(len(batch), -1 if len(batch) else 1)
    factors = scrambled(np.uint64(lane_id(name) % MODULUS) + np.arange(words.shape[1], dtype=np.uint64)) | 1
    share: Array = words[:, 0] * factors[0] if len(factors) == 1 else words @ factors
    return share * ~batch.terminated if name == "next_state" else share


def float_bits(values: Array) -> Array:
    with np.errstate(over="ignore"):
        singles: Array = values.astype(np.float32, copy=False) + np.float32(0)  # -0.0 is 0.0
    return singles.view(np.uint32).astype(np.uint64)


def _lost_digits(codes: Array) -> Array:
    """What single precision drops from whole numbers."""
    with np.errstate(all="ignore"):  # what follows a termination may be anything
        return scrambled(np.nan_to_num(codes - codes.astype(np.float32)).astype(np.int64).view(np.uint64))


def scrambled(words: Array) -> Array:
    """SplitMix64's output function: one to one, and 0 stays 0."""
    mixed: Array = words >> 30
    mixed ^= words
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> 27
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> 31
    return mixed


def mixed(numbers: Array) -> Array:
    """`scrambled` for any whole numbers, 0 included."""
    return scrambled(numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15))


def added(checksum: int, digests: Array) -> int:
    return (checksum + int(digests.sum())) % MODULUS
