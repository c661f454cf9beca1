"""What the readers of numbers, flags, labels and times share."""

import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.numbers import Array
from tdstream.data.words import MISSING_WORDS, PADDING, PLAIN_NUMBER, numbers_in
from tdstream.errors import InputError

Cells = Any  # a pyarrow.Array: one column of one chunk

EXACT_BELOW = {pa.float16(): 2**11, pa.float32(): 2**24, pa.float64(): 2**53}  # for whole numbers


def plain(cells: Cells) -> Cells:
    """The same values in Arrow's simplest type: every kind of text becomes `string`."""
    if pa.types.is_primitive(kind := cells.type) and not pa.types.is_null(kind):
        return cells
    if pa.types.is_dictionary(kind):
        return plain(cells.dictionary).take(cells.indices)
    if is_of_pandas(kind):
        return pc.if_else(cells.is_valid(), pa.array(map(str, cells.to_pandas()), pa.string()), None)
    if isinstance(cells, pa.ExtensionArray):
        return plain(cells.storage)
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        encoded = pc.dictionary_encode(cells.cast(pa.large_binary()))
        return pa.array(map(_spelled, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
    return cells.cast(pa.string()) if kind in (pa.large_string(), pa.string_view(), pa.null()) else cells


def is_of_pandas(kind: Any) -> bool:
    """Whether the type is that of bins or Periods, whose stored numbers mean nothing to anyone else."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return getattr(kind, "extension_name", None) in ("pandas.interval", "pandas.period")


def _spelled(stored: bytes) -> str:
    """Bytes that are no text, such as a UUID's, are given in hexadecimal."""
    text = stored.decode(errors="replace")
    return stored.hex() if re.search("[\0-\b\ufffd]", text) else text


def is_text(cells: Cells) -> bool:
    return bool(cells.type == pa.string())


def bytes_of(text: Cells) -> bytes:
    """All the cells end to end, and perhaps what nulls hide. One search of these is far quicker than one a cell."""
    _, offsets, stored = text.buffers()
    if not (len(text) and stored):
        return b""
    bounds = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return bytes(stored[int(bounds[0]) : int(bounds[-1])].to_pybytes())


def may_hold(text: Cells, characters: bytes) -> bool:
    """False proves that no cell has any of them."""
    return any(map(bytes_of(text).__contains__, characters))


def trimmed(text: Cells) -> Cells:
    """Without padding; a cell of nothing else is null."""
    text = pc.utf8_trim(text, PADDING)
    return pc.if_else(pc.equal(text, ""), None, text)


def without(cells: Cells, words: Collection[str]) -> Cells:
    """Null in place of these words, and of the numbers that they spell."""
    values, spelled = cells, numbers_in(words)
    if is_text(cells):
        cells = pc.if_else(pc.is_in(text := trimmed(cells), pa.array(list(words), pa.string())), None, cells)
        if spelled:
            values = pc.replace_substring(
                pc.if_else(pc.match_substring_regex(text, PLAIN_NUMBER), text, None), ",", "."
            )
    elif not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)):
        return cells
    if not spelled:
        return cells
    return pc.if_else(pc.is_in(values.cast(pa.float64(), safe=False), pa.array(spelled)), None, cells)


def is_blank(cells: Cells) -> Array:
    """Empty, or one of the usual words for a missing value."""
    cells = plain(cells)
    if is_text(cells):
        cells = without(pc.utf8_lower(trimmed(cells)), MISSING_WORDS)
    return as_numpy(cells.is_null(nan_is_null=True))


def as_numpy(cells: Cells) -> Array:
    array: Array = cells.to_numpy(zero_copy_only=False)
    return array


def refuse(wrong: Any, cells: Cells, expected: str, cure: str = "") -> None:
    """Name the first cell where `wrong` is true, if there is one."""
    if len(places := np.flatnonzero(wrong)):
        value = cells[int(places[0])].as_py()
        found = "an empty cell" if value is None or not str(value).strip() else f"{value!r:.60}"
        raise InputError(f"expected {expected}, got {found}" + (f": {cure}" if cure else ""), row=int(places[0]))


def by_distinct(cells: Cells, convert: Callable[[Cells], Array]) -> Array:
    """Convert each distinct value once. They come in order of appearance, so an error names the first bad cell."""
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    codes = as_numpy(encoded.indices)
    try:
        return convert(encoded.dictionary).take(codes)
    except InputError as error:
        raise InputError(error.problem, row=int(np.argmax(codes == error.row))) from None
