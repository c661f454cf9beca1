// The fields in which a state is typed: one for each label and number, and one for each long vector.

import { byId, element, fill, span } from "./dom.js";
import { cellText, typedNumber } from "./state.js";

const MOST_CHOICES = 1000;
const LONGEST_SPLIT_VECTOR = 16;

export class StateForm {
  #fields = [];
  #mayBeMissing;

  constructor({ state, names, labels }) {
    this.#mayBeMissing = Boolean(state);
    let place = 0;
    for (const { name, size, kind, labels: listed } of state ?? [{ name: "state", size: names.length, labels }]) {
      const parts =
        size > LONGEST_SPLIT_VECTOR
          ? [{ name, size }]
          : names.slice(place, place + (size ?? 1)).map((name) => ({ name }));
      for (const part of parts) {
        this.#fields.push(this.#field({ ...part, place, listed, isLabel: kind === "label" || Boolean(listed) }));
        place += part.size ?? 1;
      }
    }
    byId("fields").replaceChildren(...this.#fields.map(({ node }) => node));
  }

  #field(about) {
    const { name, size, place, listed, isLabel } = about;
    const isMenu = listed?.length <= MOST_CHOICES;
    const placeholder = size ? `${size} numbers, with commas` : this.#mayBeMissing ? "missing" : "";
    const input = isMenu
      ? element("select", {}, ...options(this.#mayBeMissing ? [...listed, null] : listed))
      : element("input", { placeholder, autocomplete: "off", autocapitalize: "off" });
    const list = isLabel && !isMenu ? element("datalist", { id: `labels-${place}` }) : null;
    if (list) input.setAttribute("list", list.id);
    input.ariaLabel = name;
    return { ...about, input, list, node: element("label", {}, span("muted", name), input, list) };
  }

  /** Throws a SyntaxError that names the field which cannot be read. */
  get state() {
    return this.#fields.flatMap(({ name, size, isLabel, input: { value } }) => {
      const words =
        size && value.trim()
          ? value
              .replace(/^\s*[[(]|[\])]\s*$/g, "")
              .trim()
              .split(/\s*,\s*|\s+/)
          : Array(size ?? 1).fill(value);
      if (words.length !== (size ?? 1))
        throw new SyntaxError(`${name}: expected ${size} numbers, not ${words.length}.`);
      const cells = words.map((word) => (isLabel ? word || null : typedNumber(word, name)));
      if (cells.includes(null) && !this.#mayBeMissing) throw new SyntaxError(`${name} needs a value.`);
      return cells;
    });
  }

  set state(state) {
    for (const { input, place, size } of this.#fields) input.value = state.slice(place, place + (size ?? 1)).join(", ");
  }

  /** Offers the labels that have been seen, where there is no menu. */
  suggest(axes) {
    for (const { list, place } of this.#fields)
      if (list && axes[place]) fill(list, ...options(axes[place].labels.filter(Boolean)));
  }
}

const options = (labels) => labels.map((label) => new Option(cellText(label), label ?? ""));
