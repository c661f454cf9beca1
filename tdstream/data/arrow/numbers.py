"""Numbers, lists of numbers and flags. An empty cell is NaN, which is an error only where its value is needed."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.arrow.text import (
    Cells,
    as_numpy,
    by_distinct,
    bytes_of,
    is_blank,
    is_text,
    may_hold,
    plain,
    refuse,
    trimmed,
)
from tdstream.data.numbers import Array
from tdstream.data.words import MISSING_WORDS, fold
from tdstream.errors import InputError

EITHER_MARK = ".,"
_THOUSANDS = {".": r"[,' \x{a0}\x{202f}]", ",": r"[.' \x{a0}\x{202f}]"}
_SPELLINGS = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}({gap}\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"
    for mark, gap in _THOUSANDS.items()
}
_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), 1)
_FLAGS |= dict.fromkeys(("false", "f", "no", "n", "0", "", *MISSING_WORDS), 0)
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(MISSING_WORDS, np.nan)
UNIT = r"[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CAD|AUD|kr\.?|zł|%"
_UNITS_WITH_COMMAS = r"[€₺₫₽₴]|R\$|EUR|kr|zł"  # of countries where 1.250 is over a thousand
_GAP = r"[ \x{a0}\x{202f}]*"
_PACKED = "BCJNG"  # how an LZ4 frame starts in base 64


def decimal_marks(samples: list[Cells], semicolons: bool, likely: str | None = None) -> str:
    """The mark that these columns prove, or else the `likely` one. Without either, a comma may be plausible too."""
    if (written := _distinct_text(samples)) is None:
        return "."
    if mark := proven_mark([written]) or likely:
        return mark
    text = _bare(written)
    signs = (
        pc.match_substring(text.filter(_fits(text, ",")), ","),
        pc.match_substring_regex(written, _UNITS_WITH_COMMAS),
    )
    return EITHER_MARK if semicolons or any(pc.any(sign).as_py() for sign in signs) else "."


def proven_mark(samples: list[Cells]) -> str | None:
    """The decimal mark that most cells of these columns prove, if any does."""
    if (written := _distinct_text(samples)) is None:
        return None
    text = _bare(written)
    point, comma = (_fits(text, mark) for mark in EITHER_MARK)
    points, commas = np.sum(point & ~comma), np.sum(comma & ~point)
    return None if not (points or commas) else "." if points >= commas else ","


def _distinct_text(samples: list[Cells]) -> Cells | None:
    texts = [trimmed(cells) for cells in map(plain, samples) if is_text(cells)]
    return pc.unique(pa.concat_arrays(texts)) if texts else None


def _fits(text: Cells, mark: str) -> Array:
    return as_numpy(pc.match_substring_regex(text, _SPELLINGS[mark]).fill_null(False))


def _bare(text: Cells) -> Cells:
    """Without a currency or percent sign. In accounts, ($5) and 5- are negative, and $ - is nothing."""
    if bytes_of(text).translate(None, b"0123456789.,+-eE"):  # or else there is no sign to look for
        text = pc.if_else(pc.match_substring_regex(text, "[０-９]"), pc.utf8_normalize(text, "NFKC"), text)
        text = pc.replace_substring_regex(pc.replace_substring(text, "−", "-"), rf"^({UNIT}){_GAP}[-–]$", "0")
        text = pc.replace_substring_regex(text, rf"^([-+(]?){_GAP}(?:{UNIT}){_GAP}([-(]?[\d.,])", r"\1\2")
        text = pc.replace_substring_regex(text, rf"(\d\)?){_GAP}(?:{UNIT})(\)?)$", r"\1\2")
    return pc.replace_substring_regex(text, r"^(?:\(([\d.,' ]+)\)|([\d.,' ]+)-)$", r"-\1\2")


class Numbers:
    """Reads one column. It remembers the column's currency, because amounts in two cannot be added."""

    def __init__(self, marks: str = ".") -> None:
        self._marks = marks
        self._currency: str | None = None

    def __call__(self, cells: Cells) -> Array:
        """(n,), in the column's own type if it has one."""
        cells = plain(cells)
        if is_text(cells):
            return self._parsed(cells)
        if pa.types.is_integer(cells.type) or cells.type in (pa.float32(), pa.float64()):
            return as_numpy(cells)
        if pa.types.is_decimal(cells.type):
            return Numbers()(cells.cast(pa.string()))  # a direct cast does not give the nearest float
        refuse([cells.type not in (pa.bool_(), pa.float16())], cells, "a number")
        return as_numpy(cells.cast(pa.float64()))

    def _parsed(self, text: Cells) -> Array:
        marks = self._marks
        if marks == "." or not (may_hold(text, b".") and pc.any(pc.match_substring(text, ".")).as_py()):
            with suppress(pa.ArrowInvalid):
                return _floats(pc.replace_substring(text, ",", ".") if marks == "," else text)
        text = trimmed(text)
        if marks == ".":
            with suppress(pa.ArrowInvalid):
                return _floats(text)
        return by_distinct(text, self._spelled_out)

    def _spelled_out(self, text: Cells) -> Array:
        """The slow way, for money, thousands separators, words, and finding the cell that is no number."""
        bare = _bare(text)
        readings = [_reading(bare, mark) for mark in self._marks]
        cure = 'if it is one, add decimal = "," or decimal = "." to [columns]'
        refuse(np.abs(readings[0] - readings[-1]) > 0, text, "a number that can be read in only one way", cure)
        words = pc.index_in(pc.utf8_lower(text).fill_null("null"), pa.array(_WORDS))
        values = np.fmax(readings[0], readings[-1])
        if (wrong := np.isnan(values) & as_numpy(words.is_null())).any():
            _refuse_pickles(text)
            has_mark = pc.match_substring_regex(bare.filter(wrong), r"^[-+\d]*\d[.,][\d.,]+$")[0].as_py()
            refuse(wrong, text, "a number", cure if has_mark else "")
        units = pc.struct_field(pc.extract_regex(text, rf"(?P<unit>{UNIT})"), 0)
        percent = as_numpy(pc.equal(units, "%").fill_null(False))
        currencies = pc.if_else(percent, None, units)
        self._currency = self._currency or next(iter(currencies.drop_null()[:1].to_pylist()), None)
        other = as_numpy(pc.not_equal(currencies, pa.scalar(self._currency, pa.string())).fill_null(False))
        refuse(other, text, f"an amount in {self._currency}, like those above", "convert them to one currency")
        return np.fmax(np.where(percent, values / 100, values), as_numpy(pa.array(_WORDS.values()).take(words)))

    def vectors(self, cells: Cells, width: int) -> Array:
        """(n, width) from lists, or from text such as [0.5, 2]."""
        cells = plain(cells)
        if width > 1 and is_text(cells):
            cells = pc.if_else(is_blank(cells), None, cells)
        if (lists := _as_lists(cells)) is None or (width == 1 and is_text(cells) and not _has(cells, r"^\s*\[|,\)")):
            if width == 1:
                return self(cells)[:, None]
            _refuse_pickles(cells)
            refuse(~is_blank(cells), cells, f"a list of {width} numbers in brackets", f"or name {width} columns")
            return np.full((len(cells), width), np.nan)
        if not pa.types.is_fixed_size_list(lists.type) or lists.type.list_size != width:
            refuse(as_numpy(pc.list_value_length(lists).fill_null(width)) != width, cells, f"a list of {width} numbers")
        present = _unpacked(lists.is_valid())
        try:
            values = (Numbers() if is_text(cells) else self)(lists.flatten()).reshape(-1, width)
        except InputError as error:
            raise InputError(error.problem, row=int(np.flatnonzero(present)[(error.row or 0) // width])) from None
        if not lists.null_count:
            return values
        padded = np.full((len(lists), width), np.nan)
        padded[present] = values
        return padded


def width_of(cells: Cells) -> int:
    """How many numbers the first cells hold."""
    lists = _as_lists(cells := plain(cells[:100]))
    if lists is None or (is_text(cells) and not _has(cells, r"^\s*\[")):
        return 1
    return int(pc.max(pc.list_value_length(lists)).as_py() or 1)


def _first(text: Cells) -> Cells:
    return text.drop_null()[:100] if text.null_count else text[:100]


def _has(text: Cells, pattern: str) -> bool:
    """Whether one of the first cells matches."""
    return bool(pc.any(pc.match_substring_regex(_first(text), pattern)).as_py())


def _as_lists(cells: Cells) -> Cells | None:
    if is_text(cells) and may_hold(_first(cells), b"[(") and _has(cells, r"^\s*(\[|\(.*,)"):
        return pc.ascii_split_whitespace(trimmed(pc.replace_substring_regex(cells, r"[,;\[\]()]", " ")))
    return cells if pa.types.is_nested(cells.type) and not pa.types.is_struct(cells.type) else None


def _cast(text: Cells, kind: pa.DataType) -> Cells:
    text[:16].cast(kind)  # failing on every cell would cost more than parsing
    return text.cast(kind)


def _floats(text: Cells) -> Array:
    return as_numpy(_cast(text, pa.float64()))


def _refuse_pickles(cells: Cells) -> None:
    if is_text(cells) and _has(cells, f"^{_PACKED}"):
        problem = "RLlib has pickled it, and pickles are never loaded: record with output_compress_columns=[]"
        raise InputError(problem, row=0)


def _reading(text: Cells, mark: str) -> Array:
    fitting = pc.if_else(pc.match_substring_regex(text, _SPELLINGS[mark]), text, None)
    bare = pc.replace_substring(pc.replace_substring_regex(fitting, _THOUSANDS[mark], ""), mark, ".")
    return as_numpy(bare.cast(pa.float64()))


def flags(cells: Cells) -> Array:
    """A blank is false."""
    cells = plain(cells)
    if cells.type == pa.bool_():
        return _unpacked(cells.fill_null(False) if cells.null_count else cells)
    if is_text(cells):
        with suppress(pa.ArrowInvalid):  # Arrow knows true, false, 0 and 1
            return flags(_cast(cells, pa.bool_()))
        return by_distinct(cells, _worded_flags)
    values = Numbers().vectors(cells, 1)[:, 0]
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
