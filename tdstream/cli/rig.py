"""A stream with a real server, learner and worker processes, all gone afterwards."""

from __future__ import annotations

import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import tdstream
from tdstream.errors import ServiceError

if TYPE_CHECKING:
    from tdstream.service.client import Client

STOP_SECONDS = 20


class Rig:
    def __init__(self, client: Client, spec: dict[str, Any], cleanup: ExitStack) -> None:
        self.stream = client.create(spec | {"name": f"{spec['name']}-{secrets.token_hex(4)}"})
        cleanup.callback(client.delete, self.stream.name)
        self._cleanup = cleanup
        # A URL may hold a password, and other users can read a command line.
        self._environment = os.environ | {"TDSTREAM_URL": client.url, "TDSTREAM_CLUSTER": str(client.cluster)}
        self._learner = self._start("learn", "--until-stdin-closes")

    def await_learner(self) -> None:
        while not self.stream.has_learner():
            if self._learner.process.poll() is not None:
                raise self._learner.failure()
            time.sleep(0.05)

    def simulate(self, workers: list[list[str]]) -> None:
        """Runs one `tdstream simulate` for each list of arguments, all at once, to their ends."""
        for child in [self._start("simulate", *arguments) for arguments in workers]:
            if child.process.wait():
                raise child.failure()

    def _start(self, command: str, *arguments: str) -> _Child:
        child = _Child([command, self.stream.name, *arguments], self._environment)
        self._cleanup.callback(child.stop)
        return child


class _Child:
    def __init__(self, arguments: list[str], environment: dict[str, str]) -> None:
        self._command = arguments[0]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by stop)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tdstream", *arguments],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C reaches only the parent, which stops its children in order
        )

    def failure(self) -> ServiceError:
        self._log.seek(0)
        last_words = self._log.read().strip().rpartition("\n")[2]
        return ServiceError(f"`tdstream {self._command}` ended with status {self.process.returncode}: {last_words}")

    def stop(self) -> None:
        with self._log, self.process:
            self.process.terminate()
            try:
                self.process.wait(STOP_SECONDS)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                self.process.kill()


@contextmanager
def running(spec: dict[str, Any], url: str | None = None, cluster: bool = False) -> Iterator[Rig]:
    """With no URL the server is a throwaway one. The stream gets a name of its own, so that none is touched."""
    from tdstream.store.local import LocalServer

    with ExitStack() as cleanup:
        if url is None:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tdstream-"))
            url, cluster = cleanup.enter_context(LocalServer(folder)).url, False
        yield Rig(cleanup.enter_context(tdstream.connect(url, cluster=cluster)), spec, cleanup)
