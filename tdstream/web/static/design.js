// What each model chose from the data, which columns matter to it, and a table's cells by name.

import { askEach, call, modelPath } from "./api.js";
import { byId, element, fill, modelName, small, table } from "./dom.js";
import { count, estimated, number, plural } from "./format.js";

const LEVEL = 0.95;
const MOST_ROWS = 100;

let shown = null;

export async function showDesigns(stream) {
  const wanted = JSON.stringify([stream.revision, stream.signal, stream.models.map((model) => model.published)]);
  if (wanted === shown) return;
  const designed = stream.models.filter(({ version, features }) => version && (stream.state || /^auto/.test(features)));
  const answers = await askEach(designed, async (model) => ({ parts: await describe(stream, model) }));
  const sections = answers
    .filter(({ parts }) => parts)
    .map(({ model, parts }) => element("div", {}, modelName(model), ...parts));
  byId("designs-card").hidden = !sections.length;
  fill(byId("designs"), ...sections);
  shown = answers.some(({ error }) => error) ? null : wanted;
}

async function describe(stream, model) {
  const { design } = await call(modelPath(stream, model));
  if (design?.kind === "automatic") return automatic(design, model);
  return design?.kind === "table" && stream.state ? cells(stream, model, design) : null;
}

const sentence = (text) => element("p", { className: "muted" }, text);
const scrolling = (headers, rows) => element("div", { className: "scroll" }, table(headers, rows));

function automatic({ features, rows, curves, pairs, bumps, lambda, columns }, model) {
  const chosen = [plural(curves, "curve"), plural(pairs, "pair"), plural(bumps, "bump")].join(", ");
  const ranked = Object.entries(columns).sort(([, one], [, other]) => other - one);
  const share = ([name, value]) => [name, `${number(100 * value, 3)}%`, element("meter", { value })];
  const lam = model.lambda !== "auto" || lambda == null ? "" : `, and λ ${number(lambda)}`;
  return [
    sentence(`From ${plural(rows, "row")} it chose ${plural(features, "feature")} (${chosen})${lam}.`),
    scrolling(["Column", "Share in the values", ""], ranked.slice(0, MOST_ROWS).map(share)),
  ];
}

async function cells(stream, model, { columns }) {
  const path = modelPath(stream, model);
  const { names, states, count: all } = await call(`${path}/cells?limit=${MOST_ROWS}`);
  const { values, low, high } = await call(`${path}/values`, { states, level: LEVEL });
  const numbersAt = (at) => [values, low, high].map((numbers) => stream.ofSignal(numbers[at]));
  const rows = names.map((name, at) => [name, ...estimated(...numbersAt(at))]);
  return [
    sentence(`A table over ${Object.keys(columns).join(", ")}, with data in ${plural(all, "cell")}.`),
    scrolling(["Cell", "Value", "95% interval"], rows),
    small(all > names.length && `${count(names.length)} of them are shown.`),
  ];
}
