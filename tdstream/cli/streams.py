"""Commands that manage streams."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tdstream
from tdstream.cli.options import json_option, pass_client, server_options
from tdstream.cli.output import note, print_json, print_table, progress
from tdstream.errors import FormatError, NotFoundError

if TYPE_CHECKING:
    from tdstream.service.client import Client
    from tdstream.spec import Spec

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask at a terminal before removing anything.")


def _confirm(question: str, yes: bool) -> None:
    if not yes and sys.stdin.isatty():
        click.confirm(question, abort=True, err=True)


@click.command()
@click.argument("spec_file", metavar="SPEC")
@click.option("--update", is_flag=True, help="Add, remove and rebuild models of an existing stream to match the spec.")
@click.option("--force", is_flag=True, help="With --update, allow the loss of learning that cannot be rebuilt.")
@yes_option
@server_options
def create(spec_file: str, update: bool, force: bool, yes: bool, url: str | None, cluster: bool) -> None:
    """Create a stream from a spec, or change its models.

    Creating the same spec again changes nothing. With --update, learners and writers keep running, and a new or
    changed model first learns from what the stream has retained. The old one answers until it has caught up.
    """
    spec = tdstream.load_spec(spec_file)
    with tdstream.connect(url, cluster=cluster) as client:
        existed = spec.name in client.names()
        if existed and update:
            _update(client, spec, force, yes)
            return
        client.create(spec)
    models = ", ".join(spec.models) or "none"
    click.echo(f"{spec.name} already matches the spec." if existed else f"Created {spec.name}; models: {models}.")


def _update(client: Client, spec: Spec, force: bool, yes: bool) -> None:
    before = client.open(spec.name).spec.models
    added = ", ".join(name for name in spec.models if name not in before)
    removed = ", ".join(name for name in before if name not in spec.models)
    if removed:
        _confirm(f"Remove {removed} from {spec.name}, with all that was learned?", yes)
    rebuilt = ", ".join(client.update(spec, force=force).plan.outdated_models)
    click.echo(f"Updated {spec.name}; added: {added or 'none'}; removed: {removed or 'none'}.")
    if rebuilt:
        click.echo(f"A learner rebuilds {rebuilt} from the retained rows. Until then, the old answers stand.")


@click.command("list")
@json_option
@pass_client
def list_streams(client: Client, as_json: bool) -> None:
    """List the streams."""
    streams = [_overview(client, name) for name in client.names()]
    if as_json:
        print_json(streams)
    elif streams:
        rows = (
            [
                each["name"],
                each.get("problem")
                or ", ".join(name + " (stale)" * (name in each["stale"]) for name in each["models"]),
                each.get("transitions"),
                each.get("learners"),
            ]
            for each in streams
        )
        print_table(["stream", "models", "transitions", "learners"], rows, text_columns=2)
    else:
        note("No streams yet. `tdstream create SPEC` makes one.")


def _overview(client: Client, name: str) -> dict[str, Any]:
    """A stream that is damaged, or was deleted just now, must not hide the others."""
    try:
        status = client.open(name).status()
    except (NotFoundError, FormatError) as error:
        return {"name": name, "problem": str(error)}
    models = [model.name for model in status.models]
    stale = [model.name for model in status.models if model.stale]
    counts = {"transitions": status.transitions, "learners": len(status.learners)}
    return {"name": name, "models": models, "stale": stale, **counts}


@click.command()
@click.argument("name")
@yes_option
@pass_client
def delete(client: Client, name: str, yes: bool) -> None:
    """Delete a stream, with its data and its models."""
    _confirm(f"Delete {name}, with all that was learned?", yes)
    client.delete(name)
    click.echo(f"Deleted {name}.")


@click.command()
@click.argument("name")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
@pass_client
def backup(client: Client, name: str, file: Path, overwrite: bool) -> None:
    """Write a stream's whole state to one file."""
    if file.exists() and not overwrite:
        raise click.ClickException(f"{file} exists: choose another name, or pass --overwrite")
    with progress(f"Backing up {name}"):
        client.open(name).backup(file)
    click.echo(f"Backed up {name} to {file} ({file.stat().st_size / 1e6:,.2f} MB).")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--name", help="The new stream's name.  [default: the name it had]")
@pass_client
def restore(client: Client, file: Path, name: str | None) -> None:
    """Make a stream from a backup file."""
    with progress(f"Restoring {file}"):
        stream = client.restore(file, name)
    click.echo(f"Restored {stream.name}, with {stream.status().transitions:,} transitions learned.")
