// A state is a list of cells, one for each of its places: a label, a number, or null for what is missing.

import { exact, percent } from "./format.js";

const NOTABLE = 0.001;
const LONGEST_IN_A_FIELD = 16;

export const actionName = ({ action_names }, action) => action_names?.[action] ?? `action ${action}`;
export const cellText = (cell) => (cell === null ? "(missing)" : typeof cell === "string" ? cell : exact(cell));

/** Whether a field or a menu may show only part of it. */
export const mayBeCut = (cell) => String(cell).length > LONGEST_IN_A_FIELD;

/** The states of a grid, with its first axis fastest. */
export function gridStates(held, [first, second], [along, across]) {
  const row = along.map((cell) => held.with(first, cell));
  return across ? across.flatMap((cell) => row.map((state) => state.with(second, cell))) : row;
}

/** The states of a table's rows. What the table has no column for is as `held`. */
export function rowStates(held, { columns, values }) {
  const byPlace = new Map(columns.map(({ place, cells }) => [place, cells]));
  return values.map((_, row) => held.map((cell, place) => (byPlace.has(place) ? byPlace.get(place)[row] : cell)));
}

/** A model's answer for several states, cut down to one of them. */
export function answerAt({ values, low, high, unsupported, reasons, greedy, actions, gain }, at) {
  const columns = Object.entries({ values, low, high, unsupported, reasons, greedy }).filter(([, column]) => column);
  const one = Object.fromEntries(columns.map(([key, column]) => [key, [column[at]]]));
  return { ...one, gain, actions: actions?.map((action) => answerAt(action, at)) };
}

/** Whether a value stands on too little data for the interval that its model would otherwise give. */
export const isThin = ({ values, low, high }, at) => values[at] !== null && (low?.[at] === null || high?.[at] === null);

/** Why there is no value, or how much of it rests on no data. */
export function remark({ reasons, unsupported }, at) {
  return (
    reasons?.[at] ?? (unsupported[at] >= NOTABLE ? `${percent(unsupported[at])} of this value rests on no data` : null)
  );
}

/** The number that was typed, or null for none. A comma is refused, since it could group digits or mark decimals. */
export function typedNumber(text, name) {
  if (!text.trim()) return null;
  if (/^\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*$/i.test(text) && Number.isFinite(Number(text))) return Number(text);
  throw new SyntaxError(`${name}: expected a number such as 1234.5, not “${text}”.`);
}
