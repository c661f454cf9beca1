// What a stream's states and actions are made of, and what they are called.

const parts = (name, size) => Array.from({ length: size }, (_, place) => `${name}[${place}]`);

export const actionName = ({ action_names }, action) => action_names?.[action] ?? `action ${action}`;

/** `{name, isLabel}` for each number and label of a state, in order. */
export function dimensionsOf({ state, state_size }) {
  const fields = state ?? [{ name: "state", size: state_size > 1 ? state_size : null }];
  return fields.flatMap(({ name, kind, size }) =>
    (size ? parts(name, size) : [name]).map((part) => ({ name: part, isLabel: kind === "label" })),
  );
}

/** A value for each dimension, as the server takes a state. */
export function stateOf(values, { state }) {
  if (!state) return values;
  const rest = [...values];
  return Object.fromEntries(state.map(({ name, size }) => [name, size ? rest.splice(0, size) : rest.shift()]));
}
