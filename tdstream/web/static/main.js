// Keeps the page current: it reads the stream every second while the tab is visible, and redraws when the user acts.

import { BadAddress, address } from "./address.js";
import { Refusal, Silence, keepToken } from "./api.js";
import { byId, element, fill, offer, span } from "./dom.js";
import { clock, sentence } from "./format.js";
import { source } from "./source.js";
import { DARK, showStream } from "./tabs.js";

const BEAT_MS = 1000;

let names = [];
let overview = null; // of the stream in the address, with its axes and when it was `heard`
let trouble = null; // with the latest reading
let wake = () => {};

const streamLink = (name) => `#${new URLSearchParams({ stream: name })}`;

async function read() {
  const { streams, served, stale_reason } = await source.streams();
  names = streams;
  if (!address.get("stream") && names.length) address.pin({ stream: served ?? names[0] });
  const name = address.get("stream");
  if (!names.includes(name) && stale_reason) throw new Refusal(503, stale_reason); // the list is not whole
  if (!names.includes(name)) return { name, isAbsent: true };
  const latest = await source.overview(name);
  const isSame = latest.revision === overview?.revision && latest.surveyed === overview?.surveyed;
  const { axes } = isSame ? overview : latest.surveyed === null ? { axes: [] } : await source.axes(name);
  return { ...latest, axes, heard: Date.now() };
}

function announce(pulse, tone, ...notice) {
  Object.assign(byId("pulse"), { textContent: pulse, className: `badge ${tone}` });
  fill(byId("notice"), ...notice.filter(Boolean).map((part) => (typeof part === "string" ? span("", part) : part)));
  byId("notice").hidden = !notice.some(Boolean);
}

function draw() {
  const name = address.get("stream");
  const isLocked = trouble?.status === 401;
  const known = !isLocked && overview?.name === name ? overview : null;
  const main = document.querySelector("main");
  const options = [...new Set([...names, name].filter(Boolean))];
  offer(byId("streams"), options, name);
  byId("streams").hidden = isLocked || !options.length;
  byId("streams").disabled = !source.isLive;
  byId("sign-in").hidden = !isLocked;
  byId("shape").hidden = main.hidden = !known || known.isAbsent;
  document.title = name ? `${name} · tdstream` : "tdstream";
  if (isLocked) return announce("locked", "warn", trouble.message);
  if (trouble) {
    const since = !main.hidden && `What is shown is from ${clock(known.heard / 1000)}.`;
    announce("offline", "bad", `Trying again: ${sentence(trouble.message)}`, since);
  } else if (!known) announce("connecting", "muted");
  else if (known.isAbsent) announceAbsence(name);
  else if (known.fit) announce("report", "muted", known.fit.caution);
  else if (known.status.stale)
    announce("stale", "warn", `Showing the last that is known: ${known.status.stale_reason}.`, ...cautions(known));
  else announce("live", "good", ...cautions(known));
  try {
    if (!main.hidden) showStream(known, trouble?.message);
  } catch (error) {
    if (!(error instanceof BadAddress)) throw error;
    main.hidden = true;
    announce("not found", "warn", error.message, element("a", { href: streamLink(name) }, `Show ${name} as it opens.`));
  }
}

/** What may make the values wrong, though they are up to date. */
function cautions({ status: { suspects, models } }) {
  const rebuilt = models.filter(({ rebuilding }) => rebuilding).map(({ name }) => name);
  const link = element("a", { href: address.with({ tab: "history" }) }, "See who sent them.");
  return [
    rebuilt.length && `Being rebuilt, and answering as before meanwhile: ${rebuilt.join(", ")}.`,
    ...(suspects.length ? ["Some rows are out of line with the rest.", link] : []),
  ];
}

function announceAbsence(name) {
  const missing = name ? `There is no stream “${name}” here. It may have been deleted.` : "This server has no streams.";
  const others = names.map((other) => element("a", { href: streamLink(other) }, other));
  const cure = others.length ? "Open:" : "Make one with “tdstream create SPEC”.";
  announce("not found", "warn", missing, cure, ...others);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  keepToken(byId("token").value);
  wake();
};
byId("streams").onchange = ({ target }) => (location.hash = streamLink(target.value));
byId("api").hidden = !source.isLive;
address.onchange = () => {
  draw();
  if (trouble || overview?.name !== address.get("stream")) wake();
};
DARK.onchange = window.onresize = draw;
document.onvisibilitychange = () => wake();

async function beat() {
  try {
    [overview, trouble] = [await read(), null];
  } catch (error) {
    if (!(error instanceof Refusal || error instanceof Silence)) throw error;
    if (error.status === 404) [overview, trouble] = [{ name: address.get("stream"), isAbsent: true }, null];
    else if (error.status !== 409) trouble = error; // 409: it has just been made anew, and has no axes yet
  }
  draw();
}

for (;;) {
  const woken = new Promise((resolve) => (wake = resolve));
  if (!document.hidden) await beat().catch(reportError);
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, BEAT_MS))]);
}
