// Which states the plot shows: one or two dimensions that vary, and where the others are held.

import { byId, element, fill } from "./dom.js";
import { number } from "./format.js";

const CURVE_POINTS = 300;
const MAP_SIDE = 56;
const MOST_NUMBERS = 60000; // in one request, so that wide states get a coarser grid
const MOST_SLIDERS = 12;
const SLIDER_STEPS = 100;

export const dimensionName = (dimension) => `state[${dimension}]`;

export class Slice {
  zoom = null; // the part of the horizontal axis that a curve is zoomed to
  #held = new Map(); // dimension → share of its range
  #readouts = [];

  constructor({ state_size }, refresh) {
    this.size = state_size ?? 1;
    this.x = 0;
    this.y = this.size > 1 ? 1 : null;
    this.refresh = refresh;
    this.#showControls();
  }

  /** The axes and their states, row by row, within the range `[low, high]` that the stream has seen. */
  grid(stream, [low, high]) {
    const isMap = this.y !== null;
    const [from, to] = (!isMap && this.zoom) || [low[this.x], high[this.x]];
    if (stream.states) {
      const x = wholeNumbers(Math.max(0, Math.floor(from)), Math.min(stream.states - 1, Math.ceil(to)));
      const states = stream.codes ? x.map((place) => stream.codes[place]) : x;
      return { x, states, sampled: x.at(-1) - x[0] >= x.length };
    }
    const held = low.map((start, dimension) => start + (high[dimension] - start) * (this.#held.get(dimension) ?? 0.5));
    for (const [dimension, readout] of this.#readouts) readout.value = number(held[dimension], 3);
    const affordable = Math.max(4, Math.floor(MOST_NUMBERS / this.size));
    const points = isMap ? Math.min(MAP_SIDE, Math.floor(Math.sqrt(affordable))) : Math.min(CURVE_POINTS, affordable);
    const x = spaced(from, to, points);
    const row = x.map((value) => held.with(this.x, value));
    if (!isMap) return { x, states: row };
    const y = spaced(low[this.y], high[this.y], points);
    return { x, y, states: y.flatMap((value) => row.map((state) => state.with(this.y, value))) };
  }

  #showControls() {
    const dimensions = [...Array(this.size).keys()];
    const others = dimensions.filter((dimension) => dimension !== this.x && dimension !== this.y);
    this.#readouts = [];
    byId("slice").hidden = this.size === 1;
    byId("slice").replaceChildren(
      this.#axisChooser("Across", "x", dimensions),
      this.#axisChooser("Up", "y", [null, ...dimensions.filter((dimension) => dimension !== this.x)]),
      ...others.slice(0, MOST_SLIDERS).map((dimension) => this.#slider(dimension)),
      others.length > MOST_SLIDERS ? "The rest are at the middle of their ranges." : "",
    );
  }

  #axisChooser(label, axis, choices) {
    const select = element("select", { id: `axis-${axis}` });
    fill(select, ...choices.map((choice) => new Option(choice === null ? "value" : dimensionName(choice))));
    select.selectedIndex = choices.indexOf(this[axis]);
    select.onchange = () => {
      const choice = choices[select.selectedIndex];
      if (choice === this.y) this.y = this.x;
      this[axis] = choice;
      this.zoom = null;
      this.#showControls();
      this.refresh();
    };
    return element("label", { className: "muted" }, label, select);
  }

  #slider(dimension) {
    const value = (this.#held.get(dimension) ?? 0.5) * SLIDER_STEPS;
    const slider = element("input", { type: "range", max: SLIDER_STEPS, value });
    const readout = element("output");
    slider.oninput = () => {
      this.#held.set(dimension, slider.value / SLIDER_STEPS);
      this.refresh();
    };
    this.#readouts.push([dimension, readout]);
    return element("label", { className: "muted" }, dimensionName(dimension), slider, readout);
  }
}

function spaced(from, to, points) {
  if (from >= to || points < 2) return [from];
  return Array.from({ length: points }, (_, index) => from + ((to - from) * index) / (points - 1));
}

function wholeNumbers(from, to) {
  const span = to - from + 1;
  return spaced(from, to, span <= 4 * CURVE_POINTS ? span : 2 * CURVE_POINTS).map(Math.round);
}
