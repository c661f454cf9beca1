// The main plot: each model's values over the chosen slice of states.

import { askEach, call, modelPath } from "./api.js";
import { drawAll, literal } from "./charts.js";
import { byId, offer } from "./dom.js";
import { curves, heatMaps } from "./figures.js";
import { count } from "./format.js";
import { Slice } from "./slice.js";
import { VIEWS } from "./views.js";

const suited = (view, models) => models.filter(view.suits ?? (() => true));

export class ValuePlot {
  #drawn = null;

  constructor(stream, refresh, query) {
    this.refresh = () => {
      this.#drawn = null;
      refresh();
    };
    this.query = query;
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
    const extents = seenExtents(described, stream);
    if (!extents) return only(described[0].error ?? nothingYet(stream));
    this.query.form.suggest(extents);
    this.slice.suggest(weightiest(described));

    const grid = this.slice.grid(stream, extents);
    if (!grid.states.length) return only("No model knows any value of this column. Choose another axis.");
    const body = { states: grid.states, level: view.level({ isMap: Boolean(grid.y) }) };
    const answers = await askEach(models, (model) => call(`${modelPath(stream, model)}/${view.route}`, body));
    const series = answers.flatMap((answer) => (answer.error ? [] : view.series(answer, stream)));
    if (!series.length) return only(answers[0].error);

    const notes = [
      series.some((one) => one.low?.some((bound) => bound !== null)) && "with 95% intervals",
      grid.sampled && `${count(grid.x.length)} evenly spaced states; drag to zoom`,
      grid.isCut && "the first labels only",
      view.note?.(stream),
      ...models.map((model) => model.stale && `${model.name} is stale`),
      ...answers.map(({ model, error }) => error && `${model.name}: ${error}`),
    ];
    return { charts: grid.y ? this.#maps(series, grid) : [this.#curve(series, grid, stream)], notes };
  }

  #curve(series, { x, states }, { id, labels, states: discrete }) {
    const labelled = Boolean(labels) || this.slice.dimensions[this.slice.x].isLabel;
    const across = labels ? x.map((state) => labels[state]) : x;
    const chart = curves(series, across, { discrete: discrete || labelled, labelled });
    chart.layout.xaxis.title = this.#title("x");
    chart.layout.uirevision = `${id} ${this.slice.x}`;
    chart.events = {
      plotly_click: ({ points: [{ pointIndex }] }) => this.query.ask((labels ? across : states)[pointIndex]),
      plotly_relayout: (change) => this.#zoom(change),
    };
    return chart;
  }

  #maps(series, { x, y, states }) {
    const plotly_click = ({ points: [{ pointIndex: [row, column] }] }) =>
      this.query.ask(states[row * x.length + column]);
    return heatMaps(series, x, y).map(({ traces, layout }) => {
      const xaxis = { ...layout.xaxis, title: this.#title("x") };
      const yaxis = { ...layout.yaxis, title: this.#title("y") };
      return { traces, layout: { ...layout, xaxis, yaxis }, events: { plotly_click } };
    });
  }

  #title(axis) {
    return { text: literal(this.slice.dimensions[this.slice[axis]].name), standoff: 6, font: { size: 12 } };
  }

  #zoom(change) {
    if ("xaxis.range[0]" in change) this.slice.zoom = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    else if (change["xaxis.autorange"]) this.slice.zoom = null;
    else return;
    this.refresh();
  }
}

const only = (message) => ({ charts: [{ message }] });

function nothingYet({ name, models, status }) {
  if (!models.length) return "This stream has no models. Add one to its spec.";
  if (status.transitions) return "No estimate has been published yet.";
  return `No transitions yet. Start a worker, or load a log with “tdstream push ${name} FILE”.`;
}

/** For each dimension, all that the models have seen. A short list of discrete states is shown whole. */
function seenExtents(described, { states, codes }) {
  const unnamed = (range) => range?.[0].map((low, at) => ({ low, high: range[1][at] }));
  const seen = described.map(({ columns, state_range }) => columns ?? unnamed(state_range)).filter(Boolean);
  if (states && (states <= 1000 || codes || !seen.length)) return [{ low: 0, high: states - 1 }];
  return seen[0]?.map(({ name, labels }, at) => {
    const all = (key) => seen.flatMap((extents) => extents[at][key] ?? []);
    if (labels) return { name, labels: [...new Set(all("labels"))] };
    return all("low").length ? { low: Math.min(...all("low")), high: Math.max(...all("high")) } : { low: null };
  });
}

/** The column with the largest share in the values of the first automatic model. */
function weightiest(described) {
  const shares = described.find(({ design }) => design?.kind === "automatic")?.design.columns ?? {};
  return Object.keys(shares).sort((one, other) => shares[other] - shares[one])[0];
}
