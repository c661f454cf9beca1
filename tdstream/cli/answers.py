"""How an estimate, and its answers, are put to people and to programs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tdstream.cli.output import cell, counted, figure, span, table
from tdstream.estimators.estimate import Average, Policy
from tdstream.numerics.jackknife import DEFAULT_LEVEL

if TYPE_CHECKING:
    from tdstream.data.numbers import Array
    from tdstream.estimators.estimate import Estimate

OUTCOMES = {  # the others speak for themselves
    "cycling": "found cycling",
    "cap": "stopped at its cap",
    "uninformed": "found no action better than another",
}
_MOST_COLUMNS = 8
GAPS = {
    "missed": "transitions left the log before this model read them",
    "skipped": "rows were refused by this model",
    "lost_entries": "entries were lost",
    "aged_out": "samples had aged out",
    "unused": "older samples were over the model's limit",
}


def facts(estimate: Estimate) -> dict[str, Any]:
    """Where an answer comes from, for JSON."""
    names = ("algorithm", "version", "age", "transitions", "coverage", "signals", "diagnostics")
    reason = _stale_reason(estimate)
    stale = {"stale": bool(reason), "stale_reason": reason}
    return {name: getattr(estimate, name) for name in names} | estimate.headline() | stale


def bounded_lines(what: str, estimate: Estimate, figures: Sequence[Any], level: float) -> list[str]:
    """A value with its low and high, on one line for each reward signal."""
    names = [f" ({name})" for name in estimate.signals or range(estimate.schema.signals or 0)] or [""]
    return [
        cell(f"{what}{name}: {figure(value, low, high)}")
        + (
            f"; {level * 100:g}% interval: {interval}"
            if (interval := _interval(value, low, high)) and estimate.has_intervals
            else ""
        )
        for name, value, low, high in zip(names, *(np.atleast_1d(each).tolist() for each in figures), strict=True)
    ]


def gain_lines(estimate: Estimate, level: float = DEFAULT_LEVEL) -> list[str]:
    """None, unless it is of average reward."""
    if not isinstance(estimate, Average):
        return []
    return bounded_lines("Gain", estimate, [estimate.gain, *estimate.gain_interval(level)], level)


def _stale_reason(estimate: Estimate) -> str | None:
    reason: str | None = estimate.coverage.get("stale_reason") or estimate.diagnostics.get("stopped")
    return reason


def caption(estimate: Estimate) -> str:
    """The estimate's notes, then a line on where it comes from and what it leaves out."""
    parts = [f"{estimate.algorithm.upper().replace('_', ' ')} on {counted(estimate.transitions, 'transition')}"]
    if isinstance(estimate, Policy) and estimate.outcome:
        steps = f" {'of' if estimate.outcome == 'cap' else 'after'} {counted(estimate.iterations, 'iteration')}"
        parts.append(OUTCOMES.get(estimate.outcome, estimate.outcome) + steps * bool(estimate.iterations))
    if estimate.age is not None:
        parts.append(f"version {estimate.version}, published {span(estimate.age)} ago")
    parts += gaps(estimate.coverage)
    if reason := _stale_reason(estimate):
        parts.append(f"{'STOPPED' if estimate.diagnostics.get('stopped') else 'STALE'}: {reason}")
    return "\n".join(map(cell, [*estimate.notes, "; ".join(parts)]))


def gaps(coverage: dict[str, Any]) -> list[str]:
    """What an estimate leaves out, in words."""
    return [f"{coverage[key]:,} {words}" for key, words in GAPS.items() if coverage.get(key)]


def pooled(signals: int | None) -> str:
    """A design's shares are not those of any one reward."""
    return ", over all rewards together" * ((signals or 1) > 1)


def design_lines(design: dict[str, Any], signals: int | None) -> list[str]:
    """What a model chose from the data, and which columns matter."""
    lam = "" if design["lambda"] is None else f", and lambda = {design['lambda']:g}"
    if design["kind"] == "table":
        return [f"is a table over {', '.join(design['columns'])}{lam}."]
    kinds = {
        "curves": "curves in {} column{}",
        "pairs": "{} product{} of two",
        "bumps": "{} local bump{}",
        "patches": "{} jump{}",
    }
    parts = [
        words.format(f"{design[key]:,}", "s" * (design[key] > 1)) for key, words in kinds.items() if design.get(key)
    ]
    parts += [f"in proportion to {design['size']}"] if design.get("size") else []
    chosen = f"chose {counted(design['features'], 'feature')} from {counted(design['rows'], 'row')}"
    shares = [f"{name} {share:.0%}" for name, share in design["columns"].items() if share >= 0.005][:_MOST_COLUMNS]
    rest = len(design["columns"]) - len(shares)
    others = f"; {counted(rest, 'other')} {max(0, 1 - sum(list(design['columns'].values())[: len(shares)])):.0%}"
    return [
        f"{chosen} ({', '.join(parts) or 'all linear'}){lam}.",
        f"owes the differences in its values to {', '.join(shares)}{others * bool(rest)}{pooled(signals)}.",
    ]


