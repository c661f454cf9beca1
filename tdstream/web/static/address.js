// The view lives in the address, after the #. Controls write to it, and the page is drawn from it.

import { keepToken } from "./api.js";

// A token may itself hold an &, so it runs up to the next key of ours.
const TOKEN = /(?:^|&)token=(.*?)(?=&(?:stream|tab|signal|model|show|x|y|state|find|sort|(?:at|range)\.[^=]*)=|$)/;
const WRITE_MS = 300; // browsers limit how often the address may change

let fields;
let lastHash;
let lastWrite = -Infinity;
let nextWrite;

function read() {
  const [hash, token] = [location.hash.slice(1), location.hash.slice(1).match(TOKEN)?.[1]];
  clearTimeout(nextWrite);
  lastHash = location.hash;
  fields = new URLSearchParams(hash.replace(TOKEN, ""));
  if (token === undefined) return;
  keepToken(new URLSearchParams(`=${token.replace(/[+&]/g, encodeURIComponent)}`).get(""));
  write();
}

function write() {
  if (location.hash !== lastHash) return; // the user has gone elsewhere, and `read` is about to hear of it
  history.replaceState(null, "", `#${fields}`);
  [lastHash, lastWrite] = [location.hash, performance.now()];
}

function changed(changes) {
  const copy = new URLSearchParams(fields);
  for (const [key, value] of Object.entries(changes)) value === null ? copy.delete(key) : copy.set(key, value);
  return copy;
}

export const address = {
  onchange: () => {},
  get: (key) => fields.get(key),

  /** `[name, value]` of each key that is `prefix` and a name. */
  under: (prefix) =>
    [...fields].flatMap(([key, text]) => (key.startsWith(prefix) ? [[key.slice(prefix.length), text]] : [])),

  /** A link to this view with some changes, in which null removes a key. */
  with: (changes) => `#${changed(changes)}`,

  /** Records a choice that the page has made itself. */
  pin(changes) {
    fields = changed(changes);
    clearTimeout(nextWrite);
    if (performance.now() - lastWrite > WRITE_MS) write();
    else nextWrite = setTimeout(write, WRITE_MS);
  },

  set(changes) {
    this.pin(changes);
    this.onchange();
  },
};

read();
addEventListener("hashchange", () => {
  read();
  address.onchange();
});

/** The address asks for something that this stream does not have. Showing something else would mislead. */
export class BadAddress extends Error {}

/** Where the name in the address is among `names`. */
export function placeOf(name, names, what) {
  if (!names.includes(name)) throw new BadAddress(`The address names the ${what} “${name}”, and there is none.`);
  return names.indexOf(name);
}
