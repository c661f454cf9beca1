// The form that asks every model about one state, and keeps the answer current.

import { address } from "./address.js";
import { byId, fill, modelName, paragraph, small, span, table, valueCells } from "./dom.js";
import { StateForm } from "./form.js";
import { GAIN } from "./format.js";
import { Panel, byModel } from "./panel.js";
import { source } from "./source.js";
import { actionName, cellText, mayBeCut, remark } from "./state.js";

const MOST_IN_FULL = 8;

const panel = new Panel(byId("answer"), source.ask);

let form = null;
let filled = {}; // what the form was last filled from
let draft = null; // while the form holds something that has not been asked: what to say in place of an answer
let announced = null;

export function ask(state) {
  draft = filled.state = null;
  address.set({ state: JSON.stringify(state) });
}

function edit(message, tone) {
  draft = [message, tone];
  address.onchange();
}

byId("query").oninput = () => edit("Press Query to ask about this state.");
byId("query").onsubmit = (event) => {
  event.preventDefault();
  try {
    ask(form.state);
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
    edit(error.message, "bad");
  }
};

/** `obstacle` says why there can be no answer yet, if there cannot. */
export function showQuery(stream, obstacle) {
  const { revision, surveyed, queried, signal } = stream;
  const now = { revision, surveyed, asked: address.get("state"), state: JSON.stringify(queried) };
  if (revision !== filled.revision) [form, filled] = [new StateForm(stream), {}];
  if (now.asked !== filled.asked) draft = null;
  if (surveyed !== filled.surveyed) form.suggest(stream.axes);
  if (queried && !draft && now.state !== filled.state) form.state = queried;
  filled = now;
  if (obstacle) panel.say(obstacle);
  else if (draft || !queried) panel.say(...(draft ?? ["Type a state."]));
  else panel.show(stream, { view: "state", signal, state: queried }, (answer) => draw(stream, answer));
}

function draw(stream, answer) {
  const { all, answered, notes } = byModel(stream, answer);
  if (!answered.length) return notes.join("; ");
  const { queried, names } = stream;
  const inFull = queried.flatMap((cell, at) => (mayBeCut(cell) ? `${names[at]}: ${cellText(cell)}` : []));
  fill(
    byId("answer"),
    ...inFull.slice(0, MOST_IN_FULL).map((text) => paragraph(text, "asked")),
    table(
      ["Model", "Value", "95% interval"],
      all.flatMap((found) => answerRows(found, stream)),
    ),
  );
  if (announced !== address.get("state")) byId("spoken").textContent = byId("answer").querySelector("tbody").innerText;
  announced = address.get("state");
}

function answerRows(found, stream) {
  const { model, error, greedy, gain, actions = [] } = found;
  if (error) return [[[modelName(model), small(error, "bad")], "", ""]];
  const remarks = [model.caveat && `stale: ${model.caveat}`, remark(found, 0)].map((text) => small(text, "warn"));
  const ofAction = (action, at) => {
    const name = actionName(stream, at);
    return [at === greedy[0] ? span("action good", `${name} ✓`) : span("action muted", name), ...valueCells(action, 0)];
  };
  const rows = [[[modelName(model), small(gain && "relative to the mean state"), ...remarks], ...valueCells(found, 0)]];
  return [...rows, ...actions.map(ofAction), ...(gain ? [[span("action muted", GAIN), ...valueCells(gain, 0)]] : [])];
}
