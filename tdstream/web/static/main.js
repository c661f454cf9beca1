// Keeps the page current: one refresh at a time, every second while the tab is visible and whenever the user acts.

import { Refusal, call, hasToken, keepToken, streamPath } from "./api.js";
import { colour } from "./charts.js";
import { showDesigns } from "./design.js";
import { byId, offer } from "./dom.js";
import { showHistory } from "./history.js";
import { QueryBox } from "./query.js";
import { showSummary } from "./summary.js";
import { ValuePlot } from "./values.js";

const REFRESH_MS = 1000;

let shown = null; // the stream's description, and the panels that remember the user's choices for it
let dueAgain = false;
let wake = () => {};

function refreshSoon() {
  dueAgain = true;
  wake();
}

function announce(pulse, tone, notice) {
  Object.assign(byId("pulse"), { textContent: pulse, className: `badge ${tone}` });
  Object.assign(byId("notice"), { textContent: notice ?? "", hidden: !notice });
}

/** The address may carry `#stream=NAME` and `token=TOKEN`. The token is taken out of it at once. */
function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B"));
  if (fields.has("token")) {
    keepToken(fields.get("token"));
    fields.delete("token");
    history.replaceState(null, "", `#${fields}`);
  }
  return fields.get("stream");
}

async function chooseStream() {
  const wanted = readAddress();
  const { streams, served } = await call("streams");
  offer(byId("streams"), streams.map((name) => [name, name]));
  byId("streams").value = [wanted, served, streams[0]].find((name) => streams.includes(name)) ?? "";
  return byId("streams").value;
}

async function describe(name, revision) {
  if (shown?.description.revision === revision) return shown.description;
  const description = await call(streamPath({ name }));
  const query = new QueryBox(description, refreshSoon);
  shown = { description, query, plot: new ValuePlot(description, refreshSoon, query) };
  offer(byId("signal"), (description.rewards ?? []).map((label, index) => [index, label]));
  byId("signal").hidden = !description.rewards;
  document.title = `${name} · tdstream`;
  return description;
}

/** All that the panels need to know of a stream. `ofSignal` picks the chosen reward signal out of a value. */
async function readStream(name) {
  const status = await call(`${streamPath({ name })}/status`);
  const description = await describe(name, status.revision);
  const signal = Number(byId("signal").value);
  const models = status.models.map((model, index) => ({
    ...description.models.find((described) => described.name === model.name),
    ...model,
    colour: colour(index),
  }));
  const ofSignal = (value) => (Array.isArray(value) ? value[signal] : value);
  return { ...description, status, models, signal, ofSignal };
}

async function refresh() {
  const name = await chooseStream();
  const stream = name && (await readStream(name));
  byId("sign-in").hidden = true;
  byId("streams").hidden = document.querySelector("main").hidden = !stream;
  if (!stream) return announce("live", "good", "This server has no streams. Make one with “tdstream create SPEC”.");
  const { stale, stale_reason } = stream.status;
  if (stale) announce("stale", "warn", `Showing the last that is known: ${stale_reason}.`);
  else announce("live", "good");
  showSummary(stream);
  await Promise.all([shown.query.show(stream), shown.plot.show(stream), showDesigns(stream), showHistory(stream)]);
}

function explain(error) {
  if (error instanceof Refusal && error.status === 401) {
    byId("sign-in").hidden = false;
    byId("streams").hidden = document.querySelector("main").hidden = true;
    announce("locked", "warn", hasToken() ? "That token was refused." : null);
  } else {
    const cause = error instanceof Refusal ? error.message : `no answer from tdstream (${error.message})`;
    announce("offline", "bad", `Trying again: ${cause}.`);
  }
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  keepToken(byId("token").value);
  refreshSoon();
};
byId("streams").onchange = ({ target }) => (location.hash = `stream=${target.value}`);
byId("signal").onchange = document.onvisibilitychange = window.onhashchange = refreshSoon;
matchMedia("(prefers-color-scheme: dark)").onchange = () => shown?.plot.refresh();

for (;;) {
  dueAgain = false;
  if (!document.hidden) await refresh().catch(explain);
  if (!dueAgain) await new Promise((resolve) => setTimeout((wake = resolve), REFRESH_MS));
}
