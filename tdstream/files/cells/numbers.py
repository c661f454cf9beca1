"""Numbers, lists of numbers and flags. An empty cell is NaN, which is an error only where its value is needed."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.cells.text import as_numpy, by_distinct, is_text, plain, refuse, trimmed
from tdstream.files.sources.table import Cells, fold

EITHER_MARK = ".,"
_THOUSANDS = {".": r"[,' \x{a0}\x{202f}]", ",": r"[.' \x{a0}\x{202f}]"}
_SPELLINGS = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}({gap}\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"
    for mark, gap in _THOUSANDS.items()
}
_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), 1) | dict.fromkeys(("false", "f", "no", "n", "0", ""), 0)
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(("nan", "na", "n/a", "#n/a", "null", "none"), np.nan)


def decimal_marks(samples: list[Cells], semicolons: bool) -> str:
    """The mark that most cells of these columns prove. If none does and a comma is plausible, either may be."""
    texts = [trimmed(cells) for cells in map(plain, samples) if is_text(cells)]
    if not texts:
        return "."
    text = pa.concat_arrays(texts)
    point, comma = (as_numpy(pc.match_substring_regex(text, _SPELLINGS[mark]).fill_null(False)) for mark in ".,")
    points, commas = np.sum(point & ~comma), np.sum(comma & ~point)
    if points or commas:
        return "." if points >= commas else ","
    return EITHER_MARK if semicolons or pc.any(pc.match_substring(text.filter(comma), ",")).as_py() else "."


def numbers(cells: Cells, marks: str = ".") -> Array:
    """(n,), in the column's own type if it has one."""
    cells = plain(cells)
    if is_text(cells):
        return _parsed(cells, marks)
    if pa.types.is_integer(cells.type) or cells.type in (pa.float32(), pa.float64()):
        return as_numpy(cells)
    if pa.types.is_decimal(cells.type):
        return _parsed(cells.cast(pa.string()), ".")  # a direct cast does not give the nearest float
    refuse([cells.type not in (pa.bool_(), pa.float16())], cells, "a number")
    return as_numpy(cells.cast(pa.float64()))


def _parsed(text: Cells, marks: str) -> Array:
    if marks == "." or not pc.any(pc.match_substring(text, ".")).as_py():
        with suppress(pa.ArrowInvalid):
            return as_numpy((pc.replace_substring(text, ",", ".") if marks == "," else text).cast(pa.float64()))
    text = trimmed(text)
    if marks == ".":
        with suppress(pa.ArrowInvalid):
            return as_numpy(text.cast(pa.float64()))
    return by_distinct(text, lambda distinct: _spelled_out(distinct, marks))


def _spelled_out(text: Cells, marks: str) -> Array:
    """The slow way, for thousands separators, words, and finding the cell that is no number."""
    text = pc.replace_substring(text, "−", "-")
    readings = [_reading(text, mark) for mark in marks]
    cure = 'if it is one, add decimal = "," or decimal = "." to [columns]'
    refuse(np.abs(readings[0] - readings[-1]) > 0, text, "a number that can be read in only one way", cure)
    words = pc.index_in(pc.utf8_lower(text).fill_null("null"), pa.array(_WORDS))
    values = np.fmax(readings[0], readings[-1])
    if (wrong := np.isnan(values) & as_numpy(words.is_null())).any():
        has_mark = pc.match_substring_regex(text.filter(wrong), r"^[-+\d]*\d[.,][\d.,]+$")[0].as_py()
        refuse(wrong, text, "a number", cure if has_mark else "")
    return np.fmax(values, as_numpy(pa.array(_WORDS.values()).take(words)))


def _reading(text: Cells, mark: str) -> Array:
    fitting = pc.if_else(pc.match_substring_regex(text, _SPELLINGS[mark]), text, None)
    bare = pc.replace_substring(pc.replace_substring_regex(fitting, _THOUSANDS[mark], ""), mark, ".")
    return as_numpy(bare.cast(pa.float64()))


def vectors(cells: Cells, width: int, marks: str) -> Array:
    """(n, width) from one column: lists, or text such as [0.5, 2]."""
    cells = plain(cells)
    if is_text(cells) and pc.any(pc.match_substring_regex(cells.drop_null()[:100], r"^\s*(\[|\(.*,)")).as_py():
        inside = trimmed(pc.utf8_trim(pc.replace_substring_regex(cells, "[,;]", " "), " []()"))
        lists, marks = pc.ascii_split_whitespace(inside), "."
    elif pa.types.is_nested(cells.type) and not pa.types.is_struct(cells.type):
        lists = cells
    else:
        if width > 1:
            refuse(
                _unpacked(cells.is_valid()), cells, f"a list of {width} numbers in brackets", f"or name {width} columns"
            )
            return np.full((len(cells), width), np.nan)
        return numbers(cells, marks)[:, None]
    if not pa.types.is_fixed_size_list(lists.type) or lists.type.list_size != width:
        refuse(as_numpy(pc.list_value_length(lists).fill_null(width)) != width, cells, f"a list of {width} numbers")
    present = _unpacked(lists.is_valid())
    try:
        values = numbers(lists.flatten(), marks).reshape(-1, width)
    except InputError as error:
        raise InputError(error.problem, row=int(np.flatnonzero(present)[(error.row or 0) // width])) from None
    if not lists.null_count:
        return values
    padded = np.full((len(lists), width), np.nan)
    padded[present] = values
    return padded


def flags(cells: Cells) -> Array:
    """An empty cell is false."""
    cells = plain(cells)
    if cells.type == pa.bool_():
        return _unpacked(cells.fill_null(False) if cells.null_count else cells)
    if is_text(cells):
        return by_distinct(cells, _worded_flags)
    values = vectors(cells, 1, ".")[:, 0]
    raised: Array = values == 1
    refuse(~raised & (values != 0) & ~np.isnan(values), cells, "true, false, 0 or 1")
    return raised


def _unpacked(bits: Cells) -> Array:
    """Many times as fast as Arrow's own conversion."""
    stored = np.frombuffer(bits.buffers()[1], np.uint8)[bits.offset // 8 :]
    return np.unpackbits(stored, count=bits.offset % 8 + len(bits), bitorder="little")[bits.offset % 8 :].view(bool)


def _worded_flags(text: Cells) -> Array:
    words = pc.replace_substring_regex(trimmed(text), r"^([01])[.,]0*([eE][+-]?0+)?$", r"\1")
    values = np.array([_FLAGS.get(fold(word or ""), -1) for word in words.to_pylist()])
    refuse(values < 0, text, "true, false, 0 or 1")
    return values.astype(bool)
