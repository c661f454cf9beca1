"""The command that runs everything for one machine."""

from __future__ import annotations

import gc
import logging
import math
import re
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

import click

import tdstream
from tdstream.cli import options, output, processes
from tdstream.cli.processes import child
from tdstream.errors import TdstreamError

if TYPE_CHECKING:
    from tdstream.service.client import Client
    from tdstream.service.stream import Stream

log = logging.getLogger(__name__)

START_SECONDS = 10
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1, 30  # before a learner that has ended is started again
HUNG_SECONDS = 10  # after a learner's lease has lapsed
LEAVING_SECONDS = 2  # the same, once it has been told to stop


def _prefix(_context: click.Context, _option: click.Parameter, given: str | None) -> str:
    prefix = f"/{given or ''}".replace("//", "/", 1).rstrip("/")
    if not re.fullmatch(r"(/\w[\w.~-]*)*", prefix, re.ASCII) or prefix.split("/")[1:2] in (["streams"], ["static"]):
        raise click.BadParameter("expected a path such as /values, which does not start with /streams or /static")
    return prefix


@click.command()
@click.argument("spec_file", metavar="SPEC")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="PORT", help="0 picks a free one.")
@click.option("--host", default="127.0.0.1", metavar="HOST", help="Any but loopback needs a token.")
@click.option("--token", envvar="TDSTREAM_TOKEN", show_envvar=True, help="What every caller must present.")
@click.option("--prefix", callback=_prefix, metavar="/PATH", help="Also answer under this path, for a proxy.")
@click.option("--no-learner", is_flag=True, help="Only answer; another process learns.")
@options.allow_option
@options.server_options
def serve(
    spec_file: str,
    port: int,
    host: str,
    token: str | None,
    prefix: str,
    no_learner: bool,
    url: str | None,
    cluster: bool,
) -> None:
    """Learn a stream and answer over HTTP, with a live page.

    It creates the stream if need be, and runs until SIGTERM or Ctrl-C. The learner is a process of its own, so it
    cannot hold up queries, and it is started again if it ends or hangs.
    """
    from tdstream.cli.isolation import user_code_apart
    from tdstream.web.app import serving
    from tdstream.web.server import listen
    from tdstream.web.watch import USER_CODE_SECONDS

    output.log_to_stderr()
    spec = tdstream.load_spec(spec_file)
    with (
        processes.stop_on_signal() as stop,
        user_code_apart(USER_CODE_SECONDS),
        listen(host, port, token) as listener,
        tdstream.connect(url, cluster=cluster) as client,
    ):
        stream = client.create(spec)
        with (
            nullcontext() if no_learner else _learning(client, stream, stop),
            serving(client, spec.name, listener, token, prefix) as address,
        ):
            gc.freeze()  # or each large request's lists would set the collector walking all that was imported
            click.echo(f"Serving {spec.name} at {address} from {client.display_url}. Ctrl-C stops.")
            stop.wait()


@contextmanager
def _learning(client: Client, stream: Stream, stop: threading.Event) -> Iterator[None]:
    """Keeps a learner running. It waits for the first to report, so that even the first query can be fresh."""
    done = threading.Event()
    restarter = threading.Thread(target=_keep_learning, args=(client, stream.name, done), name="learner", daemon=True)
    restarter.start()
    try:
        deadline = time.monotonic() + START_SECONDS
        while not (stream.has_learner() or time.monotonic() > deadline or stop.wait(0.02)):
            pass
        yield
    finally:
        done.set()
        restarter.join()


def _keep_learning(client: Client, name: str, stop: threading.Event) -> None:
    from tdstream.features.code import allowed_names

    arguments = ["learn", name, "--until-stdin-closes", *(f"--allow={function}" for function in allowed_names())]
    pause, patience = SHORTEST_PAUSE_SECONDS, HUNG_SECONDS
    while not stop.is_set():
        started = time.monotonic()
        with child(client, arguments) as learner:
            if _hangs(learner, client, name, stop, patience):
                log.error("the learner has stopped responding, and is killed")
                learner.kill()
                patience *= 2  # it may have been one long step, which the next learner must be able to finish
        if stop.is_set():
            return
        if time.monotonic() - started > LONGEST_PAUSE_SECONDS:
            pause = SHORTEST_PAUSE_SECONDS
        log.warning("the learner ended with status %d; starting another in %d s", learner.returncode, pause)
        stop.wait(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def _hangs(learner: subprocess.Popen[bytes], client: Client, name: str, stop: threading.Event, patience: float) -> bool:
    """Watches a learner until it ends, or has been off the stream's roll for too long. It passes `stop` on."""
    identity, seen, deadline = f"{socket.gethostname()}:{learner.pid}", math.inf, math.inf
    while learner.poll() is None:
        if stop.is_set() and deadline == math.inf:
            learner.terminate()
            patience, deadline = LEAVING_SECONDS, time.monotonic() + processes.STOP_SECONDS
        try:
            if identity in client.open(name).learners():
                seen = time.monotonic()
        except TdstreamError:  # the server's silence is not the learner's
            seen = max(seen, time.monotonic())
        if time.monotonic() > min(seen + patience, deadline):
            return True
        with suppress(subprocess.TimeoutExpired):
            learner.wait(0.25)
    return False
