"""export."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tdstream
from tdstream.cli.moments import MOMENT
from tdstream.cli.options import PATH, allow_option, keep_apart, model_option, server_options, writable
from tdstream.cli.output import note

if TYPE_CHECKING:
    from tdstream.estimators.estimate import Estimate


@click.command()
@click.argument("name")
@click.argument("what", type=click.Choice(["coefficients", "values", "statistics", "transitions"]))
@click.option("--out", type=PATH, callback=writable, required=True, help="A .csv, .tsv, .jsonl, .parquet or .npz file.")
@click.option(
    "--states", type=PATH, help="A file of the states to value.  [default: all discrete states, or a table's]"
)
@click.option("--level", default=0.95, help="Of the values' intervals.")
@click.option("--fresh", is_flag=True, help="Wait for an estimate that covers all that was sent.")
@click.option("--at", type=MOMENT, help="Use the estimate that was published then.")
@model_option
@allow_option
@server_options
def export(
    name: str,
    what: str,
    out: Path,
    states: Path | None,
    level: float,
    fresh: bool,
    at: float | None,
    model: str | None,
    **server: Any,
) -> None:
    """Write results or retained transitions to a file.

    NAME is a stream, or for coefficients and values an estimate that fit saved. The statistics are A and b.
    """
    from tdstream import files
    from tdstream.estimators.estimate import load
    from tdstream.mapping import ColumnMapping

    def results(estimate: Estimate, columns: ColumnMapping) -> int:
        if what == "coefficients":
            return files.export.coefficients(estimate, out)
        return files.export.values(estimate, out, states and files.read_states(states, estimate.schema, columns), level)

    keep_apart(out, Path(name), states)
    if at is not None and (what not in ("coefficients", "values") or name.lower().endswith(".npz")):
        raise click.UsageError("--at is for a stream's coefficients and values")
    if name.lower().endswith(".npz"):
        if what not in ("coefficients", "values"):
            raise click.UsageError(f"a saved estimate has coefficients and values; only a stream has {what}")
        saved = load(name)
        rows = results(saved, ColumnMapping.model_validate(saved.columns or {}))
    else:
        with tdstream.connect(**server) as client:
            stream = client.open(name)
            if what == "transitions":
                rows = files.export.transitions(stream.retained_with_origins(), stream.spec.schema, out)
            elif what == "statistics":
                rows = files.export.statistics(stream.statistics(model), out)
            else:
                rows = results(stream.estimate(model, fresh=fresh, at=at), stream.spec.columns)
    note(f"Wrote {rows:,} rows to {out}.")
