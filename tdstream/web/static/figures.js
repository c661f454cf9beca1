// Turns series, `{name, colour, values, low, high}`, into curves, dot plots and heat maps.
// An axis is `{name, points, isLabel}`. A series of actions has their names as `choices`, and may say which are `thin`.

import { colour, faint, literal, themeColour } from "./charts.js";
import { THIN, estimated, number } from "./format.js";
import { cellText, isThin } from "./state.js";
import { notation, ticksAcross } from "./ticks.js";

const MARKER_PIXELS = 24;
const MOST_NAMED_TICKS = 24;
const CHARACTER_PIXELS = 7;
const TOOLTIP_CHARACTERS = 40;
const SHORT_LABEL = 16;
const MOST_LINES = 4;
const LINE_PIXELS = 14.5;
const ROUNDING = 1e-9;
const SIDE_PIXELS = 100; // that the labels beside a plot may take
const APART = 0.4; // of an axis's length, from its last number to the point for a missing one
export const UNSEEN = { hoverinfo: "text", mode: "markers", marker: { opacity: 0 } };

export const thinAt = (one, at) => one.thin?.[at] ?? isThin(one, at);
const only = (one, keep) => one.values.map((value, at) => (keep(at) ? value : null));
const titled = (text) => text && { text: literal(shortened(text, 48)), standoff: 8, font: { size: 12 } };

/** An axis of numbers may end with null, for a missing one. */
export function positions({ points, isLabel }) {
  if (isLabel) return [...points.keys()];
  return points.map((point) => point ?? points.at(-2) + APART * (points.at(-2) - points[0] || 1));
}

/** Long labels often differ only at one end, so the middle goes. */
function shortened(text, most) {
  const letters = [...text];
  if (letters.length <= most) return text;
  return `${letters.slice(0, Math.ceil(most / 2) - 1).join("")}…${letters.slice(-Math.floor(most / 2)).join("")}`;
}

const linesOf = (text, letters) =>
  text.match(new RegExp(`\\S.{0,${letters - 1}}(?=\\s|$)|\\S{${letters}}`, "gsu")) ?? [];
export const joined = (lines) => lines.map(literal).join("<br>");

/** For a label at the side of a plot that is `width` wide. */
function labelLines(label, width) {
  const letters = Math.max(SHORT_LABEL, Math.floor((0.42 * width) / CHARACTER_PIXELS));
  const lines = linesOf(cellText(label), letters);
  return lines.length <= MOST_LINES
    ? lines
    : [lines[0], `…${lines.at(1 - MOST_LINES)}`, ...lines.slice(2 - MOST_LINES)];
}

export function valueText(one, at) {
  if (one.values[at] === null) return one.reasons?.[at] ?? (thinAt(one, at) ? THIN : "no value");
  if (one.choices) return `${one.choices[one.values[at]]}${thinAt(one, at) ? ` (${THIN})` : ""}`;
  if (one.thin) return `±${number(one.values[at], 3)}`;
  const [value, interval] = estimated(one, at);
  return `${value} (${interval})`;
}

function tooltip(places, series, at) {
  const state = places.map(([{ name, points }, index]) => `${name}: ${cellText(points[index])}`);
  const lines = (texts) => joined(texts.flatMap((text) => linesOf(text, TOOLTIP_CHARACTERS)));
  return `<b>${lines(state)}</b><br>${lines(series.map((one) => `${one.name}: ${valueText(one, at)}`))}`;
}

export function extent(numbers) {
  const known = Float64Array.from(numbers.filter((value) => value !== null)).sort();
  return known.length ? [known[0], known.at(-1)] : null;
}

/** A value with too little data may be wild, so it sets a scale only where there is no other. */
function firmExtent(series) {
  const firm = series.flatMap((one) => only(one, (at) => !one.isBehind && !thinAt(one, at)));
  return extent(firm) ?? extent(series.flatMap((one) => one.values)) ?? [0, 1];
}

