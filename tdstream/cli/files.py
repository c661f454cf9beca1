"""fit and push."""

from __future__ import annotations

import dataclasses
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tdstream
from tdstream.cli.options import PATH, json_option, keep_apart, pass_client, writable
from tdstream.cli.output import cell, figures, note, print_json, print_table, progress

if TYPE_CHECKING:
    from tdstream.data.named import NamedState
    from tdstream.estimators.estimate import Estimate
    from tdstream.files import Fit
    from tdstream.files.reader import ReadSummary
    from tdstream.service.client import Client
    from tdstream.spec import Spec
    from tdstream.web.report import Report

_SHOWN_VALUES = 24
_log_argument = click.argument("logs", metavar="FILE...", type=PATH, nargs=-1, required=True)


@click.command()
@click.argument("spec", type=PATH)
@_log_argument
@click.option("--out", type=PATH, callback=writable, metavar="FILE.npz", help="Save the first model's estimate.")
@click.option("--report", type=PATH, callback=writable, metavar="FILE.html", help="Write a page that opens offline.")
@click.option("--model", metavar="MODEL", help="Fit only this model.  [default: all]")
@json_option
def fit(
    spec: Path, logs: tuple[Path, ...], out: Path | None, report: Path | None, model: str | None, as_json: bool
) -> None:
    """Learn from a file, with no server.

    FILE is CSV, TSV, Excel, JSON, Parquet, Feather, npz or HDF5; a folder or zip of them; or - for standard input.
    The spec's [columns] table says how to read it.
    """
    keep_apart(out, spec, *logs)
    if report and report.suffix.lower() not in (".html", ".htm"):  # which also keeps it apart from the other files
        raise click.BadParameter(f"{report} should end in .html", param_hint="--report")
    loaded = tdstream.load_spec(spec)
    if model and model not in loaded.models:
        raise click.BadParameter(f"the spec has {', '.join(loaded.models) or 'no models'}", param_hint="--model")
    loaded = loaded.with_models({model: loaded.models[model]}) if model else loaded
    page = _new_report(loaded) if report else None
    with progress(f"Reading {logs[0].name}", 1) as advance:
        result = tdstream.fit(loaded, logs, progress=advance, on_batch=page.sample.add if page else None)
    if as_json:
        print_json(_as_json(result))
    else:
        _print_fit(result)
    if out:
        first = next(iter(loaded.models))
        result[first].save(out)
        note(f"Saved {first} to {out}.")
    if page and report:
        with progress(f"Writing {report.name}"):
            page.write(report, result, [log.name for log in logs])
        note(f"Wrote {report}.")
    if result.failures:
        raise click.ClickException("; ".join(f"{name}: {error}" for name, error in result.failures.items()))


def _new_report(spec: Spec) -> Report:
    from tdstream.web.report import Report

    return Report(spec)


def _as_json(result: Fit) -> dict[str, Any]:
    models: dict[str, Any] = {name: {"error": str(error)} for name, error in result.failures.items()}
    for name, estimate in result.items():
        held_out = result.held_out(name)
        facts = (
            "algorithm",
            "transitions",
            "coefficients",
            "coefficient_names",
            "design",
            "diagnostics",
            "coverage",
            "notes",
        )
        models[name] = {fact: getattr(estimate, fact) for fact in facts} | {"held_out": held_out and held_out.as_dict()}
        models[name] |= estimate.headline()
    rankings = [ranking.as_dict() for ranking in result.rankings]
    return dataclasses.asdict(result.summary) | {"columns": result.columns, "models": models, "rankings": rankings}


def _print_fit(result: Fit) -> None:
    found = "; ".join(f"{role} = {textwrap.shorten(', '.join(names), 50)}" for role, names in result.columns.items())
    click.echo(f"Columns: {cell(found)}.\n{_described(result.summary)}.{_held_back(result.summary)}\n")
    rows = [row for name in result for row in _scores(result, name)]
    print_table(["model", "algorithm", "remarks", "held-out error", "baseline"], rows, text_columns=3)
    if any(row[-1] is None for row in rows):
        click.echo("A model has no held-out error if it is off-policy, or has too little data.")
    from tdstream.cli.answers import design_lines, gain_lines

    chosen = [
        f"{name} {line}"
        for name, estimate in result.items()
        if estimate.design
        for line in design_lines(estimate.design, estimate.schema.signals)
    ]
    gains = [f"{name}: {line}" for name in result for line in gain_lines(result[name])]
    for remark in [
        *result.rankings,
        *gains,
        *chosen,
        *(f"{name}: {text}" for name in result for text in result[name].notes if text != result.summary.caution),
    ]:
        click.echo(cell(str(remark)))
    name, estimate = next(iter(result.items()))
    if estimate.schema.states and estimate.schema.states <= _SHOWN_VALUES and not estimate.schema.signals:
        states = list(estimate.labels or estimate.schema.all_states.tolist())
        click.echo()
        columns = (column.tolist() for column in (estimate.value(states), *estimate.interval(states)))
        rows = [[state, *figures(*bounded)] for state, *bounded in zip(states, *columns, strict=True)]
        print_table(["state", f"{name}: value", "95% low", "95% high"], rows)
        unknown: dict[str, list[str]] = {}
        for state, reason in zip(states, estimate.reasons(states), strict=True):
            if reason:
                unknown.setdefault(reason, []).append(str(state))
        for reason, names in unknown.items():
            click.echo(cell(f"No value for {', '.join(names)}: {reason}"))
    elif estimate.schema.named and not estimate.schema.signals:
        _print_cells(estimate, estimate.schema.named)
    if result.summary.caution:
        note(f"\n{result.summary.caution}")


