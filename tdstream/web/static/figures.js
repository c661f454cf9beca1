// Turns series of values, `{name, colour, values, low, high, actions}`, into curves and heat maps.

import { colour, faint, literal } from "./charts.js";

const MOST_MARKERS = 40;

const isLabel = (value) => typeof value === "string";
const asText = (value) => (isLabel(value) ? literal(value) : value);

/** One chart with every series. `x` holds numbers, or labels between which no line is drawn. */
export function curves(series, x, { discrete, labelled }) {
  const few = discrete && x.length <= MOST_MARKERS;
  const traces = series.flatMap((one) => {
    const scattered = !few && one.values.includes(null); // a line cannot show a point between two gaps
    const dots = discrete && (labelled || one.actions || scattered);
    const curve = {
      name: literal(one.name),
      legendgroup: one.name,
      x: labelled ? x.map(literal) : x,
      y: one.values,
      mode: dots ? "markers" : few ? "lines+markers" : "lines",
      line: { color: one.colour, width: 2 },
      marker: { size: few ? 8 : 4 },
    };
    if (!one.low) return curve;
    return labelled ? { ...curve, error_y: errorBars(one) } : [band(one, x), curve];
  });
  const layout = {
    showlegend: true,
    hovermode: "x unified",
    scattermode: labelled ? "group" : "overlay",
    scattergap: 0.7,
    xaxis: labelled
      ? { type: "category", categoryarray: x.map(literal), range: [-0.5, x.length - 0.5], fixedrange: true }
      : { type: "linear", ...(discrete && { tickformat: ",d" }), ...(few && { tickvals: x }) },
    yaxis: { hoverformat: ".5g", fixedrange: true, ...actionTicks(series[0]) },
  };
  if (labelled) layout.yaxis.range = roomyRange(series); // Plotly would include 0, as for bars
  return { traces, layout };
}

/** The least and the greatest of the series' values and bounds. */
function extent(series) {
  const numbers = series.flatMap(({ values, low = [], high = [] }) => [...values, ...low, ...high]);
  const known = Float64Array.from(numbers.filter((value) => value !== null)).sort();
  return [known[0], known.at(-1)];
}

function roomyRange(series) {
  const [least, greatest] = extent(series);
  const room = (greatest - least) / 10 || 1;
  return [least - room, greatest + room];
}

function errorBars({ values, low, high, colour: color }) {
  const reach = (bounds) => bounds.map((bound, index) => (bound === null ? NaN : Math.abs(values[index] - bound)));
  return { array: reach(high), arrayminus: reach(low), color, width: 5 };
}

function actionTicks({ actions, action_names }) {
  if (!action_names) return actions && { dtick: 1 };
  return { tickvals: [...action_names.keys()], ticktext: action_names.map(literal) };
}

/** One closed shape for each run of bounded intervals, with null between them. */
function band({ name, colour: hex, low, high }, x) {
  const runs = [[]];
  low.forEach((bound, index) => (bound === null ? runs.push([]) : runs.at(-1).push(index)));
  const outline = (upper, lower) =>
    runs.flatMap((run) => [...run.map((at) => upper[at]), ...run.toReversed().map((at) => lower[at]), null]);
  return {
    x: outline(x, x),
    y: outline(high, low),
    legendgroup: name,
    mode: "lines",
    line: { width: 0 },
    fill: "toself",
    fillcolor: faint(hex),
    hoverinfo: "skip",
    showlegend: false,
  };
}

/** One chart for each series, on one colour scale so that they can be compared. */
export function heatMaps(series, x, y) {
  const [zmin, zmax] = extent(series);
  return series.map(({ name, values, actions, action_names }) => {
    const trace = {
      type: "heatmap",
      x: x.map(asText),
      y: y.map(asText),
      z: y.map((_, row) => values.slice(row * x.length, (row + 1) * x.length)),
      hoverongaps: false,
      hovertemplate: "(%{x}, %{y}): <b>%{z:.5g}</b><extra></extra>",
      colorbar: { thickness: 10, outlinewidth: 0, xpad: 4, ypad: 0, ...actionTicks({ actions, action_names }) },
      ...(actions ? actionScale(actions) : { colorscale: "Viridis", zmin, zmax }),
    };
    const axis = (along) => ({ showgrid: false, fixedrange: true, type: isLabel(along[0]) ? "category" : "linear" });
    return { traces: [trace], layout: { title: name, xaxis: axis(x), yaxis: axis(y) } };
  });
}

function actionScale(actions) {
  const steps = [...Array(actions).keys()];
  const colorscale = steps.flatMap((action) => [action, action + 1].map((edge) => [edge / actions, colour(action)]));
  return { colorscale, zmin: -0.5, zmax: actions - 0.5 };
}
