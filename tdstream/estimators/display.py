"""An estimate as a figure, and as a notebook shows it."""

from __future__ import annotations

from contextlib import suppress
from html import escape
from math import prod
from typing import Any

import numpy as np

from tdstream.data.labels import label_code, label_text
from tdstream.data.numbers import Array, Floats, as_table
from tdstream.errors import InputError, NoValueError
from tdstream.estimators.estimate import Average, Estimate
from tdstream.estimators.tables import every_state
from tdstream.features.automatic import Automatic

_COLOUR, _BAND = "#0072b2", "rgba(0, 114, 178, 0.2)"
_ALONG_A_LINE, _ALONG_A_SIDE, _MOST_POINTS, _MOST_LABELS = 200, 60, 5000, 40
_SHOWN_ROWS = 20


def plot(estimate: Estimate, x: str | None, y: str | None, at: Any, signal: str | int) -> Any:
    import plotly.graph_objects as go

    names = _names(estimate)
    for name in (name for name in (x, y) if name is not None and name not in names):
        raise InputError(f"the state has no column {name!r}; it has {', '.join(names[:30])}")
    chosen = [name for name in (x, y) if name is not None] or _most_telling(estimate, names)
    places, held = [names.index(name) for name in chosen], _held(estimate, at)
    ticks = [_ticks(estimate, place, _ALONG_A_SIDE if places[1:] else _ALONG_A_LINE) for place in places]
    states = np.tile(held, (prod(map(len, ticks)), 1))
    states[:, places] = np.stack([each.ravel() for each in np.meshgrid(*ticks)], axis=1)
    answers = estimate.answers(estimate.checked(states))[:, :, _signal_number(estimate, signal)]
    values, low, high = np.where(np.isfinite(answers), answers, np.nan)
    shown = [_shown(estimate, place, each) for place, each in zip(places, ticks, strict=True)]
    title = "relative value" if isinstance(estimate, Average) else "value"
    if places[1:]:
        grid = values.reshape(len(ticks[1]), -1)
        traces = [go.Heatmap(x=shown[0], y=shown[1], z=grid, colorscale="Viridis", colorbar_title=title)]
    elif len(values) <= _MOST_LABELS or isinstance(shown[0][0], str):
        bars = {"array": high - values, "arrayminus": values - low}
        symbols = np.where(
            np.isnan(high - low), "circle-open", "circle"
        )  # a missing bar must not look like a short one
        traces = [
            go.Scatter(x=shown[0], y=values, error_y=bars, mode="markers", marker={"color": _COLOUR, "symbol": symbols})
        ]
    else:
        edge = {"x": shown[0], "mode": "lines", "line_width": 0}
        traces = [
            go.Scatter(y=low, name="low", **edge),
            go.Scatter(y=high, name="high", fill="tonexty", fillcolor=_BAND, **edge),
            go.Scatter(x=shown[0], y=values, name=title, mode="lines", line_color=_COLOUR),
        ]
    used = estimate.features.places or range(len(names))
    rest = [
        f"{names[place]} = {_text(_shown(estimate, place, held[[place]])[0])}" for place in used if place not in places
    ]
    figure = go.Figure(traces, {"template": "simple_white", "showlegend": False})
    for update, name, each in zip((figure.update_xaxes, figure.update_yaxes), chosen, shown, strict=False):
        update(title=escape(name), type="category" if isinstance(each[0], str) else "linear")
    figure.update_layout(title=escape("At " + ", ".join(rest[:6]) + ", ..." * (len(rest) > 6)) if rest else None)
    return figure if places[1:] else figure.update_yaxes(title=f"{title}, with its 95% interval")


def _names(estimate: Estimate) -> list[str]:
    schema = estimate.schema
    if schema.named:
        return schema.named.names
    return ["state"] if schema.width == 1 else [f"state_{place}" for place in range(schema.width)]


def _most_telling(estimate: Estimate, names: list[str]) -> list[str]:
    used = [names[place] for place in estimate.features.places or range(len(names))]
    shares = (estimate.design or {}).get("columns", {})
    share = {name: shares.get(name) or shares.get(f"state[{names.index(name)}]") or 0 for name in used}
    return sorted(used, key=lambda name: -share[name])[:2]


