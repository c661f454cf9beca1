// The fields in which a state is typed: one for each column of a named state, and else one in all.

import { byId, element, fill } from "./dom.js";

const MOST_CHOICES = 1000;

export class StateForm {
  #fields;

  constructor(stream) {
    this.stream = stream;
    this.#fields = stream.state?.map(columnField) ?? [wholeField(stream)];
    byId("fields").replaceChildren(...this.#fields.map(({ node }) => node));
    byId("fields").className = stream.state ? "columns" : "";
  }

  get state() {
    if (!this.stream.state) return parseWhole(this.#fields[0].input.value, this.stream);
    const parsed = (column, at) => [column.name, parseColumn(this.#fields[at].input.value, column)];
    return Object.fromEntries(this.stream.state.map(parsed));
  }

  set state(state) {
    const values = this.stream.state?.map(({ name }) => state[name]) ?? [state];
    this.#fields.forEach(({ input }, at) => (input.value = [values[at]].flat().join(", ")));
  }

  /** Offers the labels that the models know, in the columns whose labels the spec does not list. */
  suggest(extents) {
    this.stream.state?.forEach(({ name }, at) => {
      const labels = extents.find((extent) => extent.name === name)?.labels;
      if (labels && this.#fields[at].input.list) fill(this.#fields[at].input.list, ...options(labels));
    });
  }
}

const options = (labels) => (labels ?? []).slice(0, MOST_CHOICES).map((label) => new Option(label, label));

function textField(id, placeholder, labels) {
  const input = element("input", { id, placeholder, autocomplete: "off" });
  input.setAttribute("list", `${id}-labels`);
  return [input, element("datalist", { id: `${id}-labels` }, ...options(labels))];
}

function wholeField({ labels, states, state_size }) {
  const numbers = state_size === 1 ? "a number" : `${state_size} numbers, with commas between`;
  const hint = labels ? `such as ${labels[0]}` : states ? `0 to ${states - 1}` : numbers;
  const [input, list] = textField("state", hint, labels);
  Object.assign(input, { ariaLabel: "State", required: true });
  return { input, node: element("div", { className: "row" }, input, list) };
}

function columnField({ name, labels, size }, at) {
  const [input, list] =
    labels?.length <= MOST_CHOICES
      ? [element("select", {}, ...options(labels), new Option("(missing)", ""))]
      : textField(`column-${at}`, size ? `${size} numbers, with commas` : "missing", labels);
  input.ariaLabel = name;
  return { input, node: element("label", {}, element("span", { className: "muted" }, name), input, list) };
}

/** What is not a number is sent as it is, for the server to name. */
const numberIn = (word) => (!word.trim() ? null : Number.isFinite(Number(word)) ? Number(word) : word);

function parseColumn(text, { kind }) {
  if (kind === "label") return text || null;
  return kind === "vector" && text.trim() ? text.split(",").map(numberIn) : numberIn(text);
}

function parseWhole(text, { labels, states }) {
  if (labels) return labels.includes(text) ? text : text.trim();
  const values = text.split(/[\s,;()[\]]+/).filter(Boolean).map(numberIn);
  return states && values.length === 1 ? values[0] : values;
}
