// Which model is best, whether each has enough data, and what each is made of.

import { byId, element, fill, modelName, paragraph, small, span, table } from "./dom.js";
import { GAIN, count, duration, estimated, number, plural, sentence } from "./format.js";
import { Panel, byModel } from "./panel.js";
import { source } from "./source.js";

const HEALTH_TONES = { ok: "good", waiting: "muted", stale: "warn", stopped: "bad", failing: "bad", failed: "bad" };
const VERDICTS = { true: ["good", "enough data"], false: ["warn", "needs more data"], null: ["muted", "unknown"] };
const MOST_EFFECTS = 12;

const comparison = new Panel(byId("comparison"), source.comparison);
const quality = new Panel(byId("quality"), source.ask);

export function showModels(stream, obstacle) {
  fill(byId("models"), modelTable(stream));
  if (obstacle) return [comparison, quality].forEach((panel) => panel.say(obstacle));
  // The server compares in the background, so its answer may change at any time.
  comparison.show(stream, null, drawComparison, { version: stream.heard });
  quality.show(stream, { view: "quality", signal: stream.signal }, (answer) => drawQuality(stream, answer));
}

function drawComparison({ sentences }) {
  if (!sentences) return "Comparing the models";
  fill(byId("comparison"), ...sentences.map((text) => paragraph(text)));
}

function drawQuality(stream, answer) {
  const section = ({ model, error, enough = null, words, design, effects, gain, start }) => {
    const [tone, verdict] = VERDICTS[enough];
    const heading = element("div", { className: "row" }, modelName(model), span(`badge ${tone}`, verdict));
    const stale = small(!error && model.caveat && `stale: ${model.caveat}`, "warn");
    const headline = (name, series) =>
      series?.values[0] != null ? paragraph(`${name}: ${estimated(series, 0).join(" (")}).`) : null;
    const figures = [headline(`Its ${GAIN}`, gain), headline("A new episode is worth", start)];
    return element(
      "div",
      {},
      heading,
      stale,
      paragraph(sentence(error ?? words)),
      ...figures,
      design && designOf(design, model),
      effects && effectTable(effects, stream),
    );
  };
  fill(byId("quality"), ...byModel(stream, answer).all.map(section));
}

function designOf({ kind, features, rows, curves, pairs, bumps, patches, lambda, columns }, model) {
  if (kind === "table") return paragraph(`It is a table over ${Object.keys(columns).join(", ")}.`, "muted");
  const jumps = patches ? [plural(patches, "jump")] : [];
  const chosen = [plural(curves, "curve"), plural(pairs, "pair"), plural(bumps, "bump"), ...jumps].join(", ");
  const lam = model.lambda !== "auto" || lambda == null ? "" : `, and λ ${number(lambda)}`;
  return paragraph(`From ${plural(rows, "row")} it chose ${plural(features, "feature")} (${chosen})${lam}.`, "muted");
}

const forReward = (title, { rewards, signal }) => (rewards?.length > 1 ? `${title}, ${rewards[signal]}` : title);

/** The same figures as the drivers have. */
function effectTable(effects, stream) {
  const known = effects.flatMap((effect, place) => (effect === null ? [] : [[stream.names[place], effect]]));
  const ranked = known.sort(([, one], [, other]) => other - one).slice(0, MOST_EFFECTS);
  const bar = (name, effect) => element("meter", { value: effect / (ranked[0][1] || 1), ariaLabel: name });
  const rows = ranked.map(([name, effect]) => [name, number(effect, 3), bar(name, effect)]);
  return rows.length ? table(["Column", forReward("Effect on the value", stream), ""], rows) : null;
}

function heldOut({ held_out }, { signal }) {
  if (!held_out) return span("muted", "–");
  const [error, baseline] = [held_out.error, held_out.baseline].map((each) =>
    Array.isArray(each) ? each[signal] : each,
  );
  // A score from an older learner has one verdict for all its rewards.
  const isWorse = held_out.worse_by_signal?.[signal] ?? (held_out.worse_than_baseline && !(held_out.error.length > 1));
  const warning = small(isWorse && "worse than a constant", "warn");
  return [number(error), span("muted", ` (baseline ${number(baseline)})`), warning];
}

function solve({ rank, condition, outcome, iterations } = {}) {
  const parts = [
    outcome && (iterations ? `${outcome} after ${plural(iterations, "iteration")}` : outcome),
    rank != null && `rank ${count(rank)}`,
    condition != null && `condition ${condition < 1e6 ? number(condition, 3) : condition.toExponential(1)}`,
  ];
  return parts.filter(Boolean).join(", ") || span("muted", "–");
}

function modelRow(model, stream) {
  const skipped = model.skipped ? `${plural(model.skipped, "row")} skipped: ${model.skip_reason}` : null;
  const behind = [
    model.waiting && `${plural(model.waiting, "row")} waiting`,
    model.rebuilding && `being rebuilt after ${model.rebuilding.why === "forget" ? "a forget" : "an update"}`,
    model.missed && `${plural(model.missed, "row")} missed`,
    model.coverage?.unused && `${plural(model.coverage.unused, "older sample")} unused`,
  ].filter(Boolean);
  const health = model.health === "ok" && model.caveat ? "stale" : model.health;
  const lambda = model.lambda == null ? "" : `, λ ${model.lambda}`;
  const age = () =>
    model.version ? `v${model.version}, ${duration(model.age + stream.age)} old` : span("muted", "none yet");
  return [
    modelName(model),
    [
      span(`badge ${HEALTH_TONES[health]}`, health),
      small(model.stale_reason ?? model.caveat, model.stale_reason ? "bad" : "warn"),
      small(behind.join(", "), "warn"),
      small(skipped, "warn"),
      ...(model.diagnostics?.notes ?? []).map((note) => small(note)),
    ],
    `${model.algorithm.toUpperCase().replaceAll("_", " ")}${model.algorithm === "average" ? "" : `, γ ${model.gamma}`}${lambda}`,
    model.features,
    model.transitions == null ? "" : count(model.transitions),
    heldOut(model, stream),
    solve(model.diagnostics),
    ...(source.isLive ? [age()] : []),
  ];
}

function modelTable(stream) {
  const error = forReward("Held-out error", stream);
  const headers = ["Model", "Health", "Algorithm", "Features", "Transitions", error, "Solve"];
  return table(
    source.isLive ? [...headers, "Estimate"] : headers,
    stream.models.map((model) => modelRow(model, stream)),
  );
}
