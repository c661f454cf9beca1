"""Another tdstream command, as a child process on the same server."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdstream.service.client import Client

STOP_SECONDS = 30  # for a learner's last checkpoint


@contextmanager
def child(client: Client, arguments: Sequence[str], output: IO[Any] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """It is stopped on the way out. Its input stays open for as long as this process lives."""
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
