"""Stopping this process cleanly, and running other commands as its children."""

from __future__ import annotations

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, TYPE_CHECKING, Any

import tdstream
from tdstream.errors import ServiceError

if TYPE_CHECKING:
    from tdstream.service.client import Client

STOP_SECONDS = 30  # for a learner's last checkpoint


@contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """An event that SIGTERM or Ctrl-C sets. A second signal interrupts the clean stop."""
    stop = threading.Event()

    def handle(_number: int, _frame: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        # Setting it here could deadlock: the handler may have interrupted stop.wait() while that held the lock.
        threading.Thread(target=stop.set).start()

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def child(client: Client, arguments: Sequence[str], output: IO[Any] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Runs another tdstream command on the same server, until the block ends. Its input closes if this process dies."""
    same_modules = {"PYTHONPATH": os.pathsep.join(sys.path)}  # the user's functions may lie beside the spec
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "tdstream", *arguments],
        # A URL may hold a password, and other users can read a command line.
        env=os.environ | {"TDSTREAM_URL": str(client.url), "TDSTREAM_CLUSTER": str(client.cluster)} | same_modules,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,  # Ctrl-C reaches only the parent, which stops its children in order
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                process.kill()


class TemporaryService:
    """A stream with a learner process, for a demonstration. `temporary_service` makes one."""

    def __init__(self, client: Client, spec: Mapping[str, Any], cleanup: ExitStack) -> None:
        self.stream = client.create({**spec, "name": f"{spec['name']}-{secrets.token_hex(4)}"})
        cleanup.callback(client.delete, self.stream.name)
        self._client = client
        self._cleanup = cleanup
        self._output = cleanup.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        self._learner = self._start("learn", "--until-stdin-closes")

    def await_learner(self) -> None:
        while not self.stream.has_learner():
            if self._learner.poll() is not None:
                raise self._failure("the learner", self._learner)
            time.sleep(0.05)

    def simulate(self, workers: list[list[str]]) -> None:
        """Runs one `tdstream simulate` for each list of arguments, all at once, to their ends."""
        for worker in [self._start("simulate", *arguments) for arguments in workers]:
            if worker.wait():
                raise self._failure("a worker", worker)

    def _start(self, command: str, *arguments: str) -> subprocess.Popen[bytes]:
        return self._cleanup.enter_context(child(self._client, [command, self.stream.name, *arguments], self._output))

    def _failure(self, who: str, process: subprocess.Popen[bytes]) -> ServiceError:
        self._output.seek(0)
        errors = [line.strip() for line in self._output if "Error" in line]
        return ServiceError(f"{who} ended with status {process.returncode}. {''.join(errors[-1:])}")


@contextmanager
def temporary_service(
    spec: Mapping[str, Any], url: str | None = None, cluster: bool = False
) -> Iterator[TemporaryService]:
    """Removes all that it made on the way out. The stream gets a name of its own, so that no other is touched.

    With no URL the server is a throwaway one.
    """
    with ExitStack() as cleanup:
        if not url:
            from tdstream.store.local import LocalServer

            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tdstream-"))
            url, cluster = cleanup.enter_context(LocalServer(folder)).url, False
        yield TemporaryService(cleanup.enter_context(tdstream.connect(url, cluster=cluster)), spec, cleanup)
