// Figures whose points can be picked, by a click or by the arrow keys, to ask about their states.

import { element, span, swatch } from "./dom.js";
import { curves, dots, heatMap, mapHeight, positions, rowsHeight, thinAt } from "./figures.js";
import { THIN } from "./format.js";
import { ask } from "./query.js";

const MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowDown: [0, -1], ArrowUp: [0, 1] };
const LONG_STEP = 10;
const LEAST_ROWS_HEIGHT = 260;

export const plotAxis = ({ axes }, place, points) => ({
  ...axes[place],
  place,
  points,
  isLabel: Boolean(axes[place].labels),
});

function aside({ low, thin, gain }) {
  const remarks = [gain && "relative values", !low && !thin && "no intervals"].filter(Boolean);
  return remarks.length ? span("muted", ` (${remarks.join(", ")})`) : null;
}

function nearest(axis, position) {
  const gaps = positions(axis).map((each) => Math.abs(each - position));
  return gaps.indexOf(Math.min(...gaps));
}

/** What a plot over one or two axes needs in order to show the queried state, and to change it. */
function picking({ queried: state }, held, axes) {
  const stateAt = (indices) =>
    axes.reduce((cells, { place, points }, at) => cells.with(place, points[indices[at]]), held);
  const pick = (indices) => ask(stateAt(indices));
  const found = axes.map(({ place, points }) => points.indexOf(state[place]));
  const picked = stateAt(found).every((cell, place) => cell === state[place]) ? found : null;
  const start = axes.map((axis, at) =>
    found[at] >= 0 || axis.isLabel ? Math.max(found[at], 0) : nearest(axis, state[axis.place]),
  );
  function onkeydown(event) {
    if (!(event.key in MOVES) || event.altKey || event.metaKey) return;
    event.preventDefault();
    const [across, up] = MOVES[event.key].map((move) => move * (event.shiftKey ? LONG_STEP : 1));
    const upward = axes.at(-1).isLabel ? -up : up; // labels are listed from the top
    const moves = axes.length > 1 ? [across, upward] : [across + upward];
    pick(axes.map(({ points }, at) => Math.min(Math.max(start[at] + moves[at], 0), points.length - 1)));
  }
  const ariaLabel = `Plot over ${axes.map(({ name }) => name).join(" and ")}. The arrow keys query its states.`;
  return { pick, picked, keys: { onkeydown, ariaLabel } };
}

export function linePlot(stream, held, axis, series, { height, ...options }) {
  const { pick, picked, keys } = picking(stream, held, [axis]);
  return {
    ...keys,
    height: (width) =>
      axis.isLabel ? Math.max(Math.min(height, LEAST_ROWS_HEIGHT), rowsHeight(axis, width, series.length)) : height,
    onpick: (across, up) => pick([nearest(axis, axis.isLabel ? up : across)]),
    figure: (width) => (axis.isLabel ? dots : curves)(series, axis, { ...options, width, picked: picked?.[0] }),
  };
}

/** One for each series. An answer runs fastest along whichever axis comes first in the state. */
export function mapPlots(stream, held, x, y, series) {
  const { pick, picked, keys } = picking(stream, held, [x, y]);
  const indexOf = (column, row) =>
    x.place < y.place ? row * x.points.length + column : column * y.points.length + row;
  return series.map((one) => ({
    ...keys,
    caption: [element("strong", {}, one.name), aside(one)],
    height: (width) => mapHeight(x, y, width),
    isWide: [x, y].some((axis) => axis.isLabel && axis.points.length > 12),
    onpick: (across, up) => pick([nearest(x, across), nearest(y, up)]),
    figure: (width) => heatMap(one, x, y, { indexOf, picked, width, beside: series }),
  }));
}

/** The key to a plot. It has only the marks that are in it. */
export function legend(series, { isMap, isLabel }) {
  const has = (test) => series.some((one) => one.values.some((_, at) => test(one, at)));
  const mark = (className, text) => span("", element("i", { className: `swatch ${className}` }), text);
  const named = (one) => span("", swatch(one.colour), one.name, aside(one));
  return [
    ...(isMap ? [] : series.map(named)),
    !isMap && has((one, at) => one.low?.[at] != null) && mark(isLabel ? "bar" : "band", "95% interval"),
    has(thinAt) && mark(isMap ? "struck" : "hollow", `${THIN} for an interval`),
    isMap && has((one, at) => one.values[at] === null && !thinAt(one, at)) && mark("blank", "no value"),
  ];
}
