"""Commands that turn an estimate into decisions: score, credit, difference, start and gain."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import tdstream
from tdstream.cli import options, output
from tdstream.cli.answers import bounded_lines, caption, facts, gain_lines
from tdstream.cli.query import Source, is_file, level_option, pass_estimate, pass_source, states_in
from tdstream.estimators.estimate import Average, load

if TYPE_CHECKING:
    from tdstream.estimators.estimate import Estimate

_log_argument = click.argument("logs", metavar="FILE...", type=options.PATH, nargs=-1, required=True)
_spec_option = click.option(
    "--spec", type=options.PATH, help="Take [columns] from this spec.  [default: the stream's, or those of the fit]"
)
_out_option = partial(
    click.option, "--out", type=options.PATH, callback=options.writable, help="A .csv, .tsv, .jsonl or .parquet file."
)


@click.command()
@pass_source
@_log_argument
@_out_option(required=True)
@click.option("--latest", is_flag=True, help="Only each trajectory's last row, with the state that it is in now.")
@click.option("--prefix", default="", help="For the names of the new columns.")
@_spec_option
@level_option
def score(source: Source, logs: tuple[Path, ...], out: Path, spec: Path | None, **settings: Any) -> None:
    """Write a log's rows with their values.

    NAME is a stream, or a saved FILE.npz. The rows keep their order, and gain value, low, high, next_value and added.
    """
    from tdstream import files

    options.keep_apart(out, spec, *logs)
    with output.progress(f"Scoring {logs[0].name}", 1) as advance:
        rows = files.score(source.estimate, logs, spec or source.spec, out=out, progress=advance, **settings)
    output.note(f"{caption(source.estimate)}\nWrote {rows:,} rows to {out}.")


def _conditions(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> Mapping[str, list[str]]:
    conditions: dict[str, list[str]] = {}
    for name, is_pair, value in (pair.partition("=") for pair in pairs):
        if not is_pair:
            raise click.BadParameter(f"expected COLUMN=VALUE, such as lost=false; got {name!r}")
        conditions.setdefault(name, []).append(value)
    return conditions


@click.command()
@pass_source
@_log_argument
@click.option("--by", multiple=True, required=True, metavar="COLUMN", help="What to total by. It may be repeated.")
@click.option("--where", multiple=True, metavar="COLUMN=VALUE", callback=_conditions, help="Credit only such rows.")
@click.option("--top", default=20, type=click.IntRange(1), help="How many groups to print.")
@_out_option()
@_spec_option
@level_option
@options.json_option
def credit(
    source: Source, logs: tuple[Path, ...], by: tuple[str, ...], top: int, out: Path | None, spec: Path | None,
    as_json: bool, **settings: Any,
) -> None:  # fmt: skip
    """Total the value that a log's rows add, by group.

    NAME is a stream, or a saved FILE.npz. An interval is for what the same rows would add up to if the values were
    exact; it does not say how the group will do in future.
    """
    from tdstream import files
    from tdstream.files.writing import write, writer_for

    options.keep_apart(out, spec, *logs)
    if out:
        writer_for(out)
    with output.progress(f"Crediting {logs[0].name}", 1) as advance:
        table = files.credit(source.estimate, logs, spec or source.spec, by=by, progress=advance, **settings)
    if out:
        write(iter([table]), out)
    if as_json:
        groups = table.to_pylist()
        output.print_json(
            {"groups": [{key: _plain(cell) for key, cell in each.items()} for each in groups]} | facts(source.estimate)
        )
        return
    keys = table.column_names.index("count")
    shown = [list(_with_digits(row).values()) for row in table[:top].to_pylist()]
    output.print_table(table.column_names, ([*map(_label, row[:keys]), *row[keys:]] for row in shown), keys)
    if out or len(table) > top:
        where = f"are in {out}" if out else "need --top, --out or --json"
        output.note(f"All {len(table):,} groups {where}.")
    output.note(caption(source.estimate))


def _with_digits(group: dict[str, Any]) -> dict[str, Any]:
    """For each reward, what the group added and its bounds, with the digits that the interval calls for."""
    shown = dict(group)
    for name in list(group)[list(group).index("count") :]:
        bounded = [what + name.removeprefix("added") for what in ("added", "low", "high")]
        if all(key in group for key in bounded):
            shown.update(zip(bounded, output.figures(*(group[key] for key in bounded)), strict=True))
    return shown


def _plain(cell: Any) -> Any:
    return cell if isinstance(cell, str | int | float | None) else str(cell)


def _label(key: Any) -> str | None:
    return None if key is None else str(key)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("a")
@click.argument("b")
@click.argument("words", metavar="[STATE]...", nargs=-1)
@click.option("--stream", "name", metavar="NAME", help="A and B are models of this stream.")
@click.option("--weights", metavar="W,W,...", help="One for each state.  [default: their mean]")
@click.option("--fresh", is_flag=True, help="Cover everything acknowledged so far. It needs a live learner.")
@click.option("--timeout", default=30.0, type=click.FloatRange(0), metavar="SECONDS", help="The wait for a stream.")
@level_option
@options.json_option
@options.allow_option
@options.server_options
def difference(
    a: str, b: str, words: tuple[str, ...], name: str | None, weights: str | None, fresh: bool, timeout: float,
    level: float, as_json: bool, **server: Any,
) -> None:  # fmt: skip
    """Compare two models that read the same rows.

    A and B are saved FILE.npz estimates, or with --stream, two of its models. It prints A - B with a paired interval:
    for the mean of the STATEs if there are any, and else for the start values, or for average reward, the gains.
    """
    from tdstream.estimators.difference import difference as paired

    if name:
        with tdstream.connect(**server) as client:
            stream = client.open(name)
            one, other = stream.estimates(a, b, fresh=fresh, timeout=timeout)
    elif is_file(a) and is_file(b) and not fresh:
        one, other = load(a), load(b)
    else:
        raise click.UsageError("give two saved FILE.npz estimates, or two models and --stream NAME")
    try:
        shares = None if weights is None else np.array(weights.split(","), float)
    except ValueError:
        raise click.BadParameter("expected numbers separated by commas", param_hint="--weights") from None
    found = paired(one, other, states_in(words, one)[0] if words else None, shares, level)
    what = "value" if words else "gain" if isinstance(one, Average) else "start value"
    _report(one, found._asdict(), bounded_lines(f"{a} - {b}, in {what}", one, found, level), as_json)


@click.command()
@pass_estimate
@level_option
@options.json_option
def start(estimate: Estimate, level: float, as_json: bool) -> None:
    """Print the value of a new episode.

    NAME is a stream, or a saved FILE.npz. It is the mean value of the states in which the logged episodes started.
    """
    found = estimate.start_value(level)
    _report(estimate, found._asdict(), bounded_lines("Start value", estimate, found, level), as_json)


@click.command()
@pass_estimate
@level_option
@options.json_option
def gain(estimate: Estimate, level: float, as_json: bool) -> None:
    """Print the long-run reward per unit of time.

    NAME is a stream, or a saved FILE.npz, whose model has algorithm = "average".
    """
    if not isinstance(estimate, Average):
        raise click.ClickException(f'only a model with algorithm = "average" has a gain; this is {estimate.algorithm}')
    _report(estimate, estimate.headline(level)["gain"], gain_lines(estimate, level), as_json)


def _report(estimate: Estimate, fields: dict[str, Any], lines: list[str], as_json: bool) -> None:
    if as_json:
        output.print_json(fields | facts(estimate))
    else:
        click.echo("\n".join(lines))
        output.note(caption(estimate))
