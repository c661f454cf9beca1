"""What becomes of writers' unsent rows when their process forks, ends or is told to end."""

import atexit
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import Any, Protocol

from tdstream.errors import ServiceError
from tdstream.jit.interrupts import is_main_thread

log = logging.getLogger(__name__)

SIGNAL_SECONDS = 8.0  # Docker follows with SIGKILL after ten
EXIT_SECONDS = 1.0
REPEAT_SECONDS = 0.2

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP", "SIGINT", "SIGPIPE")]


class HoldsRows(Protocol):
    closed: bool
    timeout: float

    @property
    def unsent(self) -> int: ...
    def flush(self, timeout: float | None = None) -> None: ...
    def stop_gathering(self) -> None: ...
    def reset(self) -> None: ...


_holders: weakref.WeakSet[HoldsRows] = weakref.WeakSet()
_terminating = _heard_sigterm = False
_delivering = 0  # signal handlers that wait for rows to be sent
_wakeup_pipe: tuple[int, int] | None = None


def program_has_ended() -> bool:
    return not threading.main_thread().is_alive()


def is_last_moment() -> bool:
    """Whether nothing will wait for a background thread any more, as in an `atexit` function."""
    return _terminating or (is_main_thread() and program_has_ended())


def is_pressed() -> bool:
    """Whether a signal is about to end the process, so that rows which wait for the learner would be lost."""
    return _terminating or _delivering > 0


def watch(holder: HoldsRows) -> None:
    """The default action of these signals ends a process at once, and SIGTERM is how a pool ends its workers.

    A program that handles a signal itself leaves by its `with` blocks or by the ordinary exit, which both deliver.
    A child of `multiprocessing` has no ordinary exit, so there its handlers are wrapped.
    """
    _holders.add(holder)
    if os.name == "nt" and multiprocessing.parent_process():
        _warn("Windows ends a pool's workers without notice; close the writer before each task returns")
    if _terminating:
        return
    if not is_main_thread():
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            _warn("only the main thread can watch for SIGTERM; keep a writer open there, or handle the signal")
        return
    _replace_handler(signal.SIG_DFL, _on_signal)
    if multiprocessing.parent_process() and os.name != "nt":
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)) and not _is_ours(handler):
                signal.signal(number, _WrappedHandler(number, handler))
        _repeat_missed_signals()


def unwatch() -> None:
    """Gives the signals their default actions back once no writer is open."""
    if is_main_thread() and all(holder.closed for holder in _all_holders()):
        _replace_handler(_on_signal, signal.SIG_DFL)


class _WrappedHandler:
    """Delivers around the program's own handler, whose exception may cut short a child's last wait for its threads.

    Python discards an exception in a finalizer, and a pool would wait for ever for that worker, so it is raised again.
    """

    def __init__(self, number: int, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler, self._number = handler, number
        self._raised: BaseException | None = None
        self._discarded: list[BaseException] = []
        self._next_hook, sys.unraisablehook = sys.unraisablehook, self._on_discarded

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _heard_sigterm
        _heard_sigterm |= number == signal.SIGTERM
        _deliver(SIGNAL_SECONDS)
        try:
            if self._discarded:
                raise self._discarded.pop()
            self.handler(number, frame)
        except BaseException as error:
            self._raised = error
            raise
        finally:
            _deliver(EXIT_SECONDS)  # what the handler itself gave

    def _on_discarded(self, report: Any) -> None:
        if self._raised is None or report.exc_value is not self._raised:
            self._next_hook(report)
        else:
            self._discarded.append(self._raised)
            timer = threading.Timer(REPEAT_SECONDS, _signal_main_thread, [self._number])
            timer.daemon = True
            timer.start()


def _signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)


def _replace_handler(old: Any, new: Any) -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) is old:
            signal.signal(number, new)


def _on_signal(number: int, _frame: object) -> None:
    """Delivers what the writers hold, then lets the signal do what it would have done."""
    global _terminating
    if not _is_watching(number):  # a later handler has passed the signal on, and decides for itself whether to exit
        return _deliver(SIGNAL_SECONDS)
    if _terminating:
        return None
    _terminating = True
    try:
        for holder in _all_holders():
            holder.stop_gathering()
        _deliver(SIGNAL_SECONDS)
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process is spared the default action


def _deliver(seconds: float) -> None:
    global _delivering
    deadline = time.monotonic() + seconds
    for holder in _all_holders():
        try:
            _delivering += 1
            with suppress(ServiceError):
                holder.flush(max(0.1, min(holder.timeout, deadline - time.monotonic())))
        finally:
            _delivering -= 1
            if unsent := holder.unsent:
                log.error("the process is ending, and a writer's last %d rows were not acknowledged", unsent)


def _repeat_missed_signals() -> None:
    """Python misses a signal that comes just as the main thread starts to wait, and a pool would then never close."""
    global _wakeup_pipe

    def repeat(pipe: int) -> None:
        while True:
            if signal.SIGTERM in os.read(pipe, 64):
                time.sleep(REPEAT_SECONDS)
                if _is_ours(signal.getsignal(signal.SIGTERM)) and not (_terminating or _heard_sigterm):
                    _signal_main_thread(signal.SIGTERM)

    if _wakeup_pipe is None:
        _wakeup_pipe = os.pipe()
        os.set_blocking(_wakeup_pipe[1], False)
        if (event_loops := signal.set_wakeup_fd(_wakeup_pipe[1])) != -1:
            signal.set_wakeup_fd(event_loops)  # it wakes the main thread already
        else:
            threading.Thread(target=repeat, args=_wakeup_pipe[:1], name="tdstream-signals", daemon=True).start()


def _all_holders() -> list[HoldsRows]:
    while True:
        with suppress(RuntimeError):  # another thread has just opened a writer
            return list(_holders)


def _is_watching(number: int) -> bool:
    return signal.getsignal(number) is _on_signal


def _is_ours(handler: object) -> bool:
    return handler is _on_signal or isinstance(handler, _WrappedHandler)


@cache
def _warn(advice: str) -> None:
    log.warning("a writer would lose its unsent rows if this process were terminated: %s", advice)


_forking = threading.local()


def _before_fork() -> None:
    """A child forgets the signals that reach a handler in its first moments, so they are held back until it is set."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    global _wakeup_pipe, _terminating, _heard_sigterm
    _replace_handler(_on_signal, signal.SIG_DFL)
    for number in _SIGNALS:
        if isinstance(wrapped := signal.getsignal(number), _WrappedHandler):
            signal.signal(number, wrapped.handler)
    if _wakeup_pipe and (other := signal.set_wakeup_fd(-1)) != _wakeup_pipe[1]:
        signal.set_wakeup_fd(other)
    _wakeup_pipe, _terminating, _heard_sigterm = None, False, False
    for holder in _holders:
        holder.reset()
    _after_fork()


# The senders are not daemons, so by now they have finished or given up, unless Ctrl-C cut the wait for them short.
atexit.register(_deliver, EXIT_SECONDS)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