def _held(estimate: Estimate, at: Any) -> Floats:
    """The state that is varied: `at`, with what it leaves out taken from a typical start state."""
    named, held = estimate.schema.named, np.zeros(estimate.schema.width)
    if starts := estimate.starts:
        order = np.argsort(starts.states, axis=0)
        middle = (starts.shares[order].cumsum(axis=0) >= 0.5).argmax(axis=0)
        held = np.take_along_axis(starts.states, order, axis=0)[middle, np.arange(len(held))]
    if at is None:
        return held
    if named and isinstance(at, dict):
        for name in at.keys() - named.places.keys():
            raise InputError(f"the state has no column {name!r}; it has {', '.join(named.places)}")
        at = {name: column[0] for name, column in named.columns(held[None]).items()} | at
    return np.asarray(as_table(estimate.checked(at))[0])


def _ticks(estimate: Estimate, place: int, count: int) -> Floats:
    features, named = estimate.features, estimate.schema.named
    if (listed := every_state(estimate)) is not None:
        codes, first = np.unique(as_table(listed)[:, place], return_index=True)
        codes = codes[np.argsort(first)]
        return np.asarray(codes[:: 1 + len(codes) // _MOST_POINTS])
    if named and (field := named.owners[place]).is_label:
        designed = features.inputs["labels"] if isinstance(features, Automatic) else ()
        labels = field.labels or next((each["labels"] for each in designed if each["place"] == place), ())
        ticks = np.array([label_code(label) for label in labels if label is not None][:_MOST_LABELS])
    else:
        box = np.array(estimate.state_range or features.bounds() or np.full((2, place + 1), np.nan))[:, place]
        ticks = np.linspace(box[0], box[1], count) if np.isfinite(box).all() else np.empty(0)
    if not len(ticks):
        raise InputError(f"no values of {_names(estimate)[place]} are known, so it cannot be an axis")
    return ticks


def _shown(estimate: Estimate, place: int, codes: Array) -> list[Any]:
    schema = estimate.schema
    if schema.labels:
        return [schema.labels[int(code)] for code in codes]
    if schema.named and schema.named.owners[place].is_label:
        return [label_text(code) or "(missing)" for code in codes.tolist()]
    return list(codes.tolist())


def _signal_number(estimate: Estimate, signal: str | int) -> int:
    names: list[Any] = list(estimate.signals or ())
    if signal not in names and signal not in range(estimate.weights.shape[1]):
        raise InputError(f"there is no reward signal {signal!r}")
    return names.index(signal) if signal in names else int(signal)


def as_html(estimate: Estimate) -> str:
    lines = [repr(estimate)]
    if isinstance(estimate, Average):
        lines.append(_with_interval("Gain", estimate.gain, *estimate.gain_interval()))
    else:
        with suppress(NoValueError):
            lines.append(_with_interval("Value of the start states", *estimate.start_value()))
    if shares := {name: share for name, share in (estimate.design or {}).get("columns", {}).items() if share}:
        lines.append(
            "Differences in value come from "
            + ", ".join(f"{name} {share:.0%}" for name, share in list(shares.items())[:8])
        )
    heading, *rest = map(escape, [*lines, *estimate.notes])
    return "".join([f"<p><b>{heading}</b></p>", *(f"<p>{line}</p>" for line in rest), _table(estimate)])


def _with_interval(what: str, *figures: Any) -> str:
    each = zip(*map(np.atleast_1d, figures), strict=True)
    return f"{what}: " + "; ".join(f"{_text(value)} (95%: {low:.4g} to {high:.4g})" for value, low, high in each)


def _table(estimate: Estimate) -> str:
    if estimate.features.count > 1 << 20 or (states := every_state(estimate)) is None:
        return ""
    frame = estimate.to_frame(states[:_SHOWN_ROWS])
    rows = [("th", frame.column_names), *(("td", map(_text, row.values())) for row in frame.to_pylist())]
    body = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>" for tag, cells in rows
    )
    more = f"<p>The first {_SHOWN_ROWS} of {len(states):,} states; <code>to_frame()</code> has them all.</p>"
    return f"<table>{body}</table>" + more * (len(states) > _SHOWN_ROWS)


def _text(value: Any) -> str:
    if value is None or value != value:
        return "none"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
