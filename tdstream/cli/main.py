"""The `tdstream` command. A subcommand's module is imported only when it runs, so that queries start quickly."""

import io
import sys
from pkgutil import resolve_name
from typing import Any

import click

from tdstream.cli.output import errors_as_lines

SECTIONS = {
    "Try it": {"demo": "demo:demo", "compare": "compare:compare"},
    "Run": {
        "init": "init:init",
        "serve": "serve:serve",
        "learn": "learn:learn",
        "improve": "learn:improve",
        "fit": "files:fit",
    },
    "Produce": {"simulate": "simulate:simulate", "push": "files:push"},
    "Query": {
        "value": "query:value",
        "coefficients": "query:coefficients",
        "rank": "query:rank",
        "status": "status:status",
        "history": "history:history",
        "export": "export:export",
    },
    "Decide": {name: f"decisions:{name}" for name in ("score", "credit", "difference", "start", "gain")}
    | {"best": "best:best"},
    "Manage streams": {
        "create": "streams:create",
        "list": "streams:list_streams",
        "forget": "forget:forget",
        "delete": "streams:delete",
        "backup": "streams:backup",
        "restore": "streams:restore",
    },
}
COMMANDS = {name: home for section in SECTIONS.values() for name, home in section.items()}


class LazyGroup(click.Group):
    """Lists the commands by section, and imports each only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), _load(name).get_short_help_str(100)) for name in names])

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot hold λ, or most labels
            sys.stdout.reconfigure(errors="backslashreplace")
        with errors_as_lines():
            return super().invoke(ctx)


def _load(name: str) -> click.Command:
    command: click.Command = resolve_name(f"tdstream.cli.{COMMANDS[name]}")
    return command


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="tdstream")
def main() -> None:
    """Learn value functions from live experience.

    With no --url or TDSTREAM_URL, commands use a private local server that keeps its data between runs.
    """
