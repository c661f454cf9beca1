"""Commands that turn a stream's rows into estimates."""

from __future__ import annotations

import sys
import threading
from contextlib import ExitStack
from typing import TYPE_CHECKING

import click

import tdstream
from tdstream.cli import options, output, processes
from tdstream.cli.answers import caption, facts

if TYPE_CHECKING:
    from tdstream.service.client import Client


@click.command()
@click.argument("name")
@click.option("--burst", is_flag=True, help="Drain the stream, publish, and exit.")
@click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="For BLAS.  [default: one core in four]")
@click.option("--metrics-port", type=click.IntRange(1, 65535), metavar="PORT", help="Serve Prometheus metrics.")
@click.option("--metrics-host", default="127.0.0.1", metavar="HOST", help="Any but loopback needs a token.")
@click.option("--token", envvar="TDSTREAM_TOKEN", show_envvar=True, help="What readers of the metrics must present.")
@click.option("--until-stdin-closes", is_flag=True, help="Stop with the parent process that holds the input open.")
@options.allow_option
@options.pass_client
def learn(
    client: Client,
    name: str,
    burst: bool,
    threads: int | None,
    metrics_port: int | None,
    metrics_host: str,
    token: str | None,
    until_stdin_closes: bool,
) -> None:
    """Run a stream's models until stopped.

    Start several to share the shards or to stand by. SIGTERM and Ctrl-C stop it after a last checkpoint.
    """
    from tdstream.cli.isolation import user_code_apart

    output.log_to_stderr()
    with processes.stop_on_signal() as stop, user_code_apart(), ExitStack() as stack:
        learner = tdstream.Learner(client, name, threads=threads)
        if metrics_port:
            from tdstream.web.app import serving_metrics

            stack.enter_context(serving_metrics(client, [name], metrics_port, metrics_host, token))
        if until_stdin_closes:
            threading.Thread(target=_stop_at_end_of_input, args=[stop], daemon=True).start()
        stack.enter_context(output.watch_count(f"Learning {name}", lambda: learner.transitions))
        learner.run(stop, burst=burst)
    click.echo(f"Learned {output.counted(learner.transitions, 'transition')}.")


def _stop_at_end_of_input(stop: threading.Event) -> None:
    # Unbuffered: a thread that is blocked in sys.stdin's own reader aborts the interpreter's shutdown.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
        stdin.read()
    stop.set()


@click.command()
@click.argument("name")
@click.option("--model", metavar="MODEL", help="Which lspi model.  [default: the first]")
@click.option("--out", type=click.Path(dir_okay=False), metavar="FILE.npz", help="Also save the policy.")
@options.allow_option
@options.json_option
@options.pass_client
def improve(client: Client, name: str, model: str | None, out: str | None, as_json: bool) -> None:
    """Run LSPI on the retained samples and publish the policy."""
    with output.progress(f"Improving {name}"):
        policy = client.open(name).improve(model)
    if out:
        policy.save(out)
    if as_json:
        output.print_json(facts(policy) | {"outcome": policy.outcome, "iterations": policy.iterations})
    else:
        click.echo(caption(policy))
