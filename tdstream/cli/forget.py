"""The `forget` command."""

from __future__ import annotations

import sys
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from tdstream.cli.moments import MOMENT
from tdstream.cli.options import json_option, pass_client
from tdstream.cli.output import cell, counted, note, print_json, print_table, progress
from tdstream.data.numbers import LARGEST
from tdstream.errors import UnavailableError
from tdstream.service.moments import spelled

if TYPE_CHECKING:
    from tdstream.service.admin.forgetting import Forgotten
    from tdstream.service.client import Client

SHOWN_WRITERS = 10


def _bounds(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, Any] | None:
    bounds = {}
    for text in given:
        key, _, pair = text.rpartition("=")
        try:
            low, high = pair.split(":")
            bounds[key] = [float(low or -LARGEST), float(high or LARGEST)]
        except ValueError:
            raise click.BadParameter(f"expected KEY=LOW:HIGH, such as reward=-10:10, got {text!r:.60}") from None
    return bounds or None


@click.command()
@click.argument("name")
@click.option("--writer", help="Only rows that came under this name.")
@click.option("--since", type=MOMENT, help="Only rows that came then or later: a time, or an age such as 10m.")
@click.option("--until", type=MOMENT, help="Only rows that came before then.")
@click.option("--row", metavar="ID", help="One row, as status or an export names it.")
@click.option(
    "--outside",
    multiple=True,
    callback=_bounds,
    metavar="KEY=LOW:HIGH",
    help="Only rows outside these bounds, such as reward=-10:10. Either end may be left out.",
)
@click.option("--keep-traces", is_flag=True, help="Drop whole periods even where traces ran across their ends.")
@click.option("--force", is_flag=True, help="Where it cannot be exact, relearn the retained rows and lose the rest.")
@click.option("--yes", "-y", is_flag=True, help="Go ahead. Without this or a terminal, it only shows what it would do.")
@json_option
@pass_client
def forget(client: Client, name: str, yes: bool, as_json: bool, **choice: Any) -> None:
    """Take a writer, a period or stray rows out of every model.

    It shows what it will remove, and asks. Learners and writers keep running.
    """
    stream = client.open(name)
    with progress("Looking for the rows"):
        outcome = stream.forget(**choice, preview=True)
    if not as_json:
        _show(outcome)
    if outcome.rows or choice["force"]:
        if yes or (sys.stdin.isatty() and click.confirm("Forget them? It cannot be undone.", abort=True, err=True)):
            choice["until"] = outcome.until
            try:
                with progress("Rebuilding the models"):
                    outcome = stream.forget(**choice)
            except UnavailableError as error:
                raise UnavailableError(
                    f"{error}. The forget was recorded in full or not at all: if it was, `tdstream status {name}` "
                    "lists it under `forgotten`. It is safe to repeat the command; add "
                    f"--until={spelled(outcome.until)} to spare rows that have come since"
                ) from error
            later = f" The models answer as before until a learner has rebuilt them; see `tdstream status {name}`."
            note(f"Forgot {counted(outcome.rows, 'row')}.{later * (not outcome.is_done)}")
        else:
            note("Nothing was changed. Give --yes to forget them.")
    if as_json:
        print_json(outcome)


def _show(outcome: Forgotten) -> None:
    when = (
        f"; those retained came from {spelled(outcome.first)} to {spelled(outcome.last)}"
        if outcome.first and outcome.last
        else ""
    )
    click.echo(f"Found {counted(outcome.rows, 'row')}{when}.")
    if outcome.writers:
        print_table(
            ["writer", "rows"],
            ([name or "(no name)", rows] for name, rows in islice(outcome.writers.items(), SHOWN_WRITERS)),
        )
    if len(outcome.writers) > SHOWN_WRITERS:
        click.echo(f"and {len(outcome.writers) - SHOWN_WRITERS:,} more writers")
    for line in [
        *(f"Model {model} {fate}" for model, fate in outcome.models.items()),
        *(f"Note: {each}" for each in outcome.notes),
    ]:
        click.echo(f"{cell(line)}.")
