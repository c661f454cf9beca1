"""Commands that ask an estimate, whether it is published on a stream or saved in a file."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

import click

import tdstream
from tdstream.cli import common
from tdstream.cli.answers import answer, answer_table, caption, coefficient_table, facts
from tdstream.cli.states import parse_states, plain_states
from tdstream.numerics.jackknife import DEFAULT_LEVEL

if TYPE_CHECKING:
    from tdstream.estimators.estimate import Estimate


def pass_estimate(command: common.Command) -> common.Command:
    """Adds NAME and the options that choose an estimate, and gives the command that `estimate`."""

    @click.argument("name")
    @common.model_option
    @click.option("--fresh", is_flag=True, help="Cover everything acknowledged so far. It needs a live learner.")
    @click.option("--timeout", default=30.0, type=click.FloatRange(0), metavar="SECONDS", help="The wait for --fresh.")
    @common.allow_option
    @common.server_options
    @functools.wraps(command)
    def found(
        name: str, model: str | None, fresh: bool, timeout: float, url: str | None, cluster: bool, **arguments: Any
    ) -> None:
        if name.endswith(".npz") or os.sep in name:
            if model or fresh:
                raise click.UsageError("--model and --fresh are for streams; a file holds one finished estimate")
            estimate = tdstream.load(name)
        else:
            with tdstream.connect(url, cluster=cluster) as client:
                estimate = client.open(name).estimate(model, fresh=fresh, timeout=timeout)
        command(estimate=estimate, **arguments)

    return found


# Unknown options are let through because a negative state looks like one.
@click.command(context_settings={"ignore_unknown_options": True})
@pass_estimate
@click.argument("words", metavar="[STATE]...", nargs=-1)
@click.option(
    "--level", default=DEFAULT_LEVEL, type=click.FloatRange(0, 1, True, True), metavar="P", help="Of the intervals."
)
@common.json_option
def value(estimate: Estimate, words: tuple[str, ...], level: float, as_json: bool) -> None:
    """Print the values of states, and a policy's actions.

    NAME is a stream, or a saved FILE.npz. A STATE is a number, a label, or a vector such as 0.1,-2. With none, every
    discrete state is printed; with -, states are read from standard input, one a line.
    """
    names, states = parse_states(words, estimate.schema)
    columns = answer(estimate, states, level)
    if as_json:
        common.print_json({"states": plain_states(states, estimate.schema), **columns, **facts(estimate)})
    else:
        click.echo(answer_table(estimate, names, columns, level))
        common.note(caption(estimate))


@click.command()
@pass_estimate
@common.json_option
def coefficients(estimate: Estimate, as_json: bool) -> None:
    """Print an estimate's coefficients.

    NAME is a stream, or a saved FILE.npz. A feature that was never visited has no data: its coefficient is arbitrary.
    """
    if as_json:
        common.print_json({"coefficients": estimate.coefficients, "visited": estimate.visited, **facts(estimate)})
        return
    click.echo(coefficient_table(estimate))
    common.note(caption(estimate))
