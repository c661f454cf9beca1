"""Going on past the rows that one model refuses, which the stream's other models may well accept."""

from collections.abc import Callable, Iterator

from tdstream.data.transitions import Transitions
from tdstream.errors import InputError


def feed(batch: Transitions, take: Callable[[Transitions], object]) -> Iterator[str]:
    """Gives `take` every row that it accepts, in order, and yields the reason for each row that it refuses."""
    parts = [batch]
    while parts:
        part = parts.pop()
        try:
            take(part)
        except InputError as error:
            if error.row is None and len(part) > 1:
                parts += _halves(part)
                continue
            row = error.row or 0
            # The rest is halved, so that many bad rows do not cost quadratic time.
            parts += filter(len, [*_halves(part[row + 1 :]), part[:row]])
            yield str(error.at_row(None))[:300]


def _halves(part: Transitions) -> list[Transitions]:
    """Last first, for a stack."""
    return [part[len(part) // 2 :], part[: len(part) // 2]]
