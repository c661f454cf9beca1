// Building elements. Strings only ever become text nodes, so names and entries cannot become markup.

import { THIN, estimated } from "./format.js";

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child != null));
  return node;
}

export const span = (className, ...children) => element("span", { className }, ...children);
export const small = (text, className = "muted") => (text ? element("small", { className }, text) : null);
export const paragraph = (text, className = "") => element("p", { className }, text);

/** A cell is one child or a list of them. A header may also be a ready `th`. */
export function table(headers, rows) {
  const heads = headers.map((content) => (content?.tagName === "TH" ? content : element("th", {}, content)));
  function cell(content, at) {
    const node = element("td", {}, ...[content].flat());
    node.dataset.title = heads[at].textContent; // a phone shows it beside the cell
    return node;
  }
  const body = element("tbody", {}, ...rows.map((cells) => element("tr", {}, ...cells.map(cell))));
  return element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body);
}

export function swatch(colour) {
  const dot = element("i", { className: "swatch" });
  dot.style.background = colour;
  return dot;
}

export const modelName = (model) => span("model", swatch(model.colour), model.name);

/** A line may break between two numbers, and never at the minus sign inside one. */
export const unbroken = (text) =>
  text.split(/(\S*\d\S*)/).flatMap((part, at) => (at % 2 ? span("whole", part) : part || []));

/** The cells for one of a series' values and its interval. Each `data` element holds its numbers in full. */
export function valueCells(series, at) {
  const [value, interval] = estimated(series, at);
  const bounds = [series.low?.[at], series.high?.[at]].join(" ");
  const className = series.values[at] === null ? "muted" : "whole";
  return [
    element("data", { value: series.values[at] ?? "", className }, value),
    element("data", { value: bounds, className: interval === THIN ? "warn" : "muted" }, ...unbroken(interval)),
  ];
}

/** Leaves unchanged content alone, so that text can be selected while the page refreshes, and keeps the focus. */
export function fill(parent, ...given) {
  const children = given.filter(Boolean);
  const same = (child, index) => child.isEqualNode(parent.children[index]);
  if (children.length === parent.children.length && children.every(same)) return;
  const focused = parent.contains(document.activeElement) && document.activeElement.id;
  parent.replaceChildren(...children);
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

/** A choice is a name, or a value and its label. */
export function offer(select, choices, chosen) {
  fill(select, ...choices.map((choice) => [choice].flat()).map(([value, label = value]) => new Option(label, value)));
  if (select.value !== chosen) select.value = chosen;
}
