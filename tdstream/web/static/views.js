// What the main plot can show. Each view asks one route, and turns a model's answer into series.

import { colour } from "./charts.js";
import { actionName } from "./state.js";

const LEVEL = 0.95;
const MOST_ACTIONS_SHOWN = 8;

const pick = (rows, ofSignal) => rows?.map(ofSignal);
const named = ({ name, colour }) => ({ name, colour });

export const VIEWS = {
  value: {
    label: "Value",
    route: "values",
    level: ({ isMap }) => (isMap ? null : LEVEL),
    series: ({ model, values, low, high }, { ofSignal }) => [
      { ...named(model), values: pick(values, ofSignal), low: pick(low, ofSignal), high: pick(high, ofSignal) },
    ],
  },
  margin: {
    label: "95% margin",
    route: "values",
    suits: (model) => model.has_intervals,
    level: () => LEVEL,
    series({ model, values, low }, { ofSignal }) {
      const margin = (bound, index) => (bound === null ? null : ofSignal(values[index]) - bound);
      return [{ ...named(model), values: pick(low, ofSignal).map(margin) }];
    },
  },
  q: {
    label: "Action values",
    route: "q",
    suits: (model) => model.has_q,
    level: ({ isMap }) => (isMap ? null : LEVEL),
    note: ({ actions }) => actions > MOST_ACTIONS_SHOWN && `the first ${MOST_ACTIONS_SHOWN} actions`,
    series: ({ model, q, low, high }, { ofSignal, models, actions, action_names }) =>
      Array.from({ length: Math.min(actions, MOST_ACTIONS_SHOWN) }, (_, action) => {
        const ofAction = (rows) => pick(rows, (row) => ofSignal(row[action]));
        const before = models.filter((other) => other.has_q).indexOf(model) * actions;
        const name = `${model.name}, ${actionName({ action_names }, action)}`;
        return { name, colour: colour(before + action), values: ofAction(q), low: ofAction(low), high: ofAction(high) };
      }),
  },
  greedy: {
    label: "Greedy action",
    route: "q",
    suits: (model) => model.has_q,
    level: () => null,
    series({ model, q, greedy }, { ofSignal, actions, action_names }) {
      const values = greedy.map((action, index) => (ofSignal(q[index][action]) === null ? null : action));
      return [{ ...named(model), values, actions, action_names }];
    },
  },
};
