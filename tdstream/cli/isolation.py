"""Runs the user's functions in processes of their own.

A function that hangs in C code holds the interpreter lock, and one that crashes ends its process. Here either costs
only the thread that waits for it, which is a model's own.
"""

import multiprocessing
import os
import pickle
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from tdstream.errors import DeadlineError, UserCodeError
from tdstream.features import code
from tdstream.features.base import Features
from tdstream.features.catalog import from_description


@contextmanager
def user_code_apart(most_seconds: float | None = None) -> Iterator[None]:
    """For a command, all of whose user's code can be imported by name.

    A call that takes longer than `most_seconds` is ended. So is any that outlasts the block, with its thread.
    """
    idle, everyone, is_over = defaultdict[str, list[_Worker]](list), set[_Worker](), False

    def run(name: str, function: Callable[[Any], Any], states: Any) -> Any:
        try:
            worker = idle[name].pop()
        except IndexError:
            everyone.add(worker := _Worker(name))
        try:
            if is_over:
                raise SystemExit
            result = worker.call(function, states, most_seconds)
        except BaseException as error:
            worker.end()
            everyone.discard(worker)
            raise SystemExit if is_over else error from None
        idle[name].append(worker)
        if isinstance(result, UserCodeError):
            raise result
        return result

    before, code.run = code.run, run
    try:
        yield
    finally:
        code.run, is_over = before, True
        for worker in list(everyone):
            worker.end()


class _Worker:
    """A process that runs one function, or the `rows` of one family, a call at a time."""

    def __init__(self, name: str) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would copy other threads' locks
        self._name = name
        self._function: Callable[[Any], Any] | None = None
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(name, theirs))
        with theirs:
            self._process.start()

    def call(self, function: Callable[[Any], Any], states: Any, most_seconds: float | None) -> Any:
        if function != self._function:  # loading has no limit, since a slow import would then never finish
            owner = getattr(function, "__self__", None)
            family = owner.stored() if isinstance(owner, Features) and owner.kind == self._name else None
            if error := self._ask("load", family, None):
                return error
            self._function = function
        return self._ask("call", states, most_seconds)

    def _ask(self, what: str, argument: Any, most_seconds: float | None) -> Any:
        try:
            self._pipe.send((what, argument))
            if self._pipe.poll(most_seconds):
                return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            raise UserCodeError(f"{self._name} ended its process, with status {self._process.exitcode}") from None
        raise DeadlineError(f"{self._name} has not returned in {most_seconds:g} s")

    def end(self) -> None:
        self._process.kill()
        self._process.join()


def _work(name: str, pipe: Connection) -> None:
    _end_only_with_parent()
    code.allow(name)
    function: Callable[[Any], Any] = code.UserFunction(name)

    def answer(request: tuple[str, Any]) -> bytes:
        nonlocal function
        what, argument = request
        if what == "call":
            return pickle.dumps(function(argument), pickle.HIGHEST_PROTOCOL)
        function = from_description(argument).rows if argument else code.UserFunction(name).resolve()
        return pickle.dumps(None)

    with suppress(EOFError, OSError):
        while True:
            try:
                pipe.send_bytes(code.run_here(name, answer, pipe.recv()))
            except UserCodeError as error:
                pipe.send(error)


def _end_only_with_parent() -> None:
    """The parent stops in its own time. If it is killed, SIGIO ends even a process that hangs in C code."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux" and (parent := multiprocessing.parent_process()):
        import fcntl

        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
