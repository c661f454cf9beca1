"""Commands that ask an estimate, whether it is published on a stream or saved in a file."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import numpy as np

import tdstream
from tdstream.cli import named, options, output
from tdstream.cli.answers import answer, answer_table, caption, coefficient_table, facts, gain_lines
from tdstream.cli.moments import MOMENT
from tdstream.errors import InputError
from tdstream.estimators.tables import every_state
from tdstream.numerics.jackknife import DEFAULT_LEVEL

if TYPE_CHECKING:
    from tdstream.data.named import NamedState
    from tdstream.data.numbers import Array
    from tdstream.data.schema import Schema
    from tdstream.estimators.estimate import Estimate
    from tdstream.service.client import Client
    from tdstream.service.stream import Stream
    from tdstream.spec import Spec

MOST_LISTED = 1000


level_option = click.option(
    "--level", default=DEFAULT_LEVEL, type=click.FloatRange(0, 1, True, True), metavar="P", help="Of the intervals."
)


class Source(NamedTuple):
    estimate: Estimate
    stream: Stream | None

    @property
    def spec(self) -> Spec | None:
        return self.stream.spec if self.stream else None


def is_file(name: str) -> bool:
    return name.endswith(".npz") or os.sep in name


def pass_estimate(command: options.Command) -> options.Command:
    """As `pass_source`, for a command that takes just the `estimate`."""
    return pass_source(functools.wraps(command)(lambda source, **rest: command(estimate=source.estimate, **rest)))


def pass_source(command: options.Command) -> options.Command:
    """Adds NAME and the options that choose an estimate, and gives the command that `source`."""

    @click.argument("name")
    @options.model_option
    @click.option("--fresh", is_flag=True, help="Cover everything acknowledged so far. It needs a live learner.")
    @click.option("--timeout", default=30.0, type=click.FloatRange(0), metavar="SECONDS", help="The wait for --fresh.")
    @click.option("--at", type=MOMENT, help="As it was published then: a time, or an age such as 10m, 3h or 2d.")
    @options.allow_option
    @options.server_options
    @functools.wraps(command)
    def found(
        name: str, model: str | None, fresh: bool, at: float | None, timeout: float, url: str | None, cluster: bool,
        **arguments: Any,
    ) -> None:  # fmt: skip
        if is_file(name):
            if model or fresh or at is not None:
                raise click.UsageError("--model, --fresh and --at are for streams; a file holds one finished estimate")
            from tdstream.estimators.estimate import load

            source = Source(load(name), None)
        else:
            with tdstream.connect(url, cluster=cluster) as client:
                stream = client.open(name)
                source = Source(stream.estimate(model, fresh=fresh, at=at, timeout=timeout), stream)
        command(source=source, **arguments)

    return found


# Unknown options are let through because a negative state looks like one.
@click.command(context_settings={"ignore_unknown_options": True})
@pass_estimate
@click.argument("words", metavar="[STATE]...", nargs=-1)
@level_option
@options.json_option
def value(estimate: Estimate, words: tuple[str, ...], level: float, as_json: bool) -> None:
    """Print the values of states, and a policy's actions.

    NAME is a stream, or a saved FILE.npz. A STATE is a number, a label, or a vector such as 0.1,-2. Named states are
    given as tier=plus minutes=310, as JSON objects, or in a file. With none, every discrete state or cell of a table is
    printed; with -, states are read from standard input.
    """
    states, shown = states_in(words, estimate)
    columns = answer(estimate, states, level)
    if as_json:
        output.print_json({"states": _plain_states(states, estimate.schema), **columns, **facts(estimate)})
    else:
        click.echo(answer_table(estimate, shown, columns, level))
        output.note("\n".join([*gain_lines(estimate, level), caption(estimate)]))


def states_in(words: Sequence[str], estimate: Estimate) -> tuple[Array, dict[str, list[str]]]:
    """In normal form, and as columns to show."""
    if fields := estimate.schema.named:
        states = named.typed_states(words, estimate, fields) if words else _table_states(estimate, fields)
        return states, named.as_text(states, fields)
    names, states = _parse_states(words, estimate.schema)
    return states, {"state": names}


@click.command()
@pass_estimate
@options.json_option
def coefficients(estimate: Estimate, as_json: bool) -> None:
    """Print an estimate's coefficients.

    NAME is a stream, or a saved FILE.npz. A feature that was never visited has no data: its coefficient is arbitrary.
    """
    if as_json:
        columns = {"coefficients": estimate.coefficients, "names": estimate.coefficient_names}
        output.print_json({**columns, "visited": estimate.visited, **facts(estimate)})
        return
    click.echo(coefficient_table(estimate))
    output.note(caption(estimate))


@click.command()
@click.argument("name")
@options.allow_option
@options.json_option
@options.pass_client
def rank(client: Client, name: str, as_json: bool) -> None:
    """Rank a stream's models by their held-out error.

    It compares the models that keep statistics, as of their latest checkpoints, and says when a gap may be noise.
    """
    from tdstream.estimators import ranking
    from tdstream.numerics.sums import Sums

    stream = client.open(name)
    estimators = {key: model.estimator for key, model in stream.spec.models.items()}
    names = [key for key, kind in estimators.items() if kind.keeps is Sums and not kind.needs_all_samples]
    with output.progress(f"Ranking {name}"):
        rankings = ranking.rank({key: stream.statistics(key) for key in names})
    if not rankings:
        raise click.ClickException(
            f"{name} has nothing to rank: that needs two models that keep statistics, as lstd does, with the same "
            "gamma and half_life, and enough of the same rows"
        )
    if as_json:
        output.print_json([each.as_dict() for each in rankings])
    else:
        click.echo("\n\n".join(map(str, rankings)))


def _table_states(estimate: Estimate, fields: NamedState) -> Array:
    states = every_state(estimate)
    if states is None or len(states) > MOST_LISTED:
        raise click.UsageError(f"give one or more states, such as {named.example(fields)}, or a file of them")
    return states


def _parse_states(words: Sequence[str], schema: Schema) -> tuple[list[str], Array]:
    """The states' names for display, and the states in normal form."""
    names = _names(words, schema)
    try:
        return names, schema.check_states(names if schema.labels else [_numbers(name, schema) for name in names])
    except InputError as error:
        raise InputError(f"state {names[error.row or 0]}: {error.problem}") from None


