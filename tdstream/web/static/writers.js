// Who sent what, what is out of line, and what never reached the models or has left them.

import { byId, element, fill, small, span, table } from "./dom.js";
import { clock, count, number, perSecond, plural, sentence } from "./format.js";

export function showWriters({ status, signal, outage }) {
  const { senders, idle, suspects, learners, retained_since, retention_gave_way } = status;
  const isCounted = !outage && learners.length > 0;
  const rateOf = ({ name, rate }) =>
    !isCounted ? span("muted", "unknown") : idle.includes(name) ? span("muted", "idle") : perSecond(rate);
  const headers = ["Writer", "Rows learned", "Recent rate", "Mean reward", "Lowest and highest", "Last heard"];
  const rows = senders.map((sender) => senderRow(sender, signal, rateOf(sender)));
  fill(
    byId("writers"),
    rows.length ? table(headers, rows) : element("p", { className: "empty" }, "No rows have been learned."),
  );
  const suspect = ({ detail, command }) =>
    element(
      "p",
      {},
      span("warn", sentence(detail)),
      " If that is a mistake, this takes it out:",
      element("code", {}, command),
    );
  fill(byId("suspects"), ...suspects.map(suspect));
  const shortage = retention_gave_way ? " The server is short of memory, so fewer are kept." : "";
  byId("retained").textContent = (retained_since ? `Rows are kept back to ${clock(retained_since)}.` : "") + shortage;
  const events = incidents(status);
  byId("incidents-card").hidden = events.length === 0;
  fill(byId("incidents"), table(["When", "What", "Detail"], events));
}

function senderRow(sender, signal, rate) {
  const [mean, deviation, low, high] = ["mean", "sd", "low", "high"].map((key) => sender[`reward_${key}`][signal]);
  const needed = mean && deviation ? Math.floor(Math.log10(Math.abs(mean) / deviation)) + 3 : 0;
  const digits = Math.min(Math.max(needed, 4), 12);
  return [
    [sender.name || span("muted", "no name"), small(sender.out_of_line && "out of line", "warn")],
    count(sender.rows),
    rate,
    mean == null ? "" : [number(mean, digits), span("muted", ` (sd ${number(deviation, 3)})`)],
    mean == null ? "" : `${number(low, digits)} to ${number(high, digits)}`,
    clock(sender.last),
  ];
}

function incidents({ losses, set_aside_entries, forgotten, shards }) {
  const where = (shard) => (shards.length > 1 ? ` on shard ${shard}` : "");
  const all = [
    ...losses.map((loss) => ({ ...loss, what: `${loss.kind} (${count(loss.count)})${where(loss.shard)}` })),
    ...forgotten.map((undone) => ({ ...undone, what: `forgot ${plural(undone.rows, "row")}` })),
    ...set_aside_entries.map((entry) => ({
      ...entry,
      what: `set aside ${entry.entry}${where(entry.shard)}`,
      detail: [entry.reason, element("br"), element("code", { className: "muted" }, entry.excerpt)],
    })),
  ];
  all.sort((one, other) => other.time - one.time);
  return all.map(({ time, what, detail }) => [clock(time), what, detail]);
}
