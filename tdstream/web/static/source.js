// Where answers come from: the server, or those that a report holds.

import { Refusal, server } from "./api.js";
import { byId } from "./dom.js";
import { answerAt, gridStates, rowStates } from "./state.js";

const ELSEWHERE = "A report holds only the states in its plots and tables. Ask about others with “tdstream value”.";

const keyOf = ({ view, signal, model, places }) => JSON.stringify([view, signal, model, places]);

function report({ overview, axes, comparison, answers }) {
  const held = new Map(answers.map(([question, answer]) => [keyOf(question), answer]));
  return {
    isLive: false,
    streams: async () => ({ streams: [overview.name] }),
    overview: async () => overview,
    axes: async () => axes,
    comparison: async () => comparison,
    offers: (question) => held.has(keyOf(question)),
    async ask(_, question) {
      const answer = question.view === "state" ? lookUp(question, answers) : held.get(keyOf(question));
      if (!answer) throw new Refusal(404, ELSEWHERE);
      return answer;
    },
  };
}

/** Each model's answer for one state, from any plot or table that has it. */
function lookUp({ state, signal }, answers) {
  const found = new Map();
  for (const [question, answer] of answers.filter(([question]) => question.signal === signal)) {
    for (const model of answer.models.filter(({ name, error }) => !error && !found.has(name))) {
      for (const [part, states] of partsOf(question, answer, model)) {
        const at = states.findIndex((each) => each.every((cell, place) => cell === state[place]));
        if (at >= 0) found.set(model.name, { ...answerAt(part, at), name: model.name });
      }
    }
  }
  return found.size ? { models: [...found.values()] } : null;
}

function partsOf({ view, places }, { held, points }, model) {
  if (view === "slice") return [[model, gridStates(held, places, points)]];
  if (view === "table") return [[model, rowStates(held, model)]];
  return (model.curves ?? []).map((curve) => [curve, gridStates(held, [curve.place], [curve.points])]);
}

export const source = byId("report") ? report(JSON.parse(byId("report").textContent)) : server;
