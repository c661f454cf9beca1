"""The `best` command."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tdstream.cli.options import PATH, json_option, model_option, pass_client, writable
from tdstream.cli.output import figures, note, print_json, print_table

if TYPE_CHECKING:
    from tdstream.service.client import Client


@click.command()
@click.argument("name")
@click.option("--out", type=PATH, callback=writable, metavar="FILE.npz", help="Save the best policy.")
@model_option
@json_option
@pass_client
def best(client: Client, name: str, out: Path | None, model: str | None, as_json: bool) -> None:
    """List the returns of each version of a policy, and save the best."""
    from tdstream.web.views.returns import challenge

    stream = client.open(name)
    tried = {each.name: each.returns for each in stream.status().models if each.returns}
    model = model or next(iter(tried), None)
    policy, returns = stream.best_policy(model), tried.get(model or "", [])
    if as_json:
        print_json({"best_version": policy.version, "returns": list(map(dataclasses.asdict, returns))})
    else:
        marks = {policy.version: "best"}
        rows = (
            [each.version, each.episodes, *figures(each.mean, each.low, each.high), marks.get(each.version, "")]
            for each in returns
        )
        print_table(["version", "greedy episodes", "mean return", "95% low", "95% high", ""], rows)
        if remark := challenge(returns, policy.version):
            note(remark)
    if out:
        policy.save(out)
        note(f"Saved version {policy.version} to {out}.")