def _print_cells(estimate: Estimate, named: NamedState) -> None:
    from tdstream.cli.answers import answer, answer_table
    from tdstream.cli.named import as_text
    from tdstream.estimators.tables import every_state
    from tdstream.numerics.jackknife import DEFAULT_LEVEL

    if (states := every_state(estimate)) is not None and len(states) <= _SHOWN_VALUES:
        columns = answer(estimate, states, DEFAULT_LEVEL)
        click.echo("\n" + answer_table(estimate, as_text(states, named), columns, DEFAULT_LEVEL))


def _scores(result: Fit, name: str) -> list[list[Any]]:
    """One row, or one for each reward signal."""
    estimate, held_out = result[name], result.held_out(name)
    if held_out and isinstance(held_out.error, list) and isinstance(held_out.baseline, list):
        scores = zip(
            estimate.signals or (), held_out.error, held_out.baseline, held_out.worse_by_signal or (), strict=True
        )
        return [
            [f"{name}: {signal}", estimate.algorithm, _remarks(estimate, is_worse), *pair]
            for signal, *pair, is_worse in scores
        ]
    remarks = _remarks(estimate, is_worse=bool(held_out and held_out.worse_than_baseline))
    pair = [held_out.error, held_out.baseline] if held_out else [None, None]
    return [[name, estimate.algorithm, remarks, *pair]]


def _remarks(estimate: Estimate, is_worse: bool) -> str:
    facts = estimate.diagnostics | estimate.coverage | {"is_worse": is_worse}
    phrases = {
        "is_worse": "worse than the baseline",
        "outcome": "{}",
        "iterations": "{} iterations",
        "unused": "{:,} older samples unused",
        "rank": "rank {:,}",
        "cuts": "{:,} traces cut",
        "clipped": "{:,} states clipped",
    }
    return ", ".join(phrase.format(facts[fact]) for fact, phrase in phrases.items() if facts.get(fact))


def _described(summary: ReadSummary) -> str:
    endings = f"{summary.terminated:,} terminated, {summary.truncated:,} truncated"
    blanks = {"row": summary.rows_left_out, "step": summary.steps_left_out}
    left_out = "".join(f"; {n:,} {what}{'s' * (n > 1)} with a blank left out" for what, n in blanks.items() if n)
    return f"{summary.rows:,} rows gave {summary.transitions:,} transitions ({endings}){left_out}"


def _held_back(summary: ReadSummary) -> str:
    """A line of its own, if there is anything to say."""
    if not (held := summary.endings_held_back):
        return ""
    return (
        f"\nHeld back {held:,} ending{'s' * (held > 1)} in the last period or at the time limit, where no row can be"
        " seen to go on."
    )


@click.command()
@click.argument("name")
@_log_argument
@click.option("--spec", type=PATH, help="Take [columns] from this spec.  [default: the stream's own]")
@click.option(
    "--overlap",
    type=click.Choice(["new", "grown"]),
    help="When push asks: the rows are all new, or this is an earlier log that has grown.",
)
@json_option
@pass_client
def push(client: Client, name: str, logs: tuple[Path, ...], spec: Path | None, overlap: Any, as_json: bool) -> None:
    """Send a file's transitions to a stream.

    Nothing is sent unless the whole file is good. After an interruption, or when the log has grown, run it again: it
    sends only what the stream does not have.
    """
    from tdstream import files

    with progress(f"Pushing {logs[0].name}", 1) as advance:
        pushed = files.push(client.open(name), logs, spec, overlap=overlap, progress=advance)
    if as_json:
        print_json(dataclasses.asdict(pushed.summary) | {"sent": pushed.sent, "skipped": pushed.skipped})
        return
    earlier = f"; {pushed.skipped:,} were there from an earlier push" if pushed.skipped else ""
    click.echo(f"{_described(pushed.summary)}. Sent {pushed.sent:,} to {name}{earlier}.{_held_back(pushed.summary)}")
    if pushed.summary.caution:
        note(pushed.summary.caution)
