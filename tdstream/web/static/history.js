// What has changed: a state's value, what each policy earned, how the estimates settle, and intake.

import { colour, drawAll, literal } from "./charts.js";
import { byId, element, fill, modelName, span, swatch, table, valueCells } from "./dom.js";
import { intervalsAlong, timeAxis, timeCurves } from "./figures.js";
import { estimated, plural } from "./format.js";
import { Panel, byModel } from "./panel.js";
import { legend } from "./plots.js";
import { source } from "./source.js";
import { showWriters } from "./writers.js";

const [SMALL, TALL] = [180, 300];
const LONGEST_GAP_SECONDS = 5;
const SHARES = { tickformat: ".0%", hoverformat: ".0%", range: [-0.05, 1.05] };
const FLOWS = { rate: "Transitions learned a second", waiting: "Entries waiting" };
const MEASURES = [
  { key: "mean", title: "Mean value", scale: "linear" },
  { key: "change", title: "Median change", scale: "log" },
  { key: "margin", title: "Median 95% margin", scale: "log" },
  { key: "bounded", title: "States with an interval", scale: "linear", axis: SHARES },
  { key: "held_out", title: "Held-out error", scale: "linear" },
];

const past = new Panel(byId("past"), source.past, byId("past-key"));
const settling = new Panel(byId("convergence"), source.history, byId("convergence-key"));

export function showHistory(stream, obstacle) {
  const { signal, queried: state, heard: version } = stream; // the server reads old estimates a few at a time
  showWriters(stream);
  showReturns(stream);
  showWatched(stream);
  if (obstacle || !state) past.say(obstacle ?? "Query a state to see its past.");
  else past.show(stream, { signal, state }, (answer) => drawPast(stream, answer), { version });
  settling.show(stream, { signal }, (history) => drawSettling(stream, history), { version });
}

function drawPast(stream, answer) {
  const { answered, notes } = byModel(stream, answer);
  const series = answered
    .map((found) => ({ ...found, colour: found.model.colour }))
    .filter(({ times }) => times.length);
  if (!series.length) return notes.join("; ") || "No estimate has been kept yet";
  if (series.every(({ values }) => values.every((value) => value === null))) return "This state has never had a value";
  fill(byId("past-key"), ...legend(series, {}), ...notes.map((text) => span("warn", text)));
  drawAll(byId("past"), [{ ariaLabel: "Value over time", height: () => TALL, figure: () => timeCurves(series) }]);
}

let returnsDrawn;

function showReturns({ models, look }) {
  const tried = models.filter(({ returns }) => returns.length);
  const key = JSON.stringify([look, tried.map(({ name, returns, best_version }) => [name, returns, best_version])]);
  byId("returns-card").hidden = !tried.length;
  if (key !== returnsDrawn) drawAll(byId("returns"), tried.map(returnsChart));
  returnsDrawn = key;
}

function returnsChart(model) {
  const column = (key) => model.returns.map((each) => each[key]);
  const series = {
    name: model.name,
    colour: model.colour,
    values: column("mean"),
    low: column("low"),
    high: column("high"),
  };
  const texts = model.returns.map(({ version, episodes }, at) => {
    return `version ${version}: ${estimated(series, at).join(" (")}), from ${plural(episodes, "episode")}`;
  });
  const best = column("version").indexOf(model.best_version);
  return {
    caption: [
      modelName(model),
      span("muted", best < 0 ? "No version has been judged yet." : `The best is ${texts[best]}.`),
    ],
    ariaLabel: `Returns of ${model.name} by version`,
    height: () => 1.3 * SMALL,
    figure: () => intervalsAlong(series, { name: "version", points: column("version") }, texts, best),
  };
}

function showWatched({ models, rewards, signal }) {
  const rows = models.flatMap((model) =>
    model.watched
      .filter((each) => !each.signal || each.signal === rewards[signal])
      .map(({ name, value, low, high }) => {
        const series = { values: [value], ...(model.has_intervals && { low: [low], high: [high] }) };
        return [name, [modelName(model), model.caveat ? span("warn", " stale") : null], ...valueCells(series, 0)];
      }),
  );
  byId("watched-card").hidden = !rows.length;
  fill(byId("watched"), table(["State", "Model", "Value", "95% interval"], rows));
}

function drawSettling(stream, { intake, models }) {
  const charts = MEASURES.map((measure) => convergence(measure, stream, models)).filter(Boolean);
  const flows = Object.entries(FLOWS).filter(([key]) => intake.some((sample) => sample[key]));
  byId("intake-card").hidden = !flows.length;
  drawAll(
    byId("intake"),
    flows.map(([key, title]) => flow(intake, key, title)),
  );
  if (!charts.length) return "Each new estimate adds a point here";
  fill(byId("convergence-key"), ...stream.models.map(({ name, colour }) => span("", swatch(colour), name)));
  drawAll(byId("convergence"), charts);
}

function chart(title, traces, layout) {
  const figure = () => ({ traces, layout });
  return { caption: [element("strong", {}, title)], ariaLabel: title, height: () => SMALL, figure };
}

/** The line breaks where the server was away. */
function flow(samples, key, title) {
  const isAfterGap = (sample, at) => sample.time - samples[at - 1]?.time > LONGEST_GAP_SECONDS;
  const points = samples.flatMap((sample, at) =>
    isAfterGap(sample, at) ? [{ time: sample.time, [key]: null }, sample] : sample,
  );
  const trace = {
    x: points.map(({ time }) => new Date(time * 1000)),
    y: points.map((sample) => sample[key]),
    mode: "lines",
    line: { color: colour(0), width: 1.5 },
    hovertemplate: "%{y:,.4~r}<extra></extra>",
  };
  const xaxis = {
    ...timeAxis(
      samples.map(({ time }) => time),
      4,
    ),
    showgrid: false,
  };
  return chart(title, [trace], { xaxis, yaxis: { rangemode: "tozero", nticks: 4 } });
}

/** The line breaks where a measure is unknown, as a margin is while most states have no interval. */
function convergence({ key, title, scale, axis }, stream, pointsByModel) {
  const drawn = (point) => (point[key] != null && (scale === "linear" || point[key] > 0) ? point[key] : null);
  const traces = stream.models.flatMap((model) => {
    const points = Object.hasOwn(pointsByModel, model.name) ? pointsByModel[model.name] : [];
    if (points.every((point) => drawn(point) === null)) return [];
    return {
      name: literal(model.name),
      x: points.map((point) => new Date(point.time * 1000)),
      y: points.map(drawn),
      mode: "lines+markers",
      marker: { size: points.length < 24 ? 5 : 2 },
      line: { color: model.colour, width: 1.8 },
    };
  });
  const times = Object.values(pointsByModel).flatMap((points) => points.map(({ time }) => time));
  const yaxis = { type: scale, hoverformat: ",.7~g", nticks: 5, ...axis, ...(scale === "log" && logTicks(traces)) };
  return traces.length ? chart(title, traces, { hovermode: "x unified", xaxis: timeAxis(times, 3), yaxis }) : null;
}

/** Plotly labels a short log axis with bare digits, which read as values. */
function logTicks(traces) {
  const values = traces.flatMap((trace) => trace.y).filter(Boolean);
  const decades = Math.log10(Math.max(...values) / Math.min(...values));
  return { tickformat: ".3~g", dtick: decades > 2 ? Math.ceil(decades / 5) : decades > 0.7 ? "D2" : undefined };
}
