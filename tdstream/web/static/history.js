// Charts over time: intake, and how each model's estimates settle.

import { call, streamPath } from "./api.js";
import { colour, draw, drawAll, faint, literal } from "./charts.js";
import { byId } from "./dom.js";

const MEASURES = [
  { key: "mean", title: "Mean value", scale: "linear" },
  { key: "change", title: "Median change between estimates", scale: "log" },
  { key: "margin", title: "Median 95% margin", scale: "log" },
  { key: "held_out", title: "Held-out error", scale: "linear" },
];

export async function showHistory(stream) {
  const history = await call(`${streamPath(stream)}/history?signal=${stream.signal}`);
  const charts = MEASURES.map((measure) => convergence(measure, stream, history.models)).filter(Boolean);
  await draw(byId("intake"), intake(history.intake));
  await drawAll(byId("convergence"), charts.length ? charts : [{ message: "Each new estimate adds a point here." }]);
}

function intake(samples) {
  const rates = samples.map((sample) => sample.rate);
  if (!rates.some(Boolean)) return { message: "Nothing has arrived lately." };
  const trace = {
    x: samples.map((sample) => new Date(sample.time * 1000)),
    y: rates,
    mode: "lines",
    line: { color: colour(0), width: 1.5 },
    fill: "tozeroy",
    fillcolor: faint(colour(0)),
    hovertemplate: "%{y:,.0f}/s<extra></extra>",
  };
  const xaxis = { fixedrange: true, showgrid: false, tickformat: "%H:%M:%S", nticks: 4 };
  return { traces: [trace], layout: { xaxis, yaxis: { fixedrange: true, rangemode: "tozero", nticks: 4 } } };
}

function convergence({ key, title, scale }, stream, pointsByModel) {
  const drawable = (point) => point[key] != null && (scale === "linear" || point[key] > 0);
  const traces = stream.models.flatMap((model) => {
    const points = (Object.hasOwn(pointsByModel, model.name) ? pointsByModel[model.name] : []).filter(drawable);
    if (!points.length) return [];
    return {
      name: literal(model.name),
      x: points.map((point) => point.transitions),
      y: points.map((point) => point[key]),
      mode: points.length < 12 ? "lines+markers" : "lines",
      line: { color: model.colour, width: 1.8 },
    };
  });
  const yaxis = { type: scale, hoverformat: ".4g", nticks: 5, ...(scale === "log" && logTicks(traces)) };
  const layout = { title, hovermode: "x unified", uirevision: stream.id + key, xaxis: { nticks: 5 }, yaxis };
  return traces.length ? { traces, layout } : null;
}

/** Plotly labels a short log axis with bare digits, which read as values. */
function logTicks(traces) {
  const values = traces.flatMap((trace) => trace.y);
  const decades = Math.log10(Math.max(...values) / Math.min(...values));
  return { tickformat: ".2~g", dtick: decades > 2 ? Math.ceil(decades / 5) : decades > 0.7 ? "D2" : undefined };
}
