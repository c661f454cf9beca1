"""Waiting out a server that is away or full."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tdstream.errors import UnavailableError

Result = TypeVar("Result")


def pauses(first: float = 0.005, longest: float = 0.2) -> Iterator[float]:
    pause = first
    while True:
        yield pause
        pause = min(2 * pause, longest)


def patiently(attempt: Callable[[], Result], give_up: Callable[[], bool]) -> Result:
    """Repeats `attempt`, which must be safe to repeat, while it raises UnavailableError."""
    waits = pauses()
    while True:
        try:
            return attempt()
        except UnavailableError:
            if give_up():
                raise
        time.sleep(next(waits))


def after(seconds: float) -> Callable[[], bool]:
    """A function that says whether that long has passed."""
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() >= deadline
