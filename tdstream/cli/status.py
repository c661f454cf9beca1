"""The `status` command."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import click

from tdstream.cli import options, output, processes
from tdstream.cli.answers import gaps, pooled
from tdstream.cli.output import cell, counted, figure, figures, span, table
from tdstream.errors import UnavailableError

if TYPE_CHECKING:
    from tdstream.service.admin.status import ModelStatus, StreamStatus
    from tdstream.service.admin.suspects import Sender
    from tdstream.service.client import Client
    from tdstream.service.stream import Stream

SHOWN_SENDERS = 10
SHOWN_VERSIONS = 5
SHOWN_SIGNALS = 3


@click.command()
@click.argument("name")
@click.option("--watch", is_flag=True, help="Keep refreshing. With --json, print one line each time.")
@click.option("--every", default=1.0, type=click.FloatRange(0.05, 86400), metavar="SECONDS", help="For --watch.")
@options.json_option
@options.pass_client
def status(client: Client, name: str, watch: bool, every: float, as_json: bool) -> None:
    """Show a stream's rate, lag, models, writers and losses."""
    stream = client.open(name)
    if not watch:
        _show(stream, as_json)
        return
    with processes.stop_on_signal() as stop:
        while not stop.is_set():
            try:
                _show(stream, as_json, clear=sys.stdout.isatty())
            except UnavailableError as error:
                output.note(f"{error}; trying again")
            stop.wait(every)


def _show(stream: Stream, as_json: bool, clear: bool = False) -> None:
    report = stream.status()
    if as_json:
        output.print_json(report)
        return
    if clear:
        click.clear()
    click.echo("\n\n".join(filter(None, _sections(report, stream.spec.schema.signal_names or ()))))


def _sections(report: StreamStatus, signals: Sequence[str]) -> Iterator[str]:
    yield "\n".join(f"{click.style(f'{key:<11}', bold=True)} {cell(text)}" for key, text in _summary(report).items())
    if report.models:
        headers = [
            "model",
            "algorithm",
            "health",
            "transitions",
            "version",
            "age",
            "rank",
            "held-out error" + f" ({_first_few(signals)})" * (len(signals) > 1),
            "baseline",
        ]
        yield table(headers, map(_model_row, report.models), text_columns=3)
    yield "\n".join(cell(f"{model.name}: {remark}") for model in report.models for remark in _remarks(model, signals))
    if watched := [[model.name, *_watched_row(each)] for model in report.models for each in model.watched]:
        yield table(["model", "watched", "signal", "value", "low", "high"], watched, text_columns=3)
    if len(report.shards) > 1:
        rows = (
            [each.shard, each.owner, each.transitions, round(each.rate), each.lag_entries, span(each.lag_seconds)]
            for each in report.shards
        )
        yield table(["shard", "owner", "transitions", "a second", "lag entries", "lag"], rows, text_columns=2)
    if report.senders:
        yield _senders(report.senders)
    yield "\n".join(f"out of line: {cell(each.detail)}\n  {cell(each.command)}" for each in report.suspects)
    if report.forgotten:
        rows = ([_ago(each.time), each.detail, each.rows] for each in report.forgotten)
        yield table(["forgotten", "what", "rows"], rows, text_columns=2)
    if report.losses:
        rows = ([_ago(loss.time), loss.shard, loss.kind, loss.count, loss.detail] for loss in report.losses)
        yield table(["lost", "shard", "kind", "count", "detail"], rows, text_columns=5)
    if report.set_aside_entries:
        rows = ([_ago(each.time), each.entry, each.reason, each.excerpt[:60]] for each in report.set_aside_entries)
        yield table(["set aside", "entry", "reason", "excerpt"], rows, text_columns=4)


def _watched_row(watched: dict[str, Any]) -> list[Any]:
    return [watched["name"], watched["signal"], *figures(watched["value"], watched["low"], watched["high"])]


def _senders(senders: list[Sender]) -> str:
    shown = [each for place, each in enumerate(senders) if place < SHOWN_SENDERS or each.out_of_line]
    rows = (
        [each.name or "(no name)", "OUT OF LINE" * each.out_of_line, each.rows, round(each.rate), _ago(each.last)]
        + [_scores(rewards) for rewards in (each.reward_mean, each.reward_low, each.reward_high)]
        for each in shown
    )
    more = f"\nand {len(senders) - len(shown):,} more, which --json lists" * (len(shown) < len(senders))
    return table(["writer", "", "rows", "a second", "last", "mean reward", "least", "most"], rows, 2) + more


