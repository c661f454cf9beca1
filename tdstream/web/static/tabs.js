// Draws the page from the latest that is known of a stream, and from the address.

import { BadAddress, address, placeOf } from "./address.js";
import { colour } from "./charts.js";
import { byId, offer } from "./dom.js";
import { driversPanel, showDrivers } from "./drivers.js";
import { plural } from "./format.js";
import { checkHeldAndRanges } from "./held.js";
import { showHistory } from "./history.js";
import { showModels } from "./models.js";
import { showQuery } from "./query.js";
import { source } from "./source.js";
import { showSummary } from "./summary.js";
import { showTable, tablePanel } from "./table.js";
import { showValues, valuesPanel } from "./values.js";

// A tab with a `panel` needs axes and an estimate. The panel says so if there are none.
const TABS = {
  values: { show: showValues, panel: valuesPanel, hasAllModels: true },
  table: { show: showTable, panel: tablePanel },
  drivers: { show: showDrivers, panel: driversPanel },
  models: { show: showModels },
  ...(source.isLive && { history: { show: showHistory } }),
};
const NO_AXES = "These states are long vectors or lists of indices, so there are no axes to show them on.";

export const DARK = matchMedia("(prefers-color-scheme: dark)");

byId("signal").onchange = ({ target }) => address.set({ signal: target.value });
byId("model").onchange = ({ target }) => address.set({ model: target.value || null, show: null });

export function showStream(overview, silence) {
  const stream = viewed(overview, silence);
  checkHeldAndRanges(stream);
  const key = Object.keys(TABS)[placeOf(address.get("tab") ?? "values", Object.keys(TABS), "tab")];
  const { show, panel, hasAllModels } = TABS[key];
  const obstacle = stream.leading && stream.surveyed !== null ? null : nothingYet(stream);
  const canPlot = !obstacle && stream.axes.length > 0;

  for (const link of byId("tabs").children) {
    const { tab } = link.dataset;
    Object.assign(link, { href: address.with({ tab }), ariaCurrent: tab === key ? "page" : null, hidden: !TABS[tab] });
  }
  for (const part of document.querySelectorAll("[data-in]")) part.hidden = !part.dataset.in.split(" ").includes(key);
  for (const controls of document.querySelectorAll(".needs-axes")) controls.hidden ||= !canPlot;
  byId("held").hidden ||= key === "table";
  const names = stream.models.map(({ name }) => name);
  const chosen = address.get("model") ?? (hasAllModels ? "" : stream.leading?.name);
  offer(byId("model"), hasAllModels ? [["", "all"], ...names] : names, chosen);
  byId("model").parentNode.hidden = !panel || names.length < 2;
  offer(byId("signal"), stream.rewards ?? [], stream.rewards?.[stream.signal] ?? "");
  byId("signal").parentNode.hidden = !stream.rewards;

  showSummary(stream);
  if (!byId("query-card").hidden) showQuery(stream, obstacle);
  if (panel && !canPlot) panel.say(obstacle ?? NO_AXES);
  else show(stream, obstacle);
}

/** All that the tabs need: the overview, with the choices in the address. A model's `caveat` is why it is stale. */
function viewed(overview, silence) {
  const { status, fit, rewards, stale = {}, axes, heard } = overview;
  const models = overview.models.map((model, index) => ({
    ...model,
    ...(status ?? fit).models.find(({ name }) => name === model.name),
    caveat: silence ?? stale[model.name],
    colour: colour(index),
  }));
  const names = models.map(({ name }) => name);
  const named = address.get("model") === null ? null : models[placeOf(address.get("model"), names, "model")];
  const hasEstimate = models.some(({ version }) => version);
  return {
    ...overview,
    models,
    shown: named ? [named] : models,
    leading: hasEstimate && (named ?? models.find(({ version }) => version)),
    signal: address.get("signal") === null ? 0 : placeOf(address.get("signal"), rewards ?? [], "reward"),
    queried: queried(overview) ?? (axes.length ? axes.map(({ typical }) => typical) : null),
    outage: silence ?? status?.outage,
    age: status?.age + (Date.now() - heard) / 1000,
    look: [DARK.matches, innerWidth, models.map(({ caveat }) => caveat)],
  };
}

function queried({ names }) {
  if (address.get("state") === null) return null;
  try {
    const state = JSON.parse(address.get("state"));
    if (Array.isArray(state) && state.length === names.length) return state;
  } catch {
    // It is refused below, like a state of the wrong length.
  }
  throw new BadAddress(`The state in the address is not a list of ${plural(names.length, "value")}.`);
}

function nothingYet({ name, models, status, leading }) {
  const { lag_entries, transitions, learners, set_aside } = status;
  const ailing = models.find(({ health }) => health === "stopped" || health === "failing");
  if (!models.length) return "This stream has no models. Add one to its spec.";
  if (leading && transitions) return "Looking at where the data is…";
  if (ailing) return `${ailing.name} has no estimate: ${ailing.stale_reason}.`;
  if ((lag_entries || transitions) && !learners.length) {
    return `Rows have arrived, but no learner is running. Start one with “tdstream learn ${name}”.`;
  }
  if (lag_entries || transitions) return "Rows have arrived, and no estimate has been published yet.";
  if (set_aside) return "All that has arrived was set aside. The history says why.";
  return `No transitions yet. Start a worker, or load a log with “tdstream push ${name} FILE”.`;
}