/** Room for the values, and for their intervals unless those would flatten them. */
export function valueRange(series, { isWhole } = {}) {
  if (series[0].choices) return [-0.5, series[0].choices.length - 0.5];
  const values = series.flatMap((one) => one.values);
  const [least, greatest] = (isWhole && extent(values)) || firmExtent(series);
  const widths = series.flatMap(({ low = [], high }) =>
    low.flatMap((bound, at) => (bound === null ? [] : high[at] - bound)),
  );
  const reach = Math.max(greatest - least, Float64Array.from(widths).sort()[widths.length >> 1] ?? 0);
  const near = (value) => (value === null ? null : Math.min(Math.max(value, least - reach), greatest + reach));
  const [from, to] = extent(
    [least, greatest, ...values, ...series.flatMap(({ low = [], high = [] }) => [...low, ...high])].map(near),
  );
  const room = (to - from > Math.abs(to) * ROUNDING ? to - from : Math.abs(to) || 1) / 16;
  return [from - room, to + room];
}

export function valueAxis(series, { range, title, isWhole }) {
  const { choices } = series[0];
  const names =
    choices && choices.length <= MOST_NAMED_TICKS && choices.map((name) => literal(shortened(name, SHORT_LABEL)));
  const ticks = names && { tickvals: [...choices.keys()], ticktext: names };
  return { type: "linear", range: range ?? valueRange(series, { isWhole }), title: titled(title), ...ticks };
}

/** Unseen points that carry the tooltips, so that a state with no value has one too. */
function probe(axis, series, along, [from, to]) {
  const height = (at) =>
    Math.min(Math.max(series.find((one) => one.values[at] !== null)?.values[at] ?? from, from), to);
  return {
    [along]: positions(axis),
    [along === "x" ? "y" : "x"]: axis.points.map((_, at) => height(at)),
    hovertext: axis.points.map((_, at) => tooltip([[axis, at]], series, at)),
    ...UNSEEN,
  };
}

export const quiet = (traces) => traces.filter(Boolean).map((trace) => ({ hoverinfo: "skip", ...trace }));
const hollow = (one, size) => ({ size, color: themeColour("card"), line: { color: one.colour, width: 1.5 } });

/** A series' band and line. Where there is too little data the line is dotted, and its points are hollow. */
export function curve(one, x, isMarked) {
  const [firm, thin] = [only(one, (at) => !thinAt(one, at)), only(one, (at) => thinAt(one, at))];
  // A line cannot show a point between two gaps.
  const isAlone = (y, at) => one.choices || (y[at - 1] == null && y[at + 1] == null);
  const size = (y) => y.map((_, at) => (isMarked(at) ? 8 : isAlone(y, at) ? 5 : 0));
  const line = { color: one.colour, width: 2 };
  const marker = { size: size(firm), opacity: 1, line: { width: 0 } };
  const hasThin = thin.some((value) => value !== null);
  return [
    one.low && band(one, x),
    hasThin && !one.choices && { x, y: one.values, mode: "lines", line: { ...line, width: 1.2, dash: "dot" } },
    hasThin && { name: THIN, x, y: thin, mode: "markers", marker: { ...hollow(one, size(thin)), opacity: 1 } },
    { name: literal(one.name), x, y: firm, mode: one.choices ? "markers" : "lines+markers", line, marker },
  ];
}

