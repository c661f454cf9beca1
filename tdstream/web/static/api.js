// Calls to the server. The token travels in a header and never in a cookie, so no other site can borrow it.

const TOKEN_KEY = "tdstream-token";
const PATIENCE_MS = 20000;

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export function keepToken(token) {
  sessionStorage.setItem(TOKEN_KEY, token.trim());
}

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;

/** GET, or POST if there is a body. Paths are relative, so the page also works under a proxy's prefix. */
export async function call(path, body) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: {
      ...(body && { "Content-Type": "application/json" }),
      ...(hasToken() && { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}` }),
    },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  const answer = await response.json();
  if (!response.ok) throw new Refusal(response.status, answer.detail);
  return answer;
}

export const streamPath = (stream) => `streams/${encodeURIComponent(stream.name)}`;
export const modelPath = (stream, model) => `${streamPath(stream)}/models/${encodeURIComponent(model.name)}`;

/** Asks each model. One that refuses gives `{model, error}`, and does not hide the others' answers. */
export function askEach(models, ask) {
  return Promise.all(
    models.map(async (model) => {
      try {
        return { ...(await ask(model)), model };
      } catch (error) {
        if (error instanceof Refusal) return { model, error: error.message };
        throw error;
      }
    }),
  );
}
