"""Runs the user's functions in processes of their own.

A function that hangs in C code holds the interpreter lock, and one that crashes ends its process. Here either costs
only the thread that waits for it, which is a model's own.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from tdstream.cli.precedents import Examples, Precedents, shared_precedents
from tdstream.errors import DeadlineError, UserCodeError
from tdstream.features import code
from tdstream.features.base import Features
from tdstream.features.catalog import from_description

LEAVING_SECONDS = 2  # for a process to run the user's clean-up, before it is killed with all that it started
_HAS_GROUPS = sys.platform != "win32"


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
            precedents.check_source(name)
            everyone.add(worker := _Worker(name, precedents))
        try:
            if is_over:
                raise SystemExit
            result = worker.call(function, states, most_seconds)
        except _Raised as raised:
            idle[name].append(worker)
            raise raised.args[0] from None
        except BaseException as error:
            _end([worker])
            everyone.discard(worker)
            raise SystemExit if is_over else error from None
        idle[name].append(worker)
        return result

    with shared_precedents() as precedents:
        for name in code.allowed_names():
            with suppress(UserCodeError):  # it stops only the models that call it
                precedents.check_source(name)
        before, code.run = code.run, run
        try:
            yield
        finally:
            code.run, is_over = before, True
            _end(list(everyone))


class _Raised(Exception):
    """Carries an error of the user's code, which leaves its process fit for another call."""


class _Worker:
    """A process that runs one function, or the `rows` of one family, a call at a time."""

    def __init__(self, name: str, precedents: Precedents) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would copy other threads' locks
        self._name, self._precedents = name, precedents
        self._function: Callable[[Any], Any] | None = None
        self._examples: dict[bytes, Examples] = {}  # by family
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(name, theirs))
        with theirs:
            self.process.start()

    def call(self, function: Callable[[Any], Any], states: Any, most_seconds: float | None) -> Any:
        if function != self._function:  # loading has no limit, since a slow import would then never finish
            owner = getattr(function, "__self__", None)
            family = owner.stored() if isinstance(owner, Features) and owner.kind == self._name else None
            self._ask("load", None, family)
            if self._function is None:
                self._precedents.check_source(self._name)
            if (key := pickle.dumps(family)) not in self._examples:
                self._examples[key] = Examples(self._precedents, self._name, family)
            self._function, self._loaded = function, self._examples[key]
        call = partial(self._ask, "call", most_seconds)
        self._loaded.check(call)
        self._loaded.note(states, result := call(states))
        self._loaded.check(call)  # another process may have given its first results meanwhile
        return result

    def _ask(self, what: str, most_seconds: float | None, argument: Any) -> Any:
        try:
            self._pipe.send((what, argument))
            has_returned = self._pipe.poll(most_seconds)
            result = self._pipe.recv() if has_returned else None
        except (EOFError, OSError):
            self.process.join(1)
            raise UserCodeError(f"{self._name} ended its process, with status {self.process.exitcode}") from None
        if not has_returned:
            raise DeadlineError(f"{self._name} has not returned in {most_seconds:g} s")
        if isinstance(result, UserCodeError):
            raise _Raised(result)
        return result


def _end(workers: Iterable[_Worker]) -> None:
    """Each process may exit by itself first. Then it is killed, with its group."""
    processes = {worker.process.pid or 0: worker.process for worker in workers}
    deadline = time.monotonic() + LEAVING_SECONDS * _HAS_GROUPS
    for pid, process in processes.items():
        if _HAS_GROUPS and process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
    for pid, process in processes.items():
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
        if _HAS_GROUPS:
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
                while os.waitpid(-pid, 0):  # as a container's first process, this one inherits them
                    pass


def _work(name: str, pipe: Connection) -> None:
    for number in signal.SIGINT, signal.SIGTERM:  # the parent stops in its own time
        signal.signal(number, lambda *_: None)
    if _HAS_GROUPS:
        _lead_a_group(pipe)
    code.allow(name)
    function: Callable[[Any], Any] = code.UserFunction(name)

    def answer(request: tuple[str, Any]) -> bytes:
        nonlocal function
        what, argument = request
        if what == "call":
            return pickle.dumps(function(argument), pickle.HIGHEST_PROTOCOL)
        function = from_description(argument).rows if argument else code.UserFunction(name).resolve()
        return pickle.dumps(None)

    with suppress(EOFError, OSError, _Dismissed):
        while True:
            try:
                pipe.send_bytes(code.run_here(name, answer, pipe.recv()))
            except UserCodeError as error:
                pipe.send(error)
    if _HAS_GROUPS:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    for helper in multiprocessing.active_children():  # or an executor's would be waited for, ahead of `atexit`
        helper.terminate()


class _Dismissed(BaseException):
    pass


def _lead_a_group(pipe: Connection) -> None:
    """All that the user's code starts will be in it. If the parent is killed, a guard ends the group in its place."""

    def dismiss(*_: object) -> None:
        raise _Dismissed

    os.setsid()
    leader, parent = os.getpid(), multiprocessing.parent_process()
    if parent and not os.fork():  # a thread could not end a call that hangs in C code
        try:
            os.dup2(parent.sentinel, 0)
            os.closerange(1, 1 << 16)
            os.read(0, 1)
            os.kill(leader, signal.SIGUSR1)
            deadline = time.monotonic() + LEAVING_SECONDS
            while os.getppid() == leader and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            os.killpg(leader, signal.SIGKILL)
    signal.signal(signal.SIGUSR1, dismiss)
    os.set_inheritable(pipe.fileno(), False)  # a helper that held it open would hide a crash
    os.register_at_fork(after_in_child=pipe.close)
