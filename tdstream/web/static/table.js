// The table of states, which can be searched, sorted and downloaded.

import { address } from "./address.js";
import { byId, element, fill, small, span, table, unbroken, valueCells } from "./dom.js";
import { THIN, count, estimated, number, plural } from "./format.js";
import { setField } from "./held.js";
import { Panel, byModel } from "./panel.js";
import { ask } from "./query.js";
import { source } from "./source.js";
import { actionName, cellText, isThin, remark, rowStates } from "./state.js";

const PAGE_ROWS = 50;
const MOST_STATE_COLUMNS = 40;
const FORMULA = /^(\s*[=+\-@]|[\t\r])/; // a spreadsheet would run text that starts so, unless an apostrophe comes first
const BY_TEXT = new Intl.Collator("en", { numeric: true });
const KINDS = { states: "state", visited: "state with data", cells: "cell with data", sampled: "sampled state" };

export const tablePanel = new Panel(byId("table"), source.ask, byId("table-foot"), byId("download"));

let shownRows = PAGE_ROWS;

byId("find").oninput = ({ target }) => address.set({ find: target.value || null });
byId("more").onclick = () => {
  shownRows *= 4;
  address.onchange();
};

export function showTable(stream) {
  setField(byId("find"), address.get("find"));
  const question = { view: "table", signal: stream.signal, model: stream.leading.name };
  const look = [address.with({}), shownRows];
  tablePanel.show(stream, question, (answer) => draw(stream, answer), { look });
}

/** Each has a `key` for the address, a `title`, and for a row, a `value` to sort by and a `cell` to show. */
function columnsOf(stream, found) {
  const ofState = found.columns.map(({ place, cells, bins }) => ({
    key: `state.${stream.names[place]}`,
    title: stream.names[place],
    value: (row) => cells[row],
    cell: (row) => (bins && cells[row] !== null ? binText(cells[row], bins) : cellText(cells[row])),
    saved: (row) => (bins && cells[row] !== null ? binText(cells[row], bins) : cells[row]),
  }));
  const { visits, values, low, high, greedy, actions = [], sampled } = found;
  const width = (row) => (low?.[row] == null || high[row] === null ? null : high[row] - low[row]);
  const choice = (row) => (greedy[row] === null ? null : actionName(stream, greedy[row]));
  const answers = [
    {
      key: "visits",
      title: sampled === null ? "Visits" : "Visits in the sample",
      value: (row) => visits[row],
      cell: (row) => number(visits[row], 3),
    },
    { key: "value", title: "Value", value: (row) => values[row], cell: (row) => valueCells(found, row)[0] },
    {
      key: "interval",
      title: "95% interval",
      value: width,
      cell: (row) => [valueCells(found, row)[1], small(remark(found, row), "warn")],
    },
    greedy && { key: "greedy", title: "Greedy action", value: choice, cell: (row) => choice(row) ?? "" },
    ...actions.map((action, at) => ({
      key: `q${at}`,
      title: `Q(${actionName(stream, at)})`,
      value: (row) => action.values[row],
      cell: (row) => [
        span("whole", estimated(action, row)[0]),
        element("small", { className: isThin(action, row) ? "warn" : "muted" }, ...unbroken(estimated(action, row)[1])),
      ],
    })),
  ];
  return [ofState, answers.filter(Boolean)];
}

/** The outer bins also take what lies beyond. */
function binText(middle, { low, high, bins }) {
  const at = Math.floor(((middle - low) / (high - low)) * bins);
  const digits = Math.max(4, Math.ceil(Math.log10((Math.max(-low, high) * bins) / (high - low))) + 2);
  const [from, to] = [at, at + 1].map((edge) => number(low + (edge * (high - low)) / bins, Math.min(digits, 15)));
  return bins === 1 ? "any" : at === 0 ? `under ${to}` : at === bins - 1 ? `${from} and over` : `${from} to ${to}`;
}

