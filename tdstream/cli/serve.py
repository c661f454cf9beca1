"""The command that runs everything for one machine."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

import tdstream
from tdstream.cli import common

if TYPE_CHECKING:
    from tdstream.service.client import Client

log = logging.getLogger(__name__)

STOP_SECONDS = 30  # for the learner's last checkpoint
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1, 30  # before a learner that has ended is started again


@click.command()
@click.argument("spec_file", metavar="SPEC")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="PORT", help="0 picks a free one.")
@click.option("--host", default="127.0.0.1", metavar="HOST", help="Any but loopback needs a token.")
@click.option("--token", envvar="TDSTREAM_TOKEN", show_envvar=True, help="What every caller must present.")
@click.option("--no-learner", is_flag=True, help="Only answer; another process learns.")
@common.allow_option
@common.server_options
def serve(
    spec_file: str, port: int, host: str, token: str | None, no_learner: bool, url: str | None, cluster: bool
) -> None:
    """Learn a stream and answer over HTTP, with a live page.

    It creates the stream if need be, and runs until SIGTERM or Ctrl-C. The learner is a process of its own, so it
    cannot hold up queries, and it is started again if it ends.
    """
    from tdstream.web.app import serving
    from tdstream.web.server import listen

    common.log_to_stderr()
    spec = tdstream.load_spec(spec_file)
    with (
        common.stop_on_signal() as stop,
        listen(host, port, token) as listener,
        tdstream.connect(url, cluster=cluster) as client,
    ):
        client.create(spec)
        with serving(client, spec.name, listener, token) as address:
            click.echo(f"Serving {spec.name} at {address} from {client.display_url}. Ctrl-C stops.")
            if no_learner:
                stop.wait()
            else:
                _keep_learning(client, spec.name, stop)


def _keep_learning(client: Client, name: str, stop: threading.Event) -> None:
    pause = SHORTEST_PAUSE_SECONDS
    while not stop.is_set():
        started = time.monotonic()
        with _learner(client, name) as learner:
            while learner.poll() is None:
                if stop.wait(0.2):
                    return
        if time.monotonic() - started > LONGEST_PAUSE_SECONDS:
            pause = SHORTEST_PAUSE_SECONDS
        log.warning("the learner ended with status %d; starting another in %d s", learner.returncode, pause)
        stop.wait(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


@contextmanager
def _learner(client: Client, name: str) -> Iterator[subprocess.Popen[bytes]]:
    from tdstream.features.code import allowed_names

    allowed = [f"--allow={function}" for function in allowed_names()]
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "tdstream", "learn", name, "--until-stdin-closes", *allowed],
        env=os.environ | {"TDSTREAM_URL": client.url, "TDSTREAM_CLUSTER": str(client.cluster)},
        stdin=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                process.kill()
