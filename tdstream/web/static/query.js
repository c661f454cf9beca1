// The box that asks every model about one state, and keeps the answer current.

import { askEach, call, modelPath } from "./api.js";
import { byId, element, fill, modelName, small, span, table } from "./dom.js";
import { StateForm } from "./form.js";
import { estimated, number } from "./format.js";
import { actionName } from "./state.js";

const LEVEL = 0.95;

export class QueryBox {
  #state = null;

  constructor(stream, refresh) {
    this.refresh = refresh;
    this.form = new StateForm(stream);
    byId("query").onsubmit = (event) => {
      event.preventDefault();
      this.#state = this.form.state;
      refresh();
    };
  }

  ask(state) {
    this.form.state = this.#state = state;
    this.refresh();
  }

  async show(stream) {
    if (this.#state === null) return say("Type a state, or click one on the plot.", "muted");
    const body = { states: [this.#state], level: LEVEL };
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

function answerRows({ model, error, stale_reason, values, q, greedy, low, high, reasons, unsupported }, stream) {
  const { ofSignal } = stream;
  const cells = (...numbers) => {
    const [value, interval] = estimated(...numbers.map(ofSignal));
    return [value, span("muted", interval)];
  };
  if (error) return [[modelName(model), span("bad", error), ""]];
  const thin = unsupported[0] > 0 && `${number(100 * unsupported[0], 3)}% of this value rests on no data`;
  const remarks = [stale_reason && `stale: ${stale_reason}`, reasons?.[0] ?? thin].map((text) => small(text, "warn"));
  if (!q) return [[[modelName(model), ...remarks], ...cells(values[0], low[0], high[0])]];
  return q[0].map((value, action) => {
    const isGreedy = action === greedy[0] && ofSignal(value) !== null;
    const name = actionName(stream, action);
    const label = isGreedy ? span("good", ` ${name} ✓`) : span("muted", ` ${name}`);
    return [[modelName(model), label, ...(action ? [] : remarks)], ...cells(value, low[0][action], high[0][action])];
  });
}
