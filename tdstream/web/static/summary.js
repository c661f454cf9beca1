// The top and the foot of the page: what the stream or the log is, and how it is doing.

import { byId, element, fill, small, span } from "./dom.js";
import { bytes, clock, compact, count, duration, perSecond, plural } from "./format.js";

export function showSummary(stream) {
  const { status, fit } = stream;
  fill(byId("tiles"), ...(fit ? fitTiles(fit) : tiles(status, stream.outage)));
  byId("shape").textContent = shape(stream);
  byId("origin").textContent = fit
    ? `Fitted to ${fit.sources.join(", ")} on ${clock(fit.time)}.`
    : `Durability: ${status.persistence.can_lose}`;
}

function shape({ state, states, state_size, actions, rewards, status }) {
  const made = state ? plural(state.length, "column") : state_size && plural(state_size, "number");
  const parts = [
    states ? plural(states, "state") : `states of ${made}`,
    actions && plural(actions, "action"),
    status && rewards && plural(rewards.length, "reward signal"),
    status?.shards.length > 1 && plural(status.shards.length, "shard"),
  ];
  return parts.filter(Boolean).join(" · ");
}

function tile(label, figure, detail, tone = "") {
  const strong = element("strong", { className: tone }, figure);
  return element(
    "div",
    { className: "card", id: `tile-${label.split(" ")[0].toLowerCase()}` },
    span("muted", label),
    strong,
    small(detail),
  );
}

const large = (amount) => (amount < 1e9 ? count(amount) : compact(amount));
const unknown = (label, why) => tile(label, "unknown", why, "muted");

function fitTiles({ rows, transitions, terminated, truncated, rows_left_out, steps_left_out, endings_held_back }) {
  const left = rows_left_out + steps_left_out + endings_held_back;
  return [
    tile("Rows", large(rows), "in the log"),
    tile("Learned", large(transitions), "transitions"),
    tile("Endings", large(terminated), `and ${count(truncated)} truncated`),
    tile(
      "Left out",
      large(left),
      `${count(left - endings_held_back)} with a blank, ${count(endings_held_back)} held back`,
      left ? "warn" : "",
    ),
  ];
}

/** Only a learner counts rows, so while none are learned, what arrives is counted in entries. */
function intake({ rate, arriving, learners, duplicates, lag_entries }) {
  if (rate && learners.length) return tile("Intake", perSecond(rate), `${plural(duplicates, "resend")} dropped`);
  if (arriving) return tile("Intake", perSecond(arriving), "entries, not being learned", "warn");
  return arriving === null && lag_entries
    ? unknown("Intake", "still measuring")
    : tile("Intake", "0/s", "nothing is arriving");
}

function tiles(status, outage) {
  const { transitions, lag_entries, lag_seconds, backlog_bytes, backlog_limit_bytes, lost_entries, learners } = status;
  const crowded = backlog_bytes > backlog_limit_bytes / 2;
  const lost = lost_entries + status.missing_batches + status.rollbacks + status.stray_entries > 0;
  const waiting = `${plural(lag_entries, "entry", "entries")}, ${duration(lag_seconds)} behind`;
  const otherLosses = `${plural(status.missing_batches, "gap")}, ${plural(status.rollbacks, "rollback")}`;
  const current = () => [
    intake(status),
    tile(
      "Backlog",
      backlog_bytes || !lag_entries ? bytes(backlog_bytes) : count(lag_entries),
      lag_entries ? waiting : "caught up",
      crowded ? "warn" : "",
    ),
    learners.length
      ? tile("Writers", count(status.writers), `in the last minute; ${plural(learners.length, "learner")}`)
      : unknown("Writers", "no learner"),
  ];
  return [
    tile("Learned", large(transitions), outage ? "when last heard" : "transitions, each once"),
    ...(outage ? ["Intake", "Backlog", "Writers"].map((label) => unknown(label, "out of reach")) : current()),
    tile("Lost entries", count(lost_entries), otherLosses, lost ? "bad" : ""),
    tile("Set aside", count(status.set_aside), plural(status.cuts, "trace cut"), status.set_aside ? "warn" : ""),
  ];
}
