// What the main plot can show. Each layer turns a model's answer into series.

import { colour } from "./charts.js";
import { actionName, isThin } from "./state.js";

const MOST_ACTIONS_SHOWN = 8;
const MOST_ACTIONS_SENT = 32;

const named = ({ model: { name, colour } }) => ({ name, colour });
const thinOf = (answer) => answer.low && answer.values.map((_, at) => isThin(answer, at));

export const LAYERS = {
  value: {
    label: "Value",
    suits: () => true,
    series: (answer) => [{ ...answer, ...named(answer) }],
  },
  margin: {
    label: "95% margin",
    suits: (model) => model.has_intervals,
    series(answer) {
      const { low, high } = answer;
      const values = low?.map((bound, at) => (bound === null || high[at] === null ? null : (high[at] - bound) / 2));
      return low ? [{ ...named(answer), values, thin: thinOf(answer) }] : [];
    },
  },
  q: {
    label: "Action values",
    suits: (model, { actions }) => model.has_q && actions <= MOST_ACTIONS_SENT,
    note: ({ actions }) => actions > MOST_ACTIONS_SHOWN && `the first ${MOST_ACTIONS_SHOWN} actions; a query has all`,
    series: ({ model, actions }, stream, index) =>
      actions.slice(0, MOST_ACTIONS_SHOWN).map((action, at) => ({
        ...action,
        name: `${model.name}, ${actionName(stream, at)}`,
        colour: colour(index * actions.length + at),
      })),
  },
  greedy: {
    label: "Greedy action",
    suits: (model) => model.has_q,
    series(answer, stream) {
      const choices = Array.from({ length: stream.actions }, (_, action) => actionName(stream, action));
      const isUnsure = (action, at) => action !== null && isThin(answer.actions?.[action] ?? answer, at);
      return [{ ...named(answer), values: answer.greedy, thin: answer.low && answer.greedy.map(isUnsure), choices }];
    },
  },
};
