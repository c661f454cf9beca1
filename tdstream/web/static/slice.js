// Which states the plot shows: one or two dimensions that vary, and where the others are held.

import { byId, element, fill, offer } from "./dom.js";
import { dimensionsOf, stateOf } from "./state.js";

const CURVE_POINTS = 300;
const MAP_SIDE = 56;
const MOST_NUMBERS = 60000; // in one request, so that wide states get a coarser grid
const MOST_SLIDERS = 12;
const SLIDER_STEPS = 100;

export class Slice {
  zoom = null; // the part of the horizontal axis that a curve is zoomed to
  #held = new Map(); // dimension → a label, or a share of a number's range
  #readouts = [];
  #isChosen = false;

  constructor(stream, refresh) {
    this.dimensions = dimensionsOf(stream);
    this.size = this.dimensions.length;
    this.x = 0;
    this.y = this.size > 1 && !stream.state ? 1 : null;
    this.refresh = refresh;
    this.#showControls();
  }

  /** Puts this column across, once, and only if the user has chosen no axis. */
  suggest(name) {
    const dimension = this.dimensions.findIndex((each) => each.name === name);
    if (this.#isChosen || dimension < 0 || this.y !== null) return;
    [this.x, this.#isChosen] = [dimension, true];
    this.#showControls();
  }

  /** The axes and their states, row by row. Each dimension's extent is `{low, high}` or `{labels}`. */
  grid(stream, extents) {
    const isMap = this.y !== null;
    const across = !isMap && this.zoom ? { low: this.zoom[0], high: this.zoom[1] } : extents[this.x];
    if (stream.states) {
      const x = wholeNumbers(Math.max(0, Math.floor(across.low)), Math.min(stream.states - 1, Math.ceil(across.high)));
      const states = stream.codes ? x.map((place) => stream.codes[place]) : x;
      return { x, states, sampled: x.at(-1) - x[0] >= x.length };
    }
    const held = extents.map((extent, dimension) => heldAt(extent, this.#held.get(dimension)));
    for (const [dimension, readout] of this.#readouts) {
      const { labels } = extents[dimension];
      if (labels) offer(readout, [...labels.map((label) => [label, label]), ["", "(missing)"]]);
      readout.value = held[dimension] ?? (labels ? "" : "missing");
    }
    const affordable = Math.max(4, Math.floor(MOST_NUMBERS / this.size));
    const points = isMap ? Math.min(MAP_SIDE, Math.floor(Math.sqrt(affordable))) : Math.min(CURVE_POINTS, affordable);
    const [x, y] = [along(across, points), isMap ? along(extents[this.y], points) : undefined];
    const row = x.map((value) => held.with(this.x, value));
    const rows = isMap ? y.flatMap((value) => row.map((state) => state.with(this.y, value))) : row;
    const isCut = x.length < across.labels?.length || y?.length < extents[this.y]?.labels?.length;
    return { x, y, isCut, states: rows.map((values) => stateOf(values, stream)) };
  }

  #showControls() {
    const dimensions = [...Array(this.size).keys()];
    const others = dimensions.filter((dimension) => dimension !== this.x && dimension !== this.y);
    this.#readouts = [];
    byId("slice").hidden = this.size === 1;
    byId("slice").replaceChildren(
      this.#axisChooser("Across", "x", dimensions),
      this.#axisChooser("Up", "y", [null, ...dimensions.filter((dimension) => dimension !== this.x)]),
      ...others.slice(0, MOST_SLIDERS).map((dimension) => this.#holder(dimension)),
      others.length > MOST_SLIDERS ? "The rest are at the middle of their ranges, or at their first labels." : "",
    );
  }

  #axisChooser(label, axis, choices) {
    const select = element("select", { id: `axis-${axis}` });
    fill(select, ...choices.map((choice) => new Option(choice === null ? "value" : this.dimensions[choice].name)));
    select.selectedIndex = choices.indexOf(this[axis]);
    select.onchange = () => {
      const choice = choices[select.selectedIndex];
      if (choice === this.y) this.y = this.x;
      this[axis] = choice;
      [this.zoom, this.#isChosen] = [null, true];
      this.#showControls();
      this.refresh();
    };
    return element("label", { className: "muted" }, label, select);
  }

  /** A menu for a label, and a slider for a number. */
  #holder(dimension) {
    const { name, isLabel } = this.dimensions[dimension];
    const value = (this.#held.get(dimension) ?? 0.5) * SLIDER_STEPS;
    const control = isLabel ? element("select") : element("input", { type: "range", max: SLIDER_STEPS, value });
    const readout = isLabel ? null : element("output");
    control.oninput = () => {
      this.#held.set(dimension, isLabel ? control.value : control.value / SLIDER_STEPS);
      this.refresh();
    };
    this.#readouts.push([dimension, readout ?? control]);
    return element("label", { className: "muted" }, name, control, readout);
  }
}

function heldAt({ labels, low, high }, choice) {
  if (labels) return choice === "" ? null : labels.includes(choice) ? choice : (labels[0] ?? null);
  return low === null ? null : between(low, high, choice ?? 0.5);
}

function along({ labels, low, high }, points) {
  if (labels) return labels.slice(0, Math.min(points, MAP_SIDE));
  return low === null ? [] : spaced(low, high, points);
}

/** With no more digits than the range needs, so that the state that is shown is exactly the one asked about. */
function between(from, to, share) {
  if (share === 0 || share === 1 || from >= to) return share === 1 ? to : from;
  const value = from + (to - from) * share;
  const digits = Math.floor(Math.log10(Math.abs(value))) - Math.floor(Math.log10(to - from)) + 5;
  return digits < 1 ? 0 : Number(value.toPrecision(Math.min(digits, 17)));
}

function spaced(from, to, points) {
  if (from >= to || points < 2) return [from];
  return Array.from({ length: points }, (_, index) => between(from, to, index / (points - 1)));
}

function wholeNumbers(from, to) {
  const span = to - from + 1;
  const points = span <= 4 * CURVE_POINTS ? span : 2 * CURVE_POINTS;
  if (points < 2) return [from];
  return Array.from({ length: points }, (_, index) => from + Math.round((index * (span - 1)) / (points - 1)));
}
