"""A stream with a real server, learner and worker processes, all gone afterwards."""

from __future__ import annotations

import secrets
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import tdstream
from tdstream.cli.child import child
from tdstream.errors import ServiceError

if TYPE_CHECKING:
    from subprocess import Popen

    from tdstream.service.client import Client


class Rig:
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

    def _start(self, command: str, *arguments: str) -> Popen[bytes]:
        return self._cleanup.enter_context(child(self._client, [command, self.stream.name, *arguments], self._output))

    def _failure(self, who: str, process: Popen[bytes]) -> ServiceError:
        self._output.seek(0)
        errors = [line.strip() for line in self._output if "Error" in line]
        return ServiceError(f"{who} ended with status {process.returncode}. {''.join(errors[-1:])}")


@contextmanager
def running(spec: Mapping[str, Any], url: str | None = None, cluster: bool = False) -> Iterator[Rig]:
    """With no URL the server is a throwaway one. The stream gets a name of its own, so that no other is touched."""
    from tdstream.store.local import LocalServer

    with ExitStack() as cleanup:
        if not url:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tdstream-"))
            url, cluster = cleanup.enter_context(LocalServer(folder)).url, False
        yield Rig(cleanup.enter_context(tdstream.connect(url, cluster=cluster)), spec, cleanup)
