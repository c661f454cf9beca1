"""The `simulate` command."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import click

from tdstream.cli import options, output, processes
from tdstream.errors import InputError
from tdstream.sim import first_episodes, first_transitions
from tdstream.sim.sources import PROBLEMS, open_source

if TYPE_CHECKING:
    from tdstream.data.transitions import Transitions
    from tdstream.service.client import Client
    from tdstream.service.stream import Stream

SENDS_A_SECOND = 20
EPSILON = 0.1
FOLLOWING_LANES = 8  # with more, a policy would be replaced before its episodes had ended
count = click.IntRange(1, 2**62)


@click.command(epilog=f"Problems: {', '.join(PROBLEMS)}.")
@click.argument("name")
@click.argument("problem", required=False)
@click.option("--transitions", type=count, metavar="N", help="Stop after this many.")
@click.option("--episodes", type=count, metavar="N", help="Stop after this many whole episodes.")
@click.option("--rate", type=count, metavar="N", help="Transitions a second, at most.")
@click.option("--lanes", type=click.IntRange(1, 65_536), metavar="N", help="Copies of the problem to run at once.")
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Give each worker its own.  [default: random]")
@click.option("--follow", is_flag=True, help="Act on the latest published policy, and at random until there is one.")
@click.option(
    "--epsilon", type=click.FloatRange(0, 1), metavar="P", help=f"Share of random actions.  [default: {EPSILON}]"
)
@click.option("--model", metavar="MODEL", help="Whose policy to follow.")
@options.allow_option
@options.pass_client
def simulate(
    client: Client,
    name: str,
    problem: str | None,
    transitions: int | None,
    episodes: int | None,
    rate: int | None,
    lanes: int | None,
    seed: int | None,
    follow: bool,
    epsilon: float | None,
    model: str | None,
) -> None:
    """Feed a stream from a reference problem or Gymnasium.

    PROBLEM is one of those below, sized to the stream, or a Gymnasium id such as CartPole-v1. It can be left out when
    the stream is named after one. With no limit, it runs until stopped.
    """
    stream = client.open(name)
    if problem is None and name not in PROBLEMS and not re.search(r"-v\d+$", name):
        raise click.UsageError(f"name a problem: {', '.join(PROBLEMS)}, or a Gymnasium id such as CartPole-v1")
    if not follow and (model or epsilon is not None):
        raise click.UsageError("--epsilon and --model say how to --follow: pass that too")
    with processes.stop_on_signal() as stop, ExitStack() as stack:
        policy, most_lanes = None, _most_lanes(transitions, rate)
        if follow:
            policy = stack.enter_context(stream.follow(model, EPSILON if epsilon is None else epsilon, seed, wait=True))
            most_lanes = min(most_lanes, FOLLOWING_LANES)
        opened = open_source(problem or name, stream.spec.schema, seed, policy, lanes, most_lanes)
        source = stack.enter_context(opened)
        batches = source.batches
        if episodes:
            if source.endless:
                raise click.UsageError(f"{problem or name} never ends, so it has no episodes: use --transitions")
            batches = first_episodes(batches, episodes, source.lanes)
        if transitions:
            batches = first_transitions(batches, transitions)
        started = time.monotonic()
        sent = _send(stream, _paced(batches, rate, stop) if rate else batches, transitions, stop)
    click.echo(f"Sent {sent:,} transitions to {name} in {output.span(time.monotonic() - started)}.")


def _most_lanes(transitions: int | None, rate: int | None) -> int:
    """Few enough that each lane gets well past its start, and that a slow worker's batches are not stale."""
    return max(1, min((transitions or 2**62) // 2000, (rate or 2**62) // 200))


def _paced(batches: Iterable[Transitions], rate: int, stop: threading.Event) -> Iterator[Transitions]:
    size, due = max(1, rate // SENDS_A_SECOND), time.monotonic()
    for batch in batches:
        for start in range(0, len(batch), size):
            part = batch[start : start + size]
            # Time lost to an outage is not made up in a burst.
            due = max(due, time.monotonic() - 1) + len(part) / rate
            stop.wait(due - time.monotonic())
            yield part


def _send(stream: Stream, batches: Iterable[Transitions], total: int | None, stop: threading.Event) -> int:
    sent = 0
    with output.progress(f"Sending to {stream.name}", total) as advance, stream.writer() as writer:
        for batch in batches:
            try:
                writer.extend(batch)
            except InputError as error:
                raise InputError(f"the problem does not fit {stream.name}'s spec: {error}") from None
            sent += len(batch)
            advance(len(batch))
            if stop.is_set():
                break
    return sent