function matching(rows, columns) {
  const words = (address.get("find") ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const textOf = (row) =>
    columns
      .map(({ cell, value }) => `${cell(row)} ${value(row) ?? ""}`)
      .join(" ")
      .toLowerCase();
  return words.length
    ? rows.filter((row) => ((text) => words.every((word) => text.includes(word)))(textOf(row)))
    : rows;
}

/** What is unknown comes last, either way. */
function sorted(rows, columns) {
  const [, falling, key] = (address.get("sort") ?? "").match(/^(-?)(.*)$/s);
  const { value } = columns.find((column) => column.key === key) ?? {};
  if (!value) return rows;
  const order = (one, other) => (typeof one === "string" ? BY_TEXT.compare(one, other) : one - other);
  return rows.toSorted((first, second) => {
    const [one, other] = [value(first), value(second)];
    return one === null || other === null ? (one === null) - (other === null) : order(one, other) * (falling ? -1 : 1);
  });
}

function header({ key, title }, at) {
  const direction = { [key]: "ascending", [`-${key}`]: "descending" }[address.get("sort")] ?? null;
  const isFalling = direction ? direction === "ascending" : !key.startsWith("state.");
  const link = element("a", { id: `sort-${at}`, href: address.with({ sort: isFalling ? `-${key}` : key }) }, title);
  return element("th", { ariaSort: direction }, link);
}

function draw(stream, answer) {
  const {
    answered: [found],
    notes,
  } = byModel(stream, answer);
  if (!found) return notes[0];
  if (!found.count) return "No sample of the states is kept, so there are none to list";
  const [ofState, ofAnswer] = columnsOf(stream, found);
  const searched = [...ofState, ...ofAnswer.filter(({ key }) => key === "greedy")];
  const rows = sorted(matching([...found.values.keys()], searched), [...ofState, ...ofAnswer]);
  const states = rowStates(answer.held, found);
  const columns = [...ofState.slice(0, MOST_STATE_COLUMNS), ...ofAnswer];
  const cells = (row) => {
    const [first, ...rest] = columns.map(({ cell, value }) =>
      typeof value(row) === "number" && typeof cell(row) === "string" ? unbroken(cell(row)) : [cell(row)].flat(),
    );
    const state = JSON.stringify(states[row]);
    const ariaCurrent = state === JSON.stringify(stream.queried) || null;
    return [
      element("button", { id: `row-${row}`, value: state, ariaCurrent, onclick: () => ask(states[row]) }, ...first),
      ...rest,
    ];
  };
  fill(byId("table"), table(columns.map(header), rows.slice(0, shownRows).map(cells)));
  byId("more").hidden = rows.length <= shownRows;
  const hidden = ofState.length > MOST_STATE_COLUMNS && `The download has all ${count(ofState.length)} columns.`;
  fill(
    byId("table-note"),
    span("muted", [extentOf(found, rows), hidden].filter(Boolean).join(" ")),
    ...notes.map((text) => span("warn", text)),
  );
  const name = [stream.name, found.name, stream.rewards?.[stream.signal]].filter(Boolean).join("-");
  byId("download").onclick = () => download(`${name}.csv`, savedColumns(stream, found, ofState), rows);
}

function extentOf({ kind, count: all, values, sampled }, rows) {
  const listed = plural(all, KINDS[kind], KINDS[kind].replace(/state|cell/, "$&s"));
  return [
    values.length < all ? `The ${count(values.length)} most visited of ${listed}.` : `${listed}.`,
    rows.length < values.length && `${count(rows.length)} match.`,
    sampled !== null && `The sample has ${plural(sampled, "row")}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

function savedColumns(stream, found, ofState) {
  const { visits, sampled, greedy, unsupported, actions = [] } = found;
  const numbers = ({ values, low, high }, names) =>
    [values, low, high].flatMap((column, at) => (column ? [[names[at], (row) => column[row]]] : []));
  return [
    ...ofState.map(({ title, saved }) => [title, saved]),
    [sampled === null ? "visits" : "visits_in_sample", (row) => visits[row]],
    ...numbers(found, ["value", "low", "high"]),
    ...(greedy ? [["greedy", (row) => stream.action_names?.[greedy[row]] ?? greedy[row]]] : []),
    ...actions.flatMap((action, at) =>
      numbers(
        action,
        ["", "_low", "_high"].map((end) => `q_${stream.action_names?.[at] ?? at}${end}`),
      ),
    ),
    ["unsupported", (row) => unsupported[row]],
    [
      "note",
      (row) =>
        [found.reasons?.[row] ?? (isThin(found, row) && THIN), found.model.caveat && "stale"]
          .filter(Boolean)
          .join("; "),
    ],
  ];
}

function download(name, columns, rows) {
  const field = (value) =>
    typeof value === "string" ? `"${value.replace(FORMULA, "'$&").replaceAll('"', '""')}"` : value;
  const lines = [columns.map(([title]) => title), ...rows.map((row) => columns.map(([, value]) => value(row)))];
  const text = lines.map((line) => `${line.map(field).join(",")}\r\n`).join("");
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" })); // the mark tells Excel of UTF-8
  element("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
