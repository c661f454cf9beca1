// A part of the page that shows the answer to one question, and never an answer to an earlier one.

import { Refusal, Silence } from "./api.js";
import { clear } from "./charts.js";
import { element, fill } from "./dom.js";
import { sentence } from "./format.js";

const REST = 3; // times as long as an answer took, before it is asked for again
const RETRY_MS = 1000;

export class Panel {
  #wanted = null;
  #held = null; // the latest answer, with the key and version that it was asked for under
  #drawn = null;
  #isAsking = false;
  #restsUntil = 0;

  /** `extras` are elements that describe the answer, and are hidden while there is none. */
  constructor(box, ask, ...extras) {
    Object.assign(this, { box, ask, extras });
  }

  /** Asks if the question is new or the stream has moved on. Draws if the answer or its `look` is new. */
  show(stream, question, draw, { look, version = stream.progress } = {}) {
    const key = JSON.stringify([stream.revision, question]);
    if (key !== this.#wanted?.key) this.#restsUntil = 0;
    const seen = JSON.stringify([look, stream.look]);
    this.#wanted = {
      name: stream.name,
      question,
      key,
      version: JSON.stringify([version, stream.surveyed]),
      draw,
      seen,
    };
    this.#settle();
  }

  say(message, tone = "") {
    this.#wanted = this.#held = null;
    this.#write(message, tone);
  }

  #write(message, tone) {
    this.#drawn = null;
    this.box.ariaBusy = false;
    for (const extra of this.extras) extra.hidden = true;
    if (this.box.querySelector(".chart")) clear(this.box);
    fill(this.box, element("p", { className: `empty ${tone}` }, message));
  }

  #settle() {
    const [wanted, held] = [this.#wanted, this.#held];
    if (!wanted || !this.box.offsetParent) return; // a hidden one has no width to draw in
    const isAnswered = held?.key === wanted.key;
    this.box.ariaBusy = !isAnswered;
    if (isAnswered && held.error) this.#write(sentence(held.error.message), "bad");
    else if (isAnswered && (this.#drawn?.held !== held || this.#drawn.seen !== wanted.seen)) {
      this.#drawn = { held, seen: wanted.seen };
      for (const extra of this.extras) extra.hidden = false;
      const message = wanted.draw(held.answer);
      if (message) this.#write(sentence(message), "");
    }
    const isCurrent = isAnswered && held.version === wanted.version && !held.error;
    if (!isCurrent && !this.#isAsking && performance.now() >= this.#restsUntil) this.#fetch(wanted);
  }

  async #fetch({ name, question, key, version }) {
    const began = performance.now();
    let rest;
    this.#isAsking = true;
    try {
      this.#held = { key, version, answer: await this.ask(name, question) };
      rest = REST * (performance.now() - began);
    } catch (error) {
      if (!(error instanceof Refusal || error instanceof Silence)) throw error;
      // In an outage the last answer to this very question may stay, since the page marks it as old.
      if (error instanceof Refusal || this.#held?.key !== key) this.#held = { key, error };
      rest = RETRY_MS;
    } finally {
      this.#isAsking = false;
    }
    if (key === this.#wanted?.key) this.#restsUntil = performance.now() + rest;
    this.#settle();
  }
}

/** The models that have answered, each with its answer, and a note on each that has not or is stale. */
export function byModel(stream, answer) {
  const all = stream.models.flatMap((model) =>
    answer.models.filter(({ name }) => name === model.name).map((found) => ({ ...found, model })),
  );
  const note = ({ name, error, model }) => (error ? `${name}: ${error}` : model.caveat ? `${name} is stale` : []);
  return { all, answered: all.filter(({ error }) => !error), notes: all.flatMap(note) };
}
