// The box that asks every model about one state, and keeps the answer current.

import { askEach, call, modelPath } from "./api.js";
import { byId, element, fill, modelName, small, span, table } from "./dom.js";
import { number } from "./format.js";

const LEVEL = 0.95;
const MOST_SUGGESTIONS = 1000;

export class QueryBox {
  #text = null;

  constructor(stream, refresh) {
    this.refresh = refresh;
    byId("state").value = "";
    byId("state").placeholder = hint(stream);
    fill(byId("labels"), ...(stream.labels ?? []).slice(0, MOST_SUGGESTIONS).map((label) => new Option(label)));
    byId("query").onsubmit = (event) => {
      event.preventDefault();
      this.ask(byId("state").value);
    };
  }

  ask(text) {
    byId("state").value = this.#text = text;
    this.refresh();
  }

  async show(stream) {
    if (this.#text === null) return say("Type a state, or click one on the plot.", "muted");
    const body = { states: [parse(this.#text, stream)], level: LEVEL };
    const answers = await askEach(stream.models, (model) =>
      call(`${modelPath(stream, model)}/${model.has_q ? "q" : "values"}`, body),
    );
    if (answers.every(({ error }) => error)) return say(answers[0].error.replace(/^row 0, column /, ""), "bad");
    const rows = answers.flatMap((answer) => answerRows(answer, stream));
    fill(byId("answer"), table(["Model", "Value", "95% interval"], rows));
  }
}

function say(message, className) {
  fill(byId("answer"), element("p", { className }, message));
}

function hint({ labels, states, state_size }) {
  if (labels) return `such as ${labels[0]}`;
  if (states) return `0 to ${states - 1}`;
  return state_size === 1 ? "a number" : `${state_size} numbers, with commas between`;
}

/** What is not a number is sent as it is, for the server to name. */
function parse(text, { labels, states }) {
  if (labels) return labels.includes(text) ? text : text.trim();
  const words = text.split(/[\s,;()[\]]+/).filter(Boolean);
  const values = words.map((word) => (Number.isFinite(Number(word)) ? Number(word) : word));
  return states && values.length === 1 ? values[0] : values;
}

function answerRows({ model, error, stale_reason, values, q, greedy, low, high, reasons, unsupported }, { ofSignal }) {
  const cells = (value, ...bounds) => {
    const [from, to] = bounds.map(ofSignal);
    const interval = from == null || to == null ? "–" : `${number(from)} to ${number(to)}`;
    return [number(ofSignal(value), 5), span("muted", interval)];
  };
  if (error) return [[modelName(model), span("bad", error), ""]];
  const thin = unsupported[0] > 0 && `${number(100 * unsupported[0], 3)}% of this value rests on no data`;
  const remarks = [stale_reason && `stale: ${stale_reason}`, reasons?.[0] ?? thin].map((text) => small(text, "warn"));
  if (!q) return [[[modelName(model), ...remarks], ...cells(values[0], low[0], high[0])]];
  return q[0].map((value, action) => {
    const isGreedy = action === greedy[0] && ofSignal(value) !== null;
    const label = isGreedy ? span("good", ` action ${action} ✓`) : span("muted", ` action ${action}`);
    return [[modelName(model), label, ...(action ? [] : remarks)], ...cells(value, low[0][action], high[0][action])];
  });
}
