// Calls to the server. The token travels in a header and never in a cookie, so no other site can borrow it.

const TOKEN_KEY = `tdstream-token ${location.pathname}`; // other servers may be behind the same proxy
const PATIENCE_MS = 20000;
const PULSE_PATIENCE_MS = 6000; // so that a server which hangs does not pass for live

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export class Silence extends Error {}

export const keepToken = (token) => sessionStorage.setItem(TOKEN_KEY, token.trim());

/** GET, or POST if there is a body. Paths are relative, so the page also works under a proxy's prefix. */
async function call(path, body, patience = PATIENCE_MS) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const stray = token?.match(/[^!-~]/u);
  if (stray) throw new Refusal(401, `A token is plain ASCII with no spaces, and this one has “${stray}” in it.`);
  let response, answer;
  try {
    response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Tdstream-Page": "1", ...(token && { Authorization: `Bearer ${token}` }) },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(patience),
    });
    answer = await response.json();
  } catch {
    throw new Silence(`tdstream does not answer${response?.ok === false ? ` (HTTP ${response.status})` : ""}`);
  }
  if (response.status === 401) throw new Refusal(401, token ? "That token was refused." : "");
  if (!response.ok) throw new Refusal(response.status, answer.detail);
  return answer;
}

const path = (name) => `streams/${encodeURIComponent(name)}`;

export const server = {
  isLive: true,
  streams: () => call("streams", undefined, PULSE_PATIENCE_MS),
  overview: (name) => call(`${path(name)}/page`, undefined, PULSE_PATIENCE_MS),
  axes: (name) => call(`${path(name)}/page/axes`),
  comparison: (name) => call(`${path(name)}/page/comparison`),
  history: (name, { signal }) => call(`${path(name)}/history?signal=${signal}`),
  past: (name, question) => call(`${path(name)}/page/past`, question),
  ask: (name, question) => call(`${path(name)}/page`, question),
  offers: () => true,
};
