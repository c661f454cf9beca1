// The main plot: each model's values along one or two axes.

import { BadAddress, address, placeOf } from "./address.js";
import { drawAll } from "./charts.js";
import { byId, fill, offer, span } from "./dom.js";
import { count } from "./format.js";
import { heldChanges, numberField, numberInAddress, setField, showHeld } from "./held.js";
import { LAYERS } from "./layers.js";
import { Panel, byModel } from "./panel.js";
import { legend, linePlot, mapPlots, plotAxis } from "./plots.js";
import { source } from "./source.js";

const HEIGHT = 380;

export const valuesPanel = new Panel(byId("values"), source.ask, byId("values-key"));

const ranges = { x: rangeFields("x"), y: rangeFields("y") };

export function showValues(stream) {
  if (stream.axes.length > 1 && address.get("x") === null) return chooseAxes(stream);
  const x = placeOf(address.get("x") ?? stream.names[0], stream.names, "column");
  const y = address.get("y") === null ? null : placeOf(address.get("y"), stream.names, "column");
  if (x === y) throw new BadAddress("The address has the same column on both axes.");
  const layers = Object.keys(LAYERS).filter((key) => stream.shown.some((model) => LAYERS[key].suits(model, stream)));
  const layer = layers[placeOf(address.get("show") ?? "value", layers, "layer")];
  showControls(stream, x, y, layers, layer);
  const zoomed = [x, y].flatMap((place) =>
    place !== null && rangeOf(stream, place) ? [[place, rangeOf(stream, place)]] : [],
  );
  const question = { ...slice(stream, x, y), held: heldChanges(stream), ranges: Object.fromEntries(zoomed) };
  const look = [x, layer, stream.queried, address.get("model")];
  valuesPanel.show(stream, question, (answer) => draw(stream, answer, x, y, LAYERS[layer]), { look });
}

const slice = ({ signal }, x, y) => ({
  view: "slice",
  signal,
  places: y === null ? [x] : [Math.min(x, y), Math.max(x, y)],
});

/** The column with the most effect; and for a vector, whose numbers usually act together, the first two. */
function chooseAxes(stream) {
  const question = { view: "drivers", signal: stream.signal, model: stream.leading.name };
  byId("axes").hidden = byId("held").hidden = true;
  valuesPanel.show(stream, question, ({ models: [{ curves = [] }] }) => {
    const order = [...new Set([...curves.map(({ place }) => place), ...stream.axes.keys()])];
    const [x, y] = stream.state ? [order[0]] : order.slice(0, 2).sort((one, other) => one - other);
    queueMicrotask(() => address.set({ x: stream.names[x], y: stream.names[y] ?? null }));
  });
}

function rangeOf({ names }, place) {
  const ends = address.get(`range.${names[place]}`)?.split(",");
  return ends ? ends.map((text) => numberInAddress(text, names[place])) : null;
}

const zoom = (name, ends) => address.set({ [`range.${name}`]: ends && ends.join(",") });

function rangeFields(key) {
  const accept = () => {
    const ends = fields.map((field) => field.value.trim());
    zoom(byId(`range-${key}`).dataset.name, ends.includes("") ? null : ends);
  };
  const fields = ["from", "to"].map((end) => numberField(`${key === "x" ? "Across" : "Against"} ${end}`, accept));
  byId(`range-${key}`).append(fields[0], "to", fields[1]);
  return fields;
}

function showControls(stream, x, y, layers, layer) {
  const { names, axes } = stream;
  const across = names.filter((_, place) => source.offers(slice(stream, place, null)));
  const up = names.filter((_, place) => place !== x && source.offers(slice(stream, x, place)));
  const labelled = layers.map((key) => [key, LAYERS[key].label]);
  offer(byId("axis-x"), across, names[x]);
  offer(byId("axis-y"), [["", "nothing"], ...up], names[y] ?? "");
  offer(byId("layer"), labelled, layer);
  byId("axes").hidden = false;
  byId("layer").parentNode.hidden = layers.length < 2;
  byId("axis-x").parentNode.hidden = byId("axis-y").parentNode.hidden = names.length < 2;
  byId("axis-x").onchange = ({ target: { value } }) => {
    const place = names.indexOf(value);
    const other = place === y ? x : y !== null && source.offers(slice(stream, place, y)) ? y : null;
    address.set({ x: value, y: names[other] ?? null });
  };
  for (const [key, place] of Object.entries({ x, y })) {
    const axis = axes[place];
    byId(`range-${key}`).hidden = !source.isLive || !axis || axis.low === null;
    byId(`range-${key}`).dataset.name = axis?.name;
    if (axis)
      (rangeOf(stream, place) ?? [axis.low, axis.high]).forEach(
        (end, at) => ranges[key][at] && setField(ranges[key][at], end),
      );
  }
  showHeld(
    stream,
    [...axes.keys()].filter((place) => place !== x && place !== y),
  );
}

byId("axis-y").onchange = ({ target }) => address.set({ y: target.value || null });
byId("layer").onchange = ({ target }) => address.set({ show: target.value === "value" ? null : target.value });

function draw(stream, answer, x, y, layer) {
  const { answered, notes } = byModel({ models: stream.shown }, answer);
  const suited = answered.filter(({ model }) => layer.suits(model, stream));
  const series = suited.flatMap((each, index) => layer.series(each, stream, index));
  if (!series.length) return notes.join("; ") || "No model has this to show";
  const pointsOf = (place) => answer.points[y !== null && place === Math.max(x, y) ? 1 : 0];
  const axes = [x, y].flatMap((place) => (place === null ? [] : plotAxis(stream, place, pointsOf(place))));
  const remarks = [...axes.map((axis) => thinning(stream, axis)), layer.note?.(stream)].filter(Boolean);
  const key = legend(series, { isMap: y !== null, isLabel: axes[0].isLabel });
  fill(
    byId("values-key"),
    ...key,
    ...remarks.map((text) => span("muted", text)),
    ...notes.map((text) => span("warn", text)),
  );
  if (y !== null) return drawAll(byId("values"), mapPlots(stream, answer.held, ...axes, series));
  const title = [layer.label, stream.rewards?.[stream.signal]].filter(Boolean).join(", ");
  const plot = linePlot(stream, answer.held, axes[0], series, { height: HEIGHT, title });
  drawAll(byId("values"), [source.isLive && !axes[0].isLabel ? zoomable(plot, axes[0]) : plot]);
}

function thinning({ states }, { name, labels, points, isLabel }) {
  if (isLabel) return labels.length > points.length && `the ${points.length} commonest labels of ${name}`;
  return states && points.at(-1) - points[0] >= points.length && `${count(points.length)} evenly spaced states`;
}

/** On a touch screen a drag must scroll the page, so there the fields do the zooming. */
function zoomable({ figure, ...plot }, { name }) {
  function plotly_relayout({ "xaxis.range[0]": from, "xaxis.range[1]": to }) {
    const digits = Math.log10(Math.max(-from, to) / (to - from)) + 4;
    if (from < to)
      zoom(
        name,
        [from, to].map((end) => Number(end.toPrecision(Math.min(Math.max(digits, 3), 17)))),
      );
  }
  function withDrag(width) {
    const { traces, layout } = figure(width);
    const dragmode = matchMedia("(pointer: coarse)").matches ? false : "zoom";
    return { traces, layout: { ...layout, dragmode, xaxis: { ...layout.xaxis, fixedrange: false } } };
  }
  return { ...plot, figure: withDrag, events: { plotly_relayout, plotly_doubleclick: () => zoom(name, null) } };
}
