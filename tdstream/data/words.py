"""What the text in a cell stands for. A log's reader and an estimate's queries both go by these rules."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal
from math import nan

# As databases, R, pandas and spreadsheets write them, in lower case.
MISSING_WORDS = ("null", "(null)", "\\n", "na", "<na>", "n/a", "#n/a", "nan", "nat", "none", "undefined")
# Only programs write these. NA, N/A and None may well be a region, a town or a plan, so they are labels.
NO_LABEL = frozenset(("null", "NULL", "(null)", "\\N", "<NA>", "#N/A", "nan", "NaN", "NaT", "undefined"))
PADDING = ' \t\r\n\xa0\u202f\u3000\ufeff\u200b"'  # a quote is left over where a space follows the separator
# Not 007, which is a label, nor 1.000 or 1,000, whose value depends on the decimal mark.
PLAIN_NUMBER = r"^-?(0|[1-9]\d*)([.,](\d{0,2}|\d{4,})|([.,]\d*)?[eE][-+]?\d+)?$"
FORMULA = r"\s*[=+\-@]|[\t\r]"  # a spreadsheet would run text that starts so, unless an apostrophe comes first
ZERO_PADDED = re.compile(r"0[0-9]{1,18}")
_ESCAPED = re.compile(f"'({FORMULA})")
_ONCE_A_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)(\.0+|(\.[0-9]+)?[eE]\+[01]?[0-9])")


def fold(name: str) -> str:
    """What is left of a name or label when letter case, stray spaces and Unicode spelling are ignored."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def numbers_in(words: Collection[str]) -> list[float]:
    return [float(word.replace(",", ".")) for word in words if re.fullmatch(r"-?\d+([.,]\d*)?([eE][-+]?\d+)?", word)]


def unescaped(label: str) -> str:
    return label[1:] if _ESCAPED.match(label) else label


def canonical(label: str) -> str:
    """101.0 and 1.01e+02 are 101."""
    return str(int(number)) if _ONCE_A_FLOAT.fullmatch(label) and (number := Decimal(label)) == int(number) else label


def likeness_of(label: str) -> str:
    """What labels share that may well be one."""
    if not label.isascii():
        with suppress(UnicodeError):  # ZoÃ« is Zoë, in a file that two programs have written to
            label = label.encode("cp1252").decode()
    loose = fold(label).rstrip(".\0")
    return str(int(loose)) if ZERO_PADDED.fullmatch(loose) else loose


def are_surely_one(label: str, other: str) -> bool:
    """Of two labels with one likeness."""
    is_flag = likeness_of(label) in ("true", "false")
    return is_flag or unicodedata.normalize("NFC", label) == unicodedata.normalize("NFC", other)


class ListedLabels:
    """Finds a cell among the spec's labels: as written, or else ignoring case and stray spaces."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        self._exact = {label: number for number, label in enumerate(labels)}
        counts = Counter(map(fold, labels))
        self._folded = {fold(label): number for label, number in self._exact.items() if counts[fold(label)] == 1}

    def number(self, label: str | None) -> float:
        """NaN for a blank, and -1 for a label that is not listed."""
        if label in self._exact:
            return self._exact[label]
        key = fold(label or "").strip('"')
        # An apostrophe in front is how a label such as +1 stays text in a spreadsheet.
        for spelling in key, key.removeprefix("'"), canonical(key):
            if key and spelling in self._folded:
                return self._folded[spelling]
        return nan if not key or key in MISSING_WORDS else -1
