// The parts of the page that restate a stream's status: tiles, the table of models, and incidents.

import { byId, element, fill, modelName, small, span, table } from "./dom.js";
import { bytes, clock, compact, count, duration, number, plural } from "./format.js";

const HEALTH_TONES = { ok: "good", waiting: "muted", stale: "warn", stopped: "bad", failing: "bad" };

export function showSummary(stream) {
  fill(byId("tiles"), ...tiles(stream.status));
  fill(byId("models"), modelTable(stream));
  const rows = incidents(stream.status);
  byId("incidents-card").hidden = rows.length === 0;
  fill(byId("incidents"), table(["When", "Shard", "What", "Detail"], rows));
  byId("persistence").textContent = `Durability: ${stream.status.persistence.can_lose}`;
  byId("shape").textContent = shape(stream);
}

function shape({ state, states, state_size, actions, rewards, status }) {
  const made = state ? plural(state.length, "column") : state_size && plural(state_size, "number");
  const parts = [
    states ? plural(states, "state") : `states of ${made}`,
    actions && plural(actions, "action"),
    rewards && plural(rewards.length, "reward signal"),
    status.shards.length > 1 && plural(status.shards.length, "shard"),
  ];
  return parts.filter(Boolean).join(" · ");
}

function tile(label, figure, detail, tone = "") {
  const strong = element("strong", { className: tone }, figure);
  return element("div", { className: "card" }, span("muted", label), strong, small(detail));
}

function tiles(status) {
  const { transitions, lag_entries, lag_seconds, backlog_bytes, backlog_limit_bytes, lost_entries } = status;
  const crowded = backlog_bytes > backlog_limit_bytes / 2;
  const lost = lost_entries + status.missing_batches + status.rollbacks + status.stray_entries > 0;
  const waiting = `${plural(lag_entries, "entry", "entries")}, ${duration(lag_seconds)} behind`;
  const otherLosses = `${plural(status.missing_batches, "gap")}, ${plural(status.rollbacks, "rollback")}`;
  return [
    tile("Learned", transitions < 1e9 ? count(transitions) : compact(transitions), "transitions, each once"),
    tile("Intake", `${compact(status.rate)}/s`, `${plural(status.duplicates, "resend")} dropped`),
    tile("Backlog", bytes(backlog_bytes), lag_entries ? waiting : "caught up", crowded ? "warn" : ""),
    tile("Writers", count(status.writers), plural(status.learners.length, "learner")),
    tile("Lost entries", count(lost_entries), otherLosses, lost ? "bad" : ""),
    tile("Set aside", count(status.set_aside), plural(status.cuts, "trace cut"), status.set_aside ? "warn" : ""),
  ];
}

function heldOut({ held_out }, stream) {
  if (!held_out) return span("muted", "–");
  const [error, baseline] = [held_out.error, held_out.baseline].map(stream.ofSignal);
  const warning = small(held_out.worse_than_baseline && "worse than a constant", "warn");
  return [number(error), span("muted", ` (baseline ${number(baseline)})`), warning];
}

function solve({ rank, condition, outcome, iterations }) {
  const parts = [
    outcome && `${outcome} after ${plural(iterations, "iteration")}`,
    rank != null && `rank ${count(rank)}`,
    condition != null && `condition ${number(condition, 3)}`,
  ];
  return parts.filter(Boolean).join(", ") || span("muted", "–");
}

function modelRow(model, stream) {
  const skipped = model.skipped ? `${plural(model.skipped, "row")} skipped: ${model.skip_reason}` : null;
  const behind = [
    model.waiting && `${plural(model.waiting, "row")} waiting`,
    model.missed && `${plural(model.missed, "row")} missed`,
  ].filter(Boolean);
  const lambda = model.lambda == null ? "" : `, λ ${model.lambda}`;
  return [
    modelName(model),
    [
      span(`badge ${HEALTH_TONES[model.health]}`, model.health),
      small(model.stale_reason, "bad"),
      small(behind.join(", "), "warn"),
      small(skipped, "warn"),
      ...(model.diagnostics.notes ?? []).map((note) => small(note)),
    ],
    `${model.algorithm.toUpperCase().replaceAll("_", " ")}, γ ${model.gamma}${lambda}`,
    model.features,
    count(model.transitions),
    heldOut(model, stream),
    solve(model.diagnostics),
    model.version ? `v${model.version}, ${duration(model.age + stream.status.age)} old` : span("muted", "none yet"),
  ];
}

function modelTable(stream) {
  const headers = ["Model", "Health", "Algorithm", "Features", "Transitions", "Held-out error", "Solve", "Estimate"];
  return table(headers, stream.models.map((model) => modelRow(model, stream)));
}

function incidents({ losses, set_aside_entries }) {
  const all = [
    ...losses.map((loss) => ({ ...loss, what: `${loss.kind} (${count(loss.count)})` })),
    ...set_aside_entries.map((entry) => ({
      ...entry,
      what: `set aside ${entry.entry}`,
      detail: [entry.reason, element("br"), element("code", { className: "muted" }, entry.excerpt)],
    })),
  ];
  all.sort((one, other) => other.time - one.time);
  return all.map(({ time, shard, what, detail }) => [clock(time), count(shard), what, detail]);
}
