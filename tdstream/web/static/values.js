// The main plot: each model's values over the chosen slice of states.

import { askEach, call, modelPath } from "./api.js";
import { drawAll } from "./charts.js";
import { byId, offer } from "./dom.js";
import { curves, heatMaps } from "./figures.js";
import { count } from "./format.js";
import { Slice, dimensionName } from "./slice.js";
import { VIEWS } from "./views.js";

const suited = (view, models) => models.filter(view.suits ?? (() => true));

export class ValuePlot {
  #drawn = null;

  constructor(stream, refresh, onPick) {
    this.refresh = () => {
      this.#drawn = null;
      refresh();
    };
    this.onPick = onPick;
    this.slice = new Slice(stream, this.refresh);
    byId("view").onchange = this.refresh;
  }

  async show(stream) {
    const wanted = JSON.stringify([stream.signal, stream.models.map((m) => [m.name, m.published, m.stale])]);
    if (wanted === this.#drawn) return;
    const views = Object.entries(VIEWS).filter(([, view]) => suited(view, stream.models).length);
    offer(byId("view"), views.map(([key, view]) => [key, view.label]));
    byId("view").hidden = views.length < 2;
    this.#drawn = wanted;
    try {
      const { charts, notes = [] } = await this.#plot(stream, VIEWS[byId("view").value] ?? VIEWS.value);
      byId("values-note").textContent = notes.filter(Boolean).join(" · ");
      await drawAll(byId("values"), charts);
    } catch (error) {
      this.#drawn = null;
      throw error;
    }
  }

  async #plot(stream, view) {
    const published = suited(view, stream.models).filter((model) => model.version && model.transitions);
    const models = published.filter((model) => model.features !== "sparse");
    if (!published.length) return only(nothingYet(stream));
    if (!models.length) return only("These states are lists of indices, so there are no axes to plot them on.");
    const described = await askEach(models, (model) => call(modelPath(stream, model)));
    const range = seenRange(described, stream);
    if (!range) return only(described[0].error ?? nothingYet(stream));

    const grid = this.slice.grid(stream, range);
    const body = { states: grid.states, level: view.level({ isMap: Boolean(grid.y) }) };
    const answers = await askEach(models, (model) => call(`${modelPath(stream, model)}/${view.route}`, body));
    const series = answers.flatMap((answer) => (answer.error ? [] : view.series(answer, stream)));
    if (!series.length) return only(answers[0].error);

    const notes = [
      series.some((one) => one.low?.some((bound) => bound !== null)) && "with 95% intervals",
      grid.sampled && `${count(grid.x.length)} evenly spaced states; drag to zoom`,
      view.note?.(stream),
      ...models.map((model) => model.stale && `${model.name} is stale`),
      ...answers.map(({ model, error }) => error && `${model.name}: ${error}`),
    ];
    return { charts: grid.y ? this.#maps(series, grid) : [this.#curve(series, grid, stream)], notes };
  }

  #curve(series, { x, states }, { id, labels, states: discrete }) {
    const chart = curves(series, labels ? x.map((state) => labels[state]) : x, { discrete, labelled: Boolean(labels) });
    chart.layout.xaxis.title = axisTitle(this.slice.size > 1 ? dimensionName(this.slice.x) : "state");
    chart.layout.uirevision = `${id} ${this.slice.x}`;
    chart.events = {
      plotly_click: ({ points: [{ pointIndex }] }) => this.#pick(labels ? labels[x[pointIndex]] : states[pointIndex]),
      plotly_relayout: (change) => this.#zoom(change),
    };
    return chart;
  }

  #maps(series, { x, y, states }) {
    const plotly_click = ({ points: [{ pointIndex: [row, column] }] }) => this.#pick(states[row * x.length + column]);
    return heatMaps(series, x, y).map(({ traces, layout }) => {
      const xaxis = { ...layout.xaxis, title: axisTitle(dimensionName(this.slice.x)) };
      const yaxis = { ...layout.yaxis, title: axisTitle(dimensionName(this.slice.y)) };
      return { traces, layout: { ...layout, xaxis, yaxis }, events: { plotly_click } };
    });
  }

  #pick(state) {
    this.onPick(Array.isArray(state) ? state.map((value) => Number(value.toPrecision(4))).join(", ") : String(state));
  }

  #zoom(change) {
    if ("xaxis.range[0]" in change) this.slice.zoom = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    else if (change["xaxis.autorange"]) this.slice.zoom = null;
    else return;
    this.refresh();
  }
}

const only = (message) => ({ charts: [{ message }] });
const axisTitle = (text) => ({ text, standoff: 6, font: { size: 12 } });

function nothingYet({ name, models, status }) {
  if (!models.length) return "This stream has no models. Add one to its spec.";
  if (status.transitions) return "No estimate has been published yet.";
  return `No transitions yet. Start a worker, or load a log with “tdstream push ${name} FILE”.`;
}

/** The box around all that the models have seen. A short list of discrete states is shown whole. */
function seenRange(described, { states, codes }) {
  const ranges = described.map((estimate) => estimate.state_range).filter(Boolean);
  if (states && (states <= 1000 || codes || !ranges.length)) return [[0], [states - 1]];
  if (!ranges.length) return null;
  const outermost = (side, most) => ranges[0][side].map((_, at) => most(...ranges.map((range) => range[side][at])));
  return [outermost(0, Math.min), outermost(1, Math.max)];
}