def _plain_states(states: Array, schema: Schema) -> Any:
    """The states for JSON: labels where the stream has them."""
    if schema.named:
        return named.as_objects(states, schema.named)
    return np.take(schema.labels, states) if schema.labels else states


def _names(words: Sequence[str], schema: Schema) -> list[str]:
    for word in words:
        if word.startswith("--") and word not in schema.label_numbers:
            raise click.NoSuchOption(word)
    if not words:
        if schema.states is None or schema.states > MOST_LISTED:
            raise click.UsageError(f"give one or more states, such as {','.join('0' * min(schema.width, 8))}")
        return list(schema.labels or map(str, schema.all_states))
    if list(words) == ["-"]:
        return [line.strip() for line in sys.stdin if line.strip()]
    if len(words) == schema.width > 1 and all(len(_pieces(word)) == 1 for word in words):
        return [",".join(_pieces(" ".join(words)))]
    return list(words)


def _pieces(text: str) -> list[str]:
    return text.strip("[]() ").replace(",", " ").split()


def _numbers(name: str, schema: Schema) -> list[float]:
    try:
        numbers = [int(piece) if re.fullmatch(r"-?\d{1,15}", piece) else float(piece) for piece in _pieces(name)]
    except ValueError:
        numbers = []
    if len(numbers) != schema.width:
        expected = "a number" if schema.width == 1 else f"{schema.width} numbers separated by commas"
        raise click.ClickException(f"state {name!r}: expected {expected}")
    return numbers
