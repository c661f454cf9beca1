"""The `init` command."""

from __future__ import annotations

import re
import tomllib
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import click

import tdstream
from tdstream.cli.options import Command
from tdstream.cli.output import note
from tdstream.errors import InputError
from tdstream.sim.gym import make_environment

_LISTS = {
    "state": "The state's columns.  [default: all with no other role, but for ids and times]",
    "next_state": "The next state's columns, in the same order.",
    "reward": "The reward's column, or a constant.",
    "trajectory": "The columns that tell trajectories apart.",
    "ignore": "Columns to pass over.",
}
_SINGLES = {
    "terminated": "The flag for an ending, or false if nothing ends.",
    "truncated": "The flag for an episode that was cut off.",
    "action": "The action's column.",
    "time": "The column that orders the rows.",
    "time_unit": "Such as days: gamma is then per unit of time.",
    "duration": "The column with each step's length, or false if none has it.",
    "ratio": "The column of importance ratios, or false if none has them.",
    "last_row": "terminated, if each trajectory ends with its last row.",
}


def _column_options(command: Command) -> Command:
    for key, meaning in reversed((_LISTS | _SINGLES).items()):
        metavar = "A,B" if key in _LISTS else "WORD" if key in ("time_unit", "last_row") else "COLUMN"
        command = click.option(f"--{key.replace('_', '-')}", metavar=metavar, help=meaning)(command)
    return command


@click.command()
@click.argument("logs", metavar="[FILE]...", type=click.Path(path_type=Path), nargs=-1)
@click.option("--env", metavar="ID", help="A Gymnasium id such as CartPole-v1, in place of a log.")
@click.option("--gamma", default=0.99, help="The discount.")
@_column_options
@click.option("--set", "more", multiple=True, metavar="KEY=VALUE", help="Any other key of [columns], as in TOML.")
@click.option("--features", metavar="KIND", help="A kind such as tabular, or a TOML table.  [default: auto]")
@click.option("--lambda", "lam", type=float, help="[default: auto]")
@click.option("--control", is_flag=True, help="Learn a policy.")
@click.option("--name", help="The spec's name.  [default: the file's, or the id]")
@click.option("--out", metavar="FILE.toml", help="Or - for standard output.  [default: NAME.toml]")
@click.option("--overwrite", is_flag=True, help="Replace the file if there is one.")
def init(
    logs: tuple[Path, ...],
    env: str | None,
    more: tuple[str, ...],
    features: str | None,
    out: str | None,
    overwrite: bool,
    **given: Any,
) -> None:
    """Draft a spec from a log or a Gymnasium environment.

    It infers the state and the actions. For a log, it asks for the reward and the endings unless their columns have the
    usual names.
    """
    if bool(logs) == bool(env):
        raise click.UsageError("give either a log's files, or --env with a Gymnasium id")
    for key in (key for key in _LISTS | _SINGLES if given[key] is not None):
        given[key] = _column_value(key, given[key])
    given |= {key.strip(): _toml_value(text) for key, _, text in (each.partition("=") for each in more)}
    try:
        keys = {key: value for key, value in given.items() if value is not None}
        with closing(make_environment(env)) if env else nullcontext(logs) as source:
            spec = tdstream.spec_for(source, features=features and _toml_value(features), **keys)
    except InputError as error:
        raise InputError(_as_options(error.problem), row=error.row, column=error.column) from None
    if out == "-":
        click.echo(spec.to_toml(), nl=False)
        return
    path = Path(out or f"{spec.name}.toml")
    if path.exists() and any(log.exists() and log.samefile(path) for log in logs):
        raise click.UsageError(f"--out would overwrite the log {path}: choose another name")
    try:
        with path.open("w" if overwrite else "x", encoding="utf-8") as file:
            file.write(spec.to_toml())
    except FileExistsError:
        raise click.ClickException(f"{path} exists: add --overwrite, or name another file with --out") from None
    click.echo(spec.to_toml())
    if env:
        words = [spec.name, *[env] * (env != spec.name), *["--follow"] * given["control"]]
        note(f"Wrote {path}. Run `tdstream serve {path}`, and beside it: tdstream simulate {' '.join(words)}")
    else:
        note(f"Wrote {path}. Check it, then run: tdstream fit {path} {logs[0]}{' ...' * (len(logs) > 1)}")


def _column_value(key: str, text: str) -> Any:
    if text == "false" and key not in ("state", "ignore"):
        return False
    if key == "reward" and re.fullmatch(r"-?\d+(\.\d+)?", text):
        return float(text)
    return [name.strip() for name in text.split(",")] if key in _LISTS else text


def _toml_value(text: str) -> Any:
    """A bare word is text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def _as_options(question: str) -> str:
    """`spec_for` names its arguments, such as last_row="terminated", and here they are options."""

    def option(found: re.Match[str]) -> str:
        value = re.sub(r'["\[\]]', "", found[2].replace('", "', ",")).replace("False", "false")
        return f"--{found[1].replace('_', '-')} {value}"

    return re.sub(rf'\b({"|".join(_LISTS | _SINGLES)})=("[^"]*"|\[[^]]*\]|\w+)', option, question)
