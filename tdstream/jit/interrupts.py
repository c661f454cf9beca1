"""Keeps signals and forks out of work that must not be left half done."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = signal.SIGINT, signal.SIGTERM


def is_main_thread() -> bool:
    """Only there can a signal's handler be set."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """The handler of Ctrl-C or of SIGTERM, which may raise, runs at the end. After a second signal it runs at once."""
    numbers = _SIGNALS if is_main_thread() else ()
    handlers = {int(number): each for number in numbers if callable(each := signal.getsignal(number))}
    held: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if held:
            held.clear()
            handlers[number](number, frame)
        else:
            held.append(number)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            handlers[held[0]](held[0], None)


def lock_against_forks(in_child: Callable[[], None] = lambda: None) -> threading.Lock:
    """A fork waits until it is free, since the thread that holds it would not be there in the child."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
        os.register_at_fork(after_in_child=in_child)
    return lock
