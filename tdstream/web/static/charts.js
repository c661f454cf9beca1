// Plotly, in the page's colours.

import { element } from "./dom.js";

const COLOURS = ["#2a6fdb", "#e8792b", "#1fa37a", "#c74f9c", "#8467d7", "#b99a12", "#2aa7c4", "#d6494f"];
const CONFIG = { displayModeBar: false, showTips: false, doubleClick: "autosize" };

export const colour = (index) => COLOURS[index % COLOURS.length];
export const faint = (hex) => `${hex}2e`;

/** Plotly reads some HTML in its labels; this keeps a user's text as text. */
export const literal = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

const resizer = new ResizeObserver((changes) => {
  for (const { target } of changes) if (target.data && target.offsetParent) Plotly.Plots.resize(target);
});

function themed({ title, xaxis, yaxis, ...layout }) {
  const style = getComputedStyle(document.documentElement);
  const [line, card, text, muted, family] = ["line", "card", "text", "muted", "font"].map((name) =>
    style.getPropertyValue(`--${name}`),
  );
  const axis = { gridcolor: line, zeroline: false, automargin: true, exponentformat: "SI", ticklabelstandoff: 4 };
  return {
    title: title && { text: literal(title), x: 0, xref: "paper", font: { size: 13, color: text } },
    font: { family, size: 12, color: muted },
    paper_bgcolor: card,
    plot_bgcolor: card,
    margin: { l: 36, r: 8, t: title ? 28 : 8, b: 24 },
    showlegend: false,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    hoverlabel: { bgcolor: card, bordercolor: line, font: { color: text } },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...layout,
  };
}

function clear(box) {
  for (const child of box.children) {
    resizer.unobserve(child);
    Plotly.purge(child);
  }
  box.replaceChildren();
}

/** Shows `{traces, layout, events}` in a box, or `{message}` in its place. */
export async function draw(box, { traces, layout, events = {}, message }) {
  if (message) {
    clear(box);
    box.append(element("p", { className: "empty" }, message));
    return;
  }
  if (!box.firstChild?.data) box.replaceChildren(element("div"));
  const plot = box.firstChild;
  await Plotly.react(plot, traces, themed(layout), CONFIG);
  resizer.observe(plot);
  for (const name of ["plotly_click", "plotly_relayout"]) plot.removeAllListeners?.(name);
  for (const [name, listener] of Object.entries(events)) plot.on?.(name, listener);
}

/** Shows several charts side by side. */
export async function drawAll(parent, charts) {
  while (parent.children.length > charts.length) {
    clear(parent.lastChild);
    parent.lastChild.remove();
  }
  while (parent.children.length < charts.length) parent.append(element("div", { className: "chart" }));
  await Promise.all(charts.map((chart, index) => draw(parent.children[index], chart)));
}
