"""Decides when a process stops interpreting its kernels and compiles them. It never goes back.

Loading Numba takes about a second, and a first compile twenty. Small jobs are done sooner without either.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Hashable
from importlib.util import find_spec

from tdstream.jit.interrupts import lock_against_forks

BUDGET = 1_500_000  # steps, each about a microsecond of the interpreter's
_LONGEST_CALL = 3_000_000  # with more than this to do at once, it is as well to wait for the compiler
_PAUSE_SECONDS = 2.0  # also lets the first answer out before the compiler takes its share of the interpreter


class Tiers:
    def __init__(self) -> None:
        self.is_compiled = False
        self.works_ahead = False
        self._spent = 0
        self._known: set[Hashable] = set()
        self._waiting: list[Callable[[], object]] = []
        self._thread: threading.Thread | None = None
        self._starting, self._is_ending = threading.Lock(), threading.Event()
        self._compiling = lock_against_forks(self._lose_thread)

    def compile_from_now(self) -> None:
        self.is_compiled = _can_compile()

    def expect(self, steps: int) -> None:
        """Announces work. The choice rests on counts, not on times, so that a job's rounding repeats."""
        if self.is_compiled:
            return
        self._spent += steps
        if steps > _LONGEST_CALL if self.works_ahead else self._spent > BUDGET:
            self._compile_known()  # so that only this thread waits, and the others go on interpreting
            self.compile_from_now()

    def work_ahead(self) -> None:
        """For a process that must keep answering: it compiles on another thread, and interprets until that is done."""
        self.works_ahead = _can_compile()

    def prepare(self, key: Hashable, compile_it: Callable[[], object]) -> bool:
        """Says whether it has been compiled, with the compiler at rest: a compiled call would queue up behind that."""
        with self._starting:
            if key in self._known:
                return not (self._waiting or self._compiling.locked())
            self._known.add(key)
            self._waiting.append(compile_it)
            if not self._thread:
                self._thread = threading.Thread(target=self._compile_waiting, name="tdstream-compile", daemon=True)
                self._thread.start()
                atexit.register(self._end)
            return False

    def _compile_waiting(self) -> None:
        try:
            while not (self._is_ending.wait(_PAUSE_SECONDS) or self.is_compiled):
                began = time.thread_time()  # since a busy learner leaves this thread only a share of the interpreter
                self._compile_known()
                # Then no new kernel has come in a whole pause, or they are on disk and the rest will load as fast.
                if time.thread_time() - began < _PAUSE_SECONDS and self._spent > BUDGET:
                    self.compile_from_now()
        finally:
            self.works_ahead = False
            self._waiting.clear()

    def _compile_known(self) -> None:
        with self._compiling:
            while self._waiting and not self._is_ending.is_set():
                self._waiting.pop(0)()

    def _lose_thread(self) -> None:
        self.works_ahead, self._thread, self._known, self._waiting = False, None, set(), []
        self._starting = threading.Lock()

    def _end(self) -> None:
        """LLVM must not be running when its library is unloaded."""
        self._is_ending.set()
        if self._thread:
            self._thread.join()


def _can_compile() -> bool:
    return os.environ.get("NUMBA_DISABLE_JIT", "0") == "0" and find_spec("numba") is not None


tiers = Tiers()