def coefficient_table(estimate: Estimate) -> str:
    """One row for each feature, and for a policy each action."""
    count = estimate.features.count
    is_labelled = estimate.features.states == count and estimate.schema.label_numbers
    names = list(estimate.schema.label_numbers if is_labelled else map(str, range(count)))
    names = estimate.features.names() if estimate.schema.named or estimate.design else names
    keys: dict[str, list[Any]] = {"feature": names}
    if isinstance(estimate, Policy):
        keys = {"action": np.repeat(estimate.action_names, count).tolist(), "feature": names * estimate.actions}
    weights = np.where(estimate.visited, estimate.weights.T, np.nan).tolist()
    rows = zip(*keys.values(), *weights, strict=True)
    return table([*keys, *(estimate.signals or ["coefficient"])], rows, text_columns=len(keys))


def answer(estimate: Estimate, states: Array, level: float) -> dict[str, Any]:
    """Everything that the estimate can say of the states, one row each."""
    columns: dict[str, Any] = {"values": estimate.value(states), "unsupported": estimate.unsupported(states)}
    if np.isnan(columns["values"]).any():
        columns["reasons"] = estimate.reasons(states)
    if estimate.has_intervals:
        columns["low"], columns["high"] = estimate.interval(states, level)
    if isinstance(estimate, Policy):
        columns |= {"q": estimate.q(states), "greedy": estimate.greedy(states)}
        if estimate.schema.action_names:
            columns |= {"actions": estimate.action_names, "greedy_names": estimate.greedy_names(states)}
    return columns


def answer_table(estimate: Estimate, shown: dict[str, list[str]], columns: dict[str, Any], level: float) -> str:
    """The states as they are `shown`, and the columns that `answer` gave, with one row for each state and signal."""
    names = list(zip(*shown.values(), strict=True))
    headers = [*shown, *["signal"] * bool(estimate.signals)]
    text_columns = len(headers)
    headers += [
        "relative value" if isinstance(estimate, Average) else "value",
        *[f"{level * 100:g}% interval"] * estimate.has_intervals,
    ]
    if isinstance(estimate, Policy):
        headers += ["greedy", *(f"Q({action})" for action in estimate.action_names)]
    rows = list(_rows(names, estimate.signals, columns))
    signals = len(estimate.signals or ()) or 1
    if (columns["unsupported"][~np.isnan(columns["values"]).reshape(len(names), signals)[:, 0]] > 0).any():
        headers.append("unsupported")
        for row, share in zip(rows, columns["unsupported"].repeat(signals), strict=True):
            row.append(f"{100 * share:.3g}%")
    heading, *lines = table(headers, rows, text_columns).split("\n")
    if "reasons" in columns:  # after the columns, which a sentence would push apart
        reasons = np.repeat(np.array(columns["reasons"], object), signals)
        lines = [f"{line}  ({cell(reason)})" if reason else line for line, reason in zip(lines, reasons, strict=True)]
    return "\n".join([heading, *lines])


def _rows(
    names: Sequence[Sequence[str]], signals: Sequence[str] | None, columns: dict[str, Any]
) -> Iterator[list[Any]]:
    per_signal = {
        key: (each if signals else each[..., None]).tolist()
        for key, each in columns.items()
        if key in ("values", "low", "high", "q")
    }
    for row, name in enumerate(names):
        for signal in range(len(signals) if signals else 1):
            value = per_signal["values"][row][signal]
            bounds = [per_signal[key][row][signal] for key in ("low", "high") if key in columns]
            cells: list[Any] = [*name, *([signals[signal]] if signals else []), figure(value, *bounds)]
            if bounds:
                cells.append(_interval(value, *bounds))
            if "q" in columns:
                # A policy's choice may be sound where its values are withheld.
                is_idle = "reasons" in columns and columns["reasons"][row] == "it has no data"
                cells.append(None if is_idle else str(columns.get("greedy_names", columns["greedy"])[row]))
                cells += [figure(action[signal], *bounds) for action in per_signal["q"][row]]
            yield cells


def _interval(value: float, low: float, high: float) -> str | None:
    if math.isnan(value):
        return None
    return f"{figure(low, low, high)} to {figure(high, low, high)}" if math.isfinite(high - low) else "too little data"
