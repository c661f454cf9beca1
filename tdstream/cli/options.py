"""The options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import tdstream

Command = Callable[..., Any]


def server_options(command: Command) -> Command:
    """Adds --url and --cluster, which the command receives as `url` and `cluster`."""
    url = click.option(
        "--url", envvar="TDSTREAM_URL", show_envvar=True, metavar="URL", help="redis://, rediss:// or unix:// address."
    )
    cluster = click.option(
        "--cluster", is_flag=True, envvar="TDSTREAM_CLUSTER", show_envvar=True, help="The URL is a Redis Cluster node."
    )
    return url(cluster(command))


def pass_client(command: Command) -> Command:
    """Adds --url and --cluster, and gives the command an open `client` in their place."""

    @functools.wraps(command)
    def connected(*, url: str | None, cluster: bool, **arguments: Any) -> Any:
        with tdstream.connect(url, cluster=cluster) as client:
            return command(client=client, **arguments)

    return server_options(connected)


def _allow(_context: click.Context, _option: click.Parameter, names: tuple[str, ...]) -> None:
    for name in names:
        tdstream.allow(name, Path())


allow_option = click.option(
    "--allow",
    multiple=True,
    metavar="MODULE:FUNCTION",
    callback=_allow,
    expose_value=False,
    help="Permit importing this function, which a stored model names.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
model_option = click.option("--model", metavar="MODEL", help="Which of the stream's models.  [default: the first]")


PATH = click.Path(path_type=Path)


def writable(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    """Checked now, not after an hour of reading."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise click.BadParameter(f"{path} is a folder" if path.is_dir() else f"there is no folder {path.parent}")
    return path


def keep_apart(out: Path | None, *inputs: Path | None) -> None:
    if out and out.exists() and any(path and path.exists() and path.samefile(out) for path in inputs):
        raise click.UsageError(f"--out would overwrite the input {out}: choose another name")