/** Separate measurements along a number, of which one may be ringed. */
export function intervalsAlong(one, { name, points: x }, hovertext, ringed) {
  const { low, high } = one;
  const bars = { x: x.flatMap((at) => [at, at, null]), y: low.flatMap((bound, at) => [bound, high[at], null]) };
  const ring = { symbol: "circle-open", size: 18, color: themeColour("text") };
  const traces = [
    { ...bars, mode: "lines", line: { color: one.colour, width: 2 } },
    { name: THIN, x, y: only(one, (at) => thinAt(one, at)), mode: "markers", marker: hollow(one, 8) },
    {
      name: literal(one.name),
      x,
      y: only(one, (at) => !thinAt(one, at)),
      mode: "markers",
      marker: { size: 8, color: one.colour },
    },
    ringed >= 0 && { x: [x[ringed]], y: [one.values[ringed]], mode: "markers", marker: ring },
  ];
  const xaxis = { title: titled(name), ...(x.at(-1) - x[0] < 10 && { tickvals: x }) };
  return {
    traces: [...quiet(traces), { x, y: one.values, hovertext, ...UNSEEN }],
    layout: { hovermode: "x", hoverdistance: -1, xaxis, yaxis: valueAxis([one], { isWhole: true }) },
  };
}

/** Along a number. `others` are lists of values to draw faintly behind. */
export function curves(series, axis, { picked, width, others = [], showsName = true, ...scale }) {
  const [x, gap] = [positions(axis), axis.points.indexOf(null)];
  const parted = (one) => (gap < 0 ? [one] : [masked(one, (at) => at < gap), masked(one, (at) => at === gap)]);
  const isMarked = (at) => at === gap || x.length * MARKER_PIXELS <= width;
  const traces = series.flatMap(parted).flatMap((one) => curve(one, x, isMarked));
  const behind = others
    .flatMap((values) => parted({ values }))
    .map(({ values: y }) => ({
      x,
      y,
      mode: "lines+markers",
      opacity: 0.3,
      line: { color: themeColour("muted"), width: 1 },
      marker: { size: x.map((_, at) => (at === gap ? 5 : 0)), line: { width: 0 } },
    }));
  const yaxis = valueAxis(series, scale);
  const room = (x.at(-1) - x[0]) / (gap < 0 ? 50 : 16) || 1;
  const xaxis = { type: "linear", range: [x[0] - room, x.at(-1) + room], title: showsName && titled(axis.name) };
  Object.assign(xaxis, curveTicks(x, gap, width - SIDE_PIXELS));
  const cursor = {
    type: "line",
    x0: x[picked],
    x1: x[picked],
    yref: "paper",
    y0: 0,
    y1: 1,
    line: cursorLine(1, "dash"),
  };
  return {
    traces: [...quiet([...behind, ...traces]), probe(axis, series, "x", yaxis.range)],
    layout: { hovermode: "x", hoverdistance: -1, xaxis, yaxis, shapes: picked >= 0 ? [cursor] : [] },
  };
}

function masked({ values, low, high, ...one }, keep) {
  const part = (column) => column?.map((value, at) => (keep(at) ? value : null));
  return { ...one, values: part(values), low: part(low), high: part(high) };
}

/** The numbers keep clear of the name of a missing one, which is last if there is a `gap`. */
function curveTicks(x, gap, pixels) {
  if (gap < 0) return ticksAcross([x[0], x.at(-1)], pixels, x);
  const numbers = x.slice(0, gap);
  const { tickvals, ticktext, ...style } = ticksAcross([x[0], x[gap - 1]], pixels / (1 + 2 * APART), numbers);
  return { ...style, tickvals: [...tickvals, x[gap]], ticktext: [...ticktext, cellText(null)] };
}

const cursorLine = (width, dash) => ({ color: themeColour("text"), width, dash });

/** One closed shape for each run of bounded intervals, with null between them. */
function band({ colour: hex, low, high }, x) {
  const runs = [[]];
  low.forEach((bound, index) => (bound === null || high[index] === null ? runs.push([]) : runs.at(-1).push(index)));
  const outline = (upper, lower) =>
    runs.flatMap((run) => [...run.map((at) => upper[at]), ...run.toReversed().map((at) => lower[at]), null]);
  const line = { color: faint(hex), width: runs.some((run) => run.length === 1) ? 3 : 0 };
  return { x: outline(x, x), y: outline(high, low), mode: "lines", line, fill: "toself", fillcolor: faint(hex) };
}

