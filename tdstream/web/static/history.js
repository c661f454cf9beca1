// What has changed: a state's value, what each policy earned, how the estimates settle, and intake.

import { colour, drawAll, literal } from "./charts.js";
import { byId, element, fill, modelName, span, swatch, table, valueCells } from "./dom.js";
import { intervalsAlong, valueRange } from "./figures.js";
import { clock, estimated, plural } from "./format.js";
import { Panel, byModel } from "./panel.js";
import { legend } from "./plots.js";
import { source } from "./source.js";
import { date, stepLevels, stepTimes, timeAxis, timeSteps } from "./steps.js";
import { showWriters } from "./writers.js";

const [SMALL, TALL] = [180, 300];
const LONGEST_GAP_SECONDS = 5;
const SHARES = { tickformat: ".0%", hoverformat: ".0%", range: [-0.05, 1.05] };
const FLOWS = { rate: "Transitions learned a second", waiting: "Entries waiting" };
const MEASURES = [
  { key: "mean", title: "Mean value", scale: "linear" },
  { key: "change", title: "Median change", scale: "log", isMoment: true },
  { key: "margin", title: "Median 95% margin", scale: "log" },
  { key: "bounded", title: "States with an interval", scale: "linear", axis: SHARES },
  { key: "held_out", title: "Held-out error", scale: "linear" },
];

const past = new Panel(byId("past"), source.past, byId("past-key"), byId("past-marks"));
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
  const marks = marksOf(series, answer.forgotten);
  fill(byId("past-marks"), ...marks.map(({ time, text }) => element("li", {}, span("muted", clock(time)), " ", text)));
  const figure = (width) => timeSteps(series, marks, width);
  drawAll(byId("past"), [{ ariaLabel: "Value over time", height: () => TALL, figure }]);
}

/** What, besides new rows, has changed the values since the first that is shown. */
function marksOf(series, forgotten) {
  const since = Math.min(...series.map(({ times }) => times[0]));
  const forgets = forgotten.map(({ time, rows }) => ({ time, text: `forgot ${plural(rows, "row")}` }));
  const changes = series.flatMap(({ name, colour, changes }) =>
    changes.map(({ time, what }) => ({ time, colour, text: `${name}: ${what}` })),
  );
  return [...forgets.filter(({ time }) => time >= since), ...changes].sort((one, other) => one.time - other.time);
}

let returnsDrawn;

function showReturns({ models, challenges, look }) {
  const tried = models.filter(({ returns }) => returns.length);
  const chartOf = (model) => returnsChart(model, challenges[model.name]);
  const key = JSON.stringify([look, tried.map(({ name, returns, best_version }) => [name, returns, best_version])]);
  byId("returns-card").hidden = !tried.length;
  if (key !== returnsDrawn) drawAll(byId("returns"), tried.map(chartOf));
  returnsDrawn = key;
}

function returnsChart(model, challenge) {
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
      span("muted", best < 0 ? "No version has been judged yet." : `The best so far is ${texts[best]}.`),
      challenge && span("muted", challenge),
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
  const flows = Object.entries(FLOWS).filter(([key]) => key === "rate" || intake.some((sample) => sample[key]));
  byId("intake-card").hidden = !intake.length;
  byId("intake-since").textContent = intake.length ? `as this server has seen it since ${clock(intake[0].time)}` : "";
  drawAll(byId("intake"), intake.length ? flows.map(([key, title]) => flow(intake, key, title)) : []);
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
    x: points.map(({ time }) => date(time)),
    y: points.map((sample) => sample[key]),
    mode: "lines",
    line: { color: colour(0), width: 1.5, shape: "vh" },
    hovertemplate: "%{y:,.4~r}<extra></extra>",
  };
  const xaxis = {
    ...timeAxis(
      samples.map(({ time }) => time),
      4,
    ),
    showgrid: false,
  };
  const top = Math.max(...samples.map((sample) => sample[key])) || 1;
  return chart(title, [trace], { xaxis, yaxis: { range: [-0.03 * top, 1.06 * top], nticks: 4 } });
}

/** The steps break where a measure is unknown, as an unscored estimate's error is. A change has no duration. */
function convergence({ key, title, scale, axis, isMoment }, stream, pointsByModel) {
  const drawn = (point) => (point[key] != null && (scale === "linear" || point[key] > 0) ? point[key] : null);
  const series = stream.models.flatMap((model) => {
    const points = Object.hasOwn(pointsByModel, model.name) ? pointsByModel[model.name] : [];
    const values = points.map(drawn);
    return values.some((value) => value !== null) ? { model, values, times: points.map(({ time }) => time) } : [];
  });
  if (!series.length) return null;
  const everyTime = Object.values(pointsByModel).flatMap((points) => points.map(({ time }) => time));
  const xaxis = timeAxis(everyTime, 3);
  const dots = series.map(({ model, values, times }) => ({
    name: literal(model.name),
    x: times.map(date),
    y: values,
    mode: "markers",
    marker: { color: model.colour, size: values.filter((value) => value !== null).length < 24 ? 5 : 3 },
  }));
  const steps = series.map(({ model, values, times }) => ({
    x: stepTimes(times, xaxis),
    y: stepLevels(values),
    mode: "lines",
    hoverinfo: "skip",
    line: { color: model.colour, width: 1.8 },
  }));
  const ticks = scale === "log" ? logTicks(dots) : { range: valueRange(series) };
  const yaxis = { type: scale, hoverformat: ",.9~g", nticks: 5, ...ticks, ...axis };
  return chart(title, isMoment ? dots : [...dots, ...steps], { hovermode: "x unified", xaxis, yaxis });
}

/** Plotly labels a short log axis with bare digits, which read as values. */
function logTicks(traces) {
  const values = traces.flatMap((trace) => trace.y).filter(Boolean);
  const decades = Math.log10(Math.max(...values) / Math.min(...values));
  return { tickformat: ".3~g", dtick: decades > 2 ? Math.ceil(decades / 5) : decades > 0.7 ? "D2" : undefined };
}
