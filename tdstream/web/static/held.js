// Where the places that a plot does not vary are held: a menu for a label, and a slider with a field for a number.

import { BadAddress, address, placeOf } from "./address.js";
import { byId, element, fill, small, span } from "./dom.js";
import { plural } from "./format.js";
import { source } from "./source.js";
import { cellText, mayBeCut, typedNumber } from "./state.js";

const MOST_SHOWN = 12;
const MOST_UNFOLDED = 200;

let built = {};
let controls = [];

/** By place, what the address holds at other than the typical value. */
export function heldChanges({ names, axes }) {
  const changes = address.under("at.").map(([name, text]) => {
    const place = placeOf(name, names, "column");
    return [place, axes[place].labels ? text || null : numberInAddress(text, name)];
  });
  return Object.fromEntries(changes);
}

/** A view that is held or zoomed otherwise than the address says would pass for the one that was asked for. */
export function checkHeldAndRanges({ names, axes }) {
  const [key] = ["at.", "range."].flatMap((prefix) => address.under(prefix).map(([name]) => prefix + name));
  if (key && !source.isLive) {
    throw new BadAddress(`The address has “${key}”, but a report's plots are fixed: it cannot hold or zoom a column.`);
  }
  for (const [name] of address.under("range.")) {
    if (axes[placeOf(name, names, "column")]?.labels) throw new BadAddress(`“${name}” is a label, so it has no range.`);
  }
}

export function numberInAddress(text, name) {
  try {
    return typedNumber(text, name);
  } catch (error) {
    throw new BadAddress(`In the address, ${error.message}`);
  }
}

/** A field that passes on only what `accepts` takes, and says what is wrong with anything else. */
export function numberField(name, accept) {
  const input = element("input", { ariaLabel: name, className: "number", autocomplete: "off" });
  input.oninput = () => {
    input.setCustomValidity("");
    widen(input);
  };
  input.onchange = () => {
    try {
      accept(typedNumber(input.value, name));
    } catch (error) {
      if (!(error instanceof SyntaxError)) throw error;
      input.setCustomValidity(error.message);
      input.reportValidity();
    }
  };
  return input;
}

/** A number with its end cut off reads as another. */
const widen = (input) => input.style.setProperty("--characters", input.value.length);

/** Leaves a field alone while it is being typed in. */
export function setField(input, value) {
  if (input === document.activeElement && input.dataset.set === String(value)) return;
  input.value = value ?? "";
  input.dataset.set = value;
  widen(input);
  input.setCustomValidity("");
}

/** Shows controls for the `places`, the first of which matter most. */
export function showHeld(stream, places) {
  const key = JSON.stringify([stream.revision, places]);
  const isInUse = byId("holders").contains(document.activeElement);
  if (key !== built.key || (stream.surveyed !== built.surveyed && !isInUse)) {
    built = { key, surveyed: stream.surveyed };
    controls = places.slice(0, MOST_UNFOLDED).map((place) => control(stream, place));
    const nodes = controls.map(({ node }) => node);
    const beyond = small(places.length > nodes.length && "The rest are at their typical values.");
    const more = element("details", {}, element("summary", {}, `${plural(places.length - MOST_SHOWN, "more column")}`));
    more.append(element("div", { className: "holders" }, ...nodes.slice(MOST_SHOWN), beyond));
    byId("holders").replaceChildren(...nodes.slice(0, MOST_SHOWN), ...(nodes.length > MOST_SHOWN ? [more] : []));
  }
  const changes = heldChanges(stream);
  for (const { place, set } of controls) set(place in changes ? changes[place] : stream.axes[place].typical);
  byId("held").hidden = !places.length;
  byId("typical").hidden = !Object.keys(changes).length;
  byId("typical").href = address.with(Object.fromEntries(address.under("at.").map(([name]) => [`at.${name}`, null])));
}

function control(stream, place) {
  const axis = stream.axes[place];
  const hold = (cell) => address.set({ [`at.${axis.name}`]: cell ?? "" });
  const { inputs, set } = (!source.isLive ? fixed : axis.labels ? menu : slider)(axis, hold, Boolean(stream.state));
  return { place, set, node: element("div", { className: "holder" }, span("muted", axis.name), ...inputs) };
}

function fixed() {
  const text = element("span");
  return { inputs: [text], set: (cell) => (text.textContent = cellText(cell)) };
}

function menu({ name, labels }, hold) {
  const select = element("select", { ariaLabel: name, onchange: () => hold(select.value) });
  const inFull = element("small");
  function set(cell) {
    Object.assign(inFull, { textContent: cell, hidden: !mayBeCut(cell) });
    fill(select, ...[...new Set([...labels, cell, null])].map((label) => new Option(cellText(label), label ?? "")));
    if (select.value !== (cell ?? "")) select.value = cell ?? "";
  }
  return { inputs: [select, inFull], set };
}

function slider({ name, stops }, hold, mayBeMissing) {
  const range = element("input", { type: "range", max: Math.max(stops.length - 1, 0), ariaLabel: `${name} slider` });
  range.disabled = stops.length < 2;
  range.oninput = () => hold(stops[range.value]);
  const field = numberField(name, (value) => {
    if (value === null && !mayBeMissing) throw new SyntaxError(`${name} needs a number.`);
    hold(value);
  });
  field.placeholder = mayBeMissing ? "missing" : "";
  function set(cell) {
    const gaps = stops.map((stop) => Math.abs(stop - cell));
    Object.assign(range, { value: gaps.indexOf(Math.min(...gaps)), ariaValueText: cellText(cell) });
    setField(field, cell);
  }
  return { inputs: [range, field], set };
}
