// Building elements. Strings only ever become text nodes, so names and entries cannot become markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child != null));
  return node;
}

export const span = (className, ...children) => element("span", { className }, ...children);
export const small = (text, className = "muted") => (text ? element("small", { className }, text) : null);

export function table(headers, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, ...[cell].flat())));
  return element("table", {}, row("th", headers), ...rows.map((cells) => row("td", cells)));
}

export function modelName(model) {
  const dot = element("i");
  dot.style.background = model.colour;
  return span("model", dot, model.name);
}

/** Leaves unchanged content alone, so that text can be selected while the page refreshes. */
export function fill(parent, ...children) {
  const same = (child, index) => child.isEqualNode(parent.children[index]);
  if (children.length !== parent.children.length || !children.every(same)) parent.replaceChildren(...children);
}

/** Offers [value, label] pairs, and keeps the current choice if it is still among them. */
export function offer(select, choices) {
  const chosen = select.value;
  fill(select, ...choices.map(([value, label]) => new Option(label, value)));
  if (choices.some(([value]) => String(value) === chosen)) select.value = chosen;
}
