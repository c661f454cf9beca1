// Figures over time. An estimate holds until the next is published, so each is a level step and never a slope.

import { themeColour } from "./charts.js";
import { UNSEEN, curve, extent, joined, quiet, valueAxis, valueText } from "./figures.js";
import { clock } from "./format.js";

const FEW_TIMES = 12;
const NUMBER_PIXELS = 44;

export const date = (epochSeconds) => new Date(epochSeconds * 1000);

/** It spans a few seconds at least, or one moment would be ticked in microseconds. */
export function timeAxis(times, nticks) {
  const [from, to] = extent(times);
  const room = Math.max((to - from) / 20, 2);
  return { type: "date", range: [from - room, to + room].map(date), nticks, tickangle: 0 };
}

/** Where each step starts and ends. The last runs to the end of the axis. */
export const stepTimes = (times, { range }) =>
  times.flatMap((time, at) => [date(time), at + 1 < times.length ? date(times[at + 1]) : range[1]]);
export const stepLevels = (values) => values?.flatMap((value) => [value, value]);

/** Each series has its own `times`. A mark is `{time, colour}`, and they come oldest first. */
export function timeSteps(series, marks, width) {
  const xaxis = timeAxis([...series.flatMap(({ times }) => times), ...marks.map(({ time }) => time)], 5);
  const traces = series.flatMap((one) => {
    const [values, low, high] = [one.values, one.low, one.high].map(stepLevels);
    const isMarked = (at) => at % 2 === 0 && one.times.length <= FEW_TIMES;
    const hovertext = one.times.map((time, at) =>
      joined([`from ${clock(time)}`, `${one.name}: ${valueText(one, at)}`]),
    );
    return [
      ...quiet(curve({ ...one, values, low, high }, stepTimes(one.times, xaxis), isMarked)),
      { x: one.times.map(date), y: one.values, hovertext, ...UNSEEN },
    ];
  });
  const shapes = marks.map(({ time, colour }) => ({
    type: "line",
    x0: date(time),
    x1: date(time),
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: colour ?? themeColour("text"), width: 1, dash: "dot" },
  }));
  const annotations = numbering(marks, xaxis.range, width);
  const margin = { l: 36, r: 12, t: marks.length ? 22 : 8, b: 24 };
  return { traces, layout: { hoverdistance: -1, xaxis, yaxis: valueAxis(series, {}), shapes, annotations, margin } };
}

/** Marks are numbered from 1. Those that are too close for a number each share a label. */
function numbering(marks, [from, to], width) {
  const groups = [];
  marks.forEach(({ time }, at) => {
    const share = (date(time) - from) / (to - from);
    if ((share - groups.at(-1)?.share) * width < NUMBER_PIXELS) groups.at(-1).last = at + 1;
    else groups.push({ share, first: at + 1 });
  });
  return groups.map(({ share, first, last }) => ({
    xref: "paper",
    x: share,
    xanchor: "left",
    xshift: -6,
    yref: "paper",
    y: 1,
    yanchor: "bottom",
    showarrow: false,
    text: last ? `${first}–${last}` : `${first}`,
    font: { size: 11 },
  }));
}