def _summary(report: StreamStatus) -> dict[str, str]:

    owners = {shard.owner for shard in report.shards}
    learners = ", ".join(each if each in owners else f"{each} (standby)" for each in report.learners)
    backlog = f"{report.backlog_bytes / 2**20:,.1f} of {report.backlog_limit_bytes / 2**20:,g} MB"
    lag = f"{_entries(report.lag_entries)}, {span(report.lag_seconds)}; {backlog}"
    losses = [
        report.lost_entries and _entries(report.lost_entries),
        report.missing_batches and counted(report.missing_batches, "missing batch", "missing batches"),
        report.stray_entries and f"{_entries(report.stray_entries)} for a shard that does not exist",
        report.rollbacks and counted(report.rollbacks, "rollback"),
    ]
    stale = [model.name for model in report.models if model.stale]
    return {
        "stream": report.name,
        "health": f"STALE: {', '.join(stale)}" if stale else "ok",
        "learned": f"{report.transitions:,} transitions, {report.rate:,.0f} a second; {report.retained:,} retained",
        "retention": (f"since {_ago(report.retained_since)}" if report.retained_since else "the log is empty")
        + "; cut short, because the server is short of memory" * report.retention_gave_way,
        "lag": lag if report.lag_entries else "none",
        "learners": learners or f"none: start one with `tdstream learn {report.name}`",
        "writers": f"{report.writers:,} in the last minute; {_entries(report.duplicates)} resent and dropped",
        "losses": ", ".join(loss for loss in losses if loss) or "none",
        "set aside": _entries(report.set_aside) if report.set_aside else "none",
        "trace cuts": f"{report.cuts:,}" if report.cuts else "none",
        "durability": report.persistence.can_lose,
    }


def _entries(count: int) -> str:
    return counted(count, "entry", "entries")


def _model_row(model: ModelStatus) -> list[Any]:
    held_out = model.held_out or {}
    age = None if model.age is None else span(model.age)
    scores = (_scores(held_out.get(key)) for key in ("error", "baseline"))
    published = [model.version or None, age, model.diagnostics.get("rank")]
    return [model.name, model.algorithm, model.health, model.transitions, *published, *scores]


def _scores(scores: float | list[float] | None) -> str:
    """One score, or those of the first few signals."""
    return _first_few(list(map(figure, scores))) if isinstance(scores, list) else figure(scores)


def _first_few(texts: Sequence[str]) -> str:
    return " ".join([*texts[:SHOWN_SIGNALS], *["..."] * (len(texts) > SHOWN_SIGNALS)])


def _remarks(model: ModelStatus, signals: Sequence[str]) -> Iterator[str]:
    from tdstream.web.views.returns import challenge

    if model.stale:
        yield f"STALE: {model.stale_reason}"
    if model.design:
        yield _design(model.design, signals)
    if model.candidate:
        to_go = counted(model.candidate["waiting"], "row")
        yield f"catching up, with {to_go} to go: {_design(model.candidate, signals)}"
    elif model.design and model.design["outgrown"]:
        yield "some rows lie outside its design's range, but a design from the retained rows did no better"
    if model.rebuilding:
        why = "a forget" if model.rebuilding["why"] == "forget" else "an update"
        yield f"being rebuilt after {why}, with {counted(model.rebuilding['waiting'], 'row')} to go"
    if model.waiting:
        yield f"{counted(model.waiting, 'row')} waiting for this model"
    if model.skipped:
        yield f"refused {model.skipped:,} rows; the latest: {model.skip_reason}"
    yield from gaps(model.coverage | {"missed": model.missed, "skipped": 0, "lost_entries": 0})
    if clipped := model.counts.get("clipped"):
        yield f"{clipped:,} states were outside the features' bounds, and clipped"
    if evicted := model.counts.get("evicted"):
        yield f"{evicted:,} idle lanes lost their traces to make room"
    yield from model.diagnostics.get("notes", ())
    if model.held_out and model.held_out.get("worse_than_baseline"):
        worse = ", ".join(compress(signals, model.held_out.get("worse_by_signal") or ())) or "some reward"
        which = f" for {worse}" * (len(signals) > 1)
        yield f"its held-out error{which} is worse than the baseline's, a constant; try other features, or more data"
    if outcome := model.diagnostics.get("outcome"):
        iterations = model.diagnostics.get("iterations")
        yield f"policy iteration: {outcome}{f', after {iterations} iterations' if iterations else ''}"
    for each in model.returns:
        if each.version == model.best_version or each in model.returns[-SHOWN_VERSIONS:]:
            mean, low, high = figures(each.mean, each.low, each.high)
            interval = "" if each.low is None else f" ({low} to {high})"
            best = ", the best so far" * (each.version == model.best_version)
            returned = f"{mean}{interval} in {counted(each.episodes, 'greedy episode')}"
            yield f"version {each.version} returned {returned}{best}"
    if remark := challenge(model.returns, model.best_version):
        yield remark


def _design(design: dict[str, Any], signals: Sequence[str]) -> str:
    columns = [name if share is None else f"{name} {share:.0%}" for name, share in design["columns"].items()]
    return (
        f"a design from {counted(design['rows'], 'row')}: {design['kind']}, {counted(design['features'], 'feature')}, "
        f"lambda {design['lambda']:g}{'; ' * bool(columns)}{', '.join(columns)}"
        + pooled(len(signals))
        * any(design["columns"].values())
    )


def _ago(moment: float) -> str:
    return f"{span(time.time() - moment)} ago"