const hasLongLabels = ({ points }) => points.some((label) => cellText(label).length > SHORT_LABEL);

const besideRows = (axis, width) => (axis.isLabel && hasLongLabels(axis) ? 0.55 * width : width - SIDE_PIXELS);

/** Of a plot that has a row for each of the axis's labels. */
export function rowsHeight({ points }, width, seriesCount = 1) {
  const lines = Math.max(...points.map((label) => labelLines(label, width).length));
  return 70 + points.length * Math.max(lines * LINE_PIXELS + 7, Math.min(10 * seriesCount + 8, 64));
}

function labelRows(axis, width, showsName) {
  return {
    type: "linear",
    range: [axis.points.length - 0.5, -0.5],
    tickvals: positions(axis),
    ticktext: axis.points.map((label) => joined(labelLines(label, width))),
    tickfont: { size: 11 },
    title: showsName && axis.name !== "state" && titled(axis.name),
  };
}

/** A row for each label, so that long ones can be read. A value with too little data could be anywhere on its row. */
export function dots(series, axis, { picked, width, others = [], showsName = true, ...scale }) {
  const xaxis = valueAxis(series, { ...scale, isWhole: true });
  const traces = series.flatMap((one, index) => {
    const y = positions(axis).map((at) => at + (0.7 * (index - (series.length - 1) / 2)) / series.length);
    const thin = only(one, (at) => thinAt(one, at));
    const spans = (ends, line) => ({
      x: y.flatMap((_, at) => [...ends(at), null]),
      y: y.flatMap((height) => [height, height, null]),
      mode: "lines",
      line: { color: one.colour, ...line },
    });
    return [
      one.low && spans((at) => [one.low[at], one.high[at]], { width: 2 }),
      spans((at) => (thinAt(one, at) ? xaxis.range : [null, null]), { width: 1, dash: "dot" }),
      { name: THIN, x: thin, y, mode: "markers", marker: hollow(one, 8) },
      {
        name: literal(one.name),
        x: only(one, (at) => !thinAt(one, at)),
        y,
        mode: "markers",
        marker: { size: 8, color: one.colour },
      },
    ];
  });
  const rows = positions(axis);
  const behind = others.map((x) => ({
    x,
    y: rows,
    mode: "markers",
    opacity: 0.35,
    marker: { color: themeColour("muted"), size: 5 },
  }));
  const empty = rows.filter((at) => series.every((one) => one.values[at] === null && !thinAt(one, at)));
  const words = {
    x: empty.map(() => xaxis.range[0]),
    y: empty,
    text: " no value",
    mode: "text",
    textposition: "right",
  };
  const cursor = { type: "rect", xref: "paper", x0: 0, x1: 1, y0: picked - 0.5, y1: picked + 0.5, line: { width: 0 } };
  return {
    traces: [...quiet([...behind, ...traces, words]), probe(axis, series, "y", xaxis.range)],
    layout: {
      hovermode: "y",
      hoverdistance: -1,
      xaxis: {
        ...xaxis,
        ...(!xaxis.ticktext && ticksAcross(xaxis.range, besideRows(axis, width))),
        side: rows.length > 16 ? "top" : "bottom",
      },
      yaxis: labelRows(axis, width, showsName),
      shapes: picked >= 0 ? [{ ...cursor, fillcolor: `${themeColour("muted")}1c`, layer: "below" }] : [],
    },
  };
}

function edges(axis) {
  const at = positions(axis);
  const between = at.slice(1).map((next, index) => (at[index] + next) / 2);
  return at.length > 1
    ? [2 * at[0] - between[0], ...between, 2 * at.at(-1) - between.at(-1)]
    : [at[0] - 0.5, at[0] + 0.5];
}

