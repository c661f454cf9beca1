"""The `history` command."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from tdstream.cli.options import json_option, model_option, pass_client
from tdstream.cli.output import figure, note, print_json, print_table
from tdstream.service.moments import spelled

if TYPE_CHECKING:
    from tdstream.service.client import Client


@click.command()
@click.argument("name")
@model_option
@json_option
@pass_client
def history(client: Client, name: str, model: str | None, as_json: bool) -> None:
    """List a model's kept estimates, with its watched values.

    Queries and exports read any of them with --at.
    """
    past = client.open(name).past(model)
    if as_json:
        print_json(
            [{key: getattr(kept, key) for key in ("version", "published", "coverage", "watched")} for kept in past]
        )
    elif past:
        values = [
            {
                " ".join(filter(None, (each["name"], each["signal"]))): figure(each["value"], each["low"], each["high"])
                for each in kept.watched
            }
            for kept in past
        ]
        rows = (
            [spelled(kept.published), kept.version, kept.coverage["transitions"], *map(found.get, values[-1])]
            for kept, found in zip(past, values, strict=True)
        )
        print_table(["published", "version", "transitions", *values[-1]], rows)
    else:
        note("Nothing has been published yet.")
