"""The order of several files, and whether their names or their list vouch for it."""

import re
from itertools import pairwise
from typing import Any

from tdstream.files.sources.table import OPENERS, natural_order
from tdstream.files.sources.text import DECOMPRESSORS

_ROTATED = re.compile(r"[^\d.]\.\d{1,3}$")  # log.1 is newer than log.2 for some programs, and older for others
_YEAR_LAST = re.compile(r"(?<!\d)(?<!\d{4}[-_.])(\d\d?[-_.]|\d{4})(19|20)\d\d(?![-_.]?\d)")
_WORDS = re.compile(r"(?=\d*[a-f])[\da-f]{8,}|\d+|[^\W\d_]+")  # a hash, a number, or letters


def name_order(name: str) -> list[Any]:
    """A sort key for log, log.1, log.2, log.10, whatever their formats."""
    return [natural_order(part) for part in _bare(name).split("/")]


def arranged(names: list[str], file_order: str | None) -> tuple[list[str], bool]:
    """The files in the order to read them, and whether it is sure that the oldest then comes first."""
    by_name = sorted(names, key=name_order)
    if file_order:
        return {"listed": names, "ascending": by_name, "descending": by_name[::-1]}[file_order], True
    bare = list(map(_bare, by_name))
    counted = all(_counts_on(*pair) for pair in pairwise(bare))
    rotated = any(map(_ROTATED.search, bare))
    if names not in (by_name, sorted(names)):  # by choice, unless it jumbles a series, as Python's glob does
        return names, not (counted or rotated)
    return by_name, counted and not rotated and not any(map(_YEAR_LAST.search, bare))


def _bare(name: str) -> str:
    suffixes = OPENERS.keys() | DECOMPRESSORS.keys()
    return re.sub(r"\.\w+", lambda suffix: "" if suffix[0].lower() in suffixes else suffix[0], name)


def _counts_on(earlier: str, later: str) -> bool:
    """Whether the names first differ in a number or a single letter."""
    words = zip(_WORDS.findall(earlier), _WORDS.findall(later), strict=False)
    first, second = next((pair for pair in words if pair[0] != pair[1]), ("", ""))
    return (first.isdigit() and second.isdigit()) or (len(first) == len(second) == 1 and (first + second).isalpha())