function labelColumns(axis, width) {
  const isUpright = axis.points.some(
    (label) => cellText(label).length * CHARACTER_PIXELS > (0.7 * width) / axis.points.length,
  );
  const every = Math.ceil((13 * axis.points.length) / (0.7 * width));
  const tickvals = positions(axis).filter((at) => at % every === 0);
  const ticktext = tickvals.map((at) => literal(shortened(cellText(axis.points[at]), SHORT_LABEL + 4)));
  return { tickvals, ticktext, tickangle: isUpright ? -90 : 0, tickfont: { size: 11 } };
}

export const mapHeight = (x, y, width) =>
  Math.max(340, y.isLabel ? rowsHeight(y, 0.8 * width) : 0) + (x.isLabel && hasLongLabels(x) ? 130 : 0);

/** `indexOf(column, row)` finds a cell in the series. All the series that are `beside` it share its colour scale. */
export function heatMap(one, x, y, { indexOf, picked, width, beside }) {
  const [across, up] = [edges(x), edges(y)];
  const cells = (of) => y.points.map((_, row) => x.points.map((_, column) => of(indexOf(column, row), column, row)));
  const [zmin, zmax] = firmExtent(beside);
  const { tickvals, ticktext } = valueAxis([one], {});
  const grid = { type: "heatmap", x: across, y: up };
  const colours = {
    ...grid,
    z: cells((at) => one.values[at]),
    hoverinfo: "skip",
    colorbar: {
      thickness: 10,
      outlinewidth: 0,
      xpad: 4,
      ypad: 0,
      tickvals,
      ticktext,
      ...notation([zmin, zmax]),
      lenmode: "pixels",
      len: 260,
      y: 1,
      yanchor: "top",
    },
    ...(one.choices ? actionScale(one.choices.length) : { colorscale: "Viridis", zmin, zmax }),
  };
  const card = themeColour("card");
  const veil = {
    ...grid,
    name: THIN,
    z: cells((at) => Number(thinAt(one, at))),
    zmin: 0,
    zmax: 1,
    colorscale: [
      [0, `${card}00`],
      [1, `${card}b8`],
    ],
    showscale: false,
    hoverinfo: "text",
    hovertext: cells((at, column, row) =>
      tooltip(
        [
          [x, column],
          [y, row],
        ],
        [one],
        at,
      ),
    ),
  };
  const struck = cells((at, column, row) => thinAt(one, at) && [column, row])
    .flat()
    .filter(Boolean);
  const strokes = {
    x: struck.flatMap(([column]) => [across[column], across[column + 1], null]),
    y: struck.flatMap(([, row]) => [up[row], up[row + 1], null]),
    mode: "lines",
    line: { color: themeColour("muted"), width: 0.7 },
    hoverinfo: "skip",
  };
  const plain = (axis, ends) => ({ type: "linear", range: [ends[0], ends.at(-1)], title: titled(axis.name) });
  const numbers = ticksAcross([across[0], across.at(-1)], besideRows(y, width) - SIDE_PIXELS);
  const [column, row] = picked ?? [];
  const cursor = {
    type: "rect",
    x0: across[column],
    x1: across[column + 1],
    y0: up[row],
    y1: up[row + 1],
    line: cursorLine(2),
  };
  return {
    traces: [colours, strokes, veil],
    layout: {
      xaxis: { showgrid: false, ...plain(x, across), ...(x.isLabel ? labelColumns(x, width) : numbers) },
      yaxis: { showgrid: false, ...(y.isLabel ? labelRows(y, 0.8 * width, true) : plain(y, up)) },
      shapes: picked ? [cursor] : [],
    },
  };
}

function actionScale(actions) {
  const steps = [...Array(actions).keys()];
  const colorscale = steps.flatMap((action) => [action, action + 1].map((edge) => [edge / actions, colour(action)]));
  return { colorscale, zmin: -0.5, zmax: actions - 0.5 };
}
