// The numbers along an axis, written as they are in tables.

import { exact } from "./format.js";

const CHARACTER_PIXELS = 7;
const GAP_PIXELS = 14;
const MOST_TICKS = 11;

/** For Plotly's own ticks. With an exponent, large close numbers would differ only in the last of many decimals. */
export function notation(range = []) {
  const size = Math.max(...range.map(Math.abs));
  return { exponentformat: size >= 1 && size < 1e12 ? "none" : "e", minexponent: 8, separatethousands: true };
}

function multiples(step, from, to) {
  const first = Math.ceil(from / step - 1e-6);
  const length = Math.floor(to / step + 1e-6) - first + 1;
  return Array.from({ length }, (_, at) => Number(((first + at) * step).toPrecision(15)));
}

/** Round numbers that fit side by side in so many `pixels`; and two at least, or there would be no scale.
 * An axis's few `points` are its ticks, if they fit. */
export function ticksAcross([from, to], pixels, points) {
  const room = (ticks) => Math.max(...ticks.map((tick) => exact(tick).length)) * CHARACTER_PIXELS + GAP_PIXELS;
  const fits = (ticks) =>
    ticks.length <= MOST_TICKS &&
    ticks.slice(1).every((tick, at) => ((tick - ticks[at]) / (to - from)) * pixels >= room(ticks));
  const power = 10 ** Math.floor(Math.log10((to - from) / MOST_TICKS));
  const round = from < to ? [1, 2, 5, 10, 20, 50].map((digit) => multiples(digit * power, from, to)) : [];
  const choices = [points ?? [], ...round].filter(({ length }) => length > 1);
  const coarsest = choices.findLast(({ length }) => length > 2) ?? [from, to];
  const tickvals = choices.find(fits) ?? [...new Set([coarsest[0], coarsest.at(-1)])];
  return { tickvals, ticktext: tickvals.map(exact), tickangle: 0, ticklabeloverflow: "allow" };
}
