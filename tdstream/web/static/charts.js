// Plotly, in the page's colours.

import { element, fill } from "./dom.js";
import { notation } from "./ticks.js";

const COLOURS = ["#2a6fdb", "#e8792b", "#1fa37a", "#c74f9c", "#8467d7", "#b99a12", "#2aa7c4", "#d6494f"];
const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false };
const EVENTS = ["plotly_relayout", "plotly_doubleclick"];
const SLIP_PIXELS = 6; // a press that moves further is a drag

export const colour = (index) => COLOURS[index % COLOURS.length];
export const faint = (hex) => `${hex}2e`;
export const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** Plotly reads some HTML, formulas and templates in its labels; this keeps a user's text as text. */
export const literal = (text) => text.replace(/[&<>$%]/g, (character) => `&#${character.charCodeAt(0)};`);

function themed({ xaxis, yaxis, ...layout }) {
  const [line, card, text, muted, family] = ["line", "card", "text", "muted", "font"].map(themeColour);
  const axis = { gridcolor: line, zeroline: false, automargin: true, fixedrange: true, ticklabelstandoff: 4 };
  return {
    font: { family, size: 12, color: muted },
    paper_bgcolor: card,
    plot_bgcolor: card,
    margin: { l: 36, r: 12, t: 8, b: 24 },
    showlegend: false,
    dragmode: false,
    hoverlabel: { bgcolor: card, bordercolor: muted, font: { color: text }, align: "left" },
    xaxis: { ...axis, ...notation(xaxis.range), ...xaxis },
    yaxis: { ...axis, ...notation(yaxis.range), ...yaxis },
    ...layout,
  };
}

function remove(node) {
  for (const plot of node.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
  node.remove();
}

export const clear = (parent) => [...parent.children].forEach(remove);

/** Shows charts side by side. Each is `{caption, height, isWide, events, onkeydown, onpick, figure}`.
 * `height` and `figure` take a width, and `onpick` takes the place of a click, in the axes' units. */
export function drawAll(parent, charts) {
  if (!parent.querySelector(".chart")) clear(parent);
  while (parent.children.length > charts.length) remove(parent.lastChild);
  while (parent.children.length < charts.length) {
    parent.append(element("figure", {}, element("figcaption"), element("div", { className: "chart" }, element("div"))));
  }
  charts.forEach(({ caption = [], isWide, onkeydown, ariaLabel }, index) => {
    const [title, box] = parent.children[index].children;
    fill(title, ...caption);
    parent.children[index].className = isWide ? "full" : "";
    Object.assign(box, { onkeydown, ariaLabel, role: onkeydown ? "application" : "img", tabIndex: onkeydown ? 0 : -1 });
  });
  charts.forEach((chart, index) => draw(parent.children[index].lastChild.firstChild, chart));
}

/** Plotly's own click is at the place of its latest tooltip, which may lag behind the pointer. */
function awaitRelease({ target, clientX, clientY }, { xaxis, yaxis }, onpick) {
  if (!target.classList.contains("nsewdrag")) return;
  const { left, bottom, width, height } = target.getBoundingClientRect();
  const along = ({ range: [from, to] }, share) => from + share * (to - from);
  window.onpointercancel = window.onpointerup = (up) => {
    window.onpointercancel = window.onpointerup = null;
    if (up.type !== "pointerup" || Math.hypot(up.clientX - clientX, up.clientY - clientY) > SLIP_PIXELS) return;
    onpick(along(xaxis, (clientX - left) / width), along(yaxis, (bottom - clientY) / height));
  };
}

async function draw(plot, { height, figure, onpick, events = {} }) {
  plot.parentNode.style.height = `${height(plot.clientWidth)}px`;
  const { traces, layout } = figure(plot.clientWidth);
  plot.onpointerdown = onpick ? (down) => awaitRelease(down, layout, onpick) : null;
  await Plotly.react(plot, traces, themed({ ...layout, width: plot.clientWidth, height: plot.clientHeight }), CONFIG);
  if (!plot.isConnected) return;
  for (const name of EVENTS) plot.removeAllListeners(name);
  for (const [name, listener] of Object.entries(events)) plot.on(name, listener);
}
