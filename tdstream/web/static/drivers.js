// One curve for each column, in order of effect.

import { drawAll } from "./charts.js";
import { byId, element, fill, span } from "./dom.js";
import { valueRange } from "./figures.js";
import { number } from "./format.js";
import { heldChanges, showHeld } from "./held.js";
import { Panel, byModel } from "./panel.js";
import { legend, linePlot, plotAxis } from "./plots.js";
import { source } from "./source.js";

const HEIGHT = 210;
const MOST_LABELS_IN_A_SMALL_PLOT = 12;

export const driversPanel = new Panel(byId("drivers"), source.ask, byId("drivers-key"));

export function showDrivers(stream) {
  showHeld(stream, stream.axes.length > 1 ? [...stream.axes.keys()] : []);
  const question = { view: "drivers", signal: stream.signal, model: stream.leading.name, held: heldChanges(stream) };
  driversPanel.show(stream, question, (answer) => draw(stream, answer), { look: stream.queried });
}

function draw(stream, answer) {
  const {
    answered: [found],
    notes,
  } = byModel(stream, answer);
  if (!found?.curves.length) return notes[0] ?? "No column has any values to plot";
  const { curves, model } = found;
  const series = curves.map((curve) => ({ ...curve, name: model.name, colour: model.colour }));
  const range = valueRange([
    ...series,
    ...curves.flatMap(({ others }) => others.map((values) => ({ values, isBehind: true }))),
  ]);
  const plots = series.map((one, rank) => {
    const axis = plotAxis(stream, one.place, one.points);
    const effect =
      one.effect === null ? "effect unknown" : one.effect ? `moves it by ${number(one.effect, 3)}` : "no effect";
    return {
      ...linePlot(stream, answer.held, axis, [one], { height: HEIGHT, range, others: one.others, showsName: false }),
      caption: [element("strong", {}, `${rank + 1}. ${axis.name}`), span("muted", effect)],
      isWide: axis.isLabel && axis.points.length > MOST_LABELS_IN_A_SMALL_PLOT,
    };
  });
  const key = legend(series, {}).slice(series.length - 1); // the series have one name
  const behind =
    curves[0].others.length && span("", element("i", { className: "swatch other" }), "from other states in the data");
  const cut = curves.length < stream.axes.length && span("muted", `${curves.length} of ${stream.axes.length} columns`);
  fill(byId("drivers-key"), ...key, behind, cut, ...notes.map((text) => span("warn", text)));
  drawAll(byId("drivers"), plots);
}
