// Requests to the server. Paths are relative, so that a proxy may put the page under a prefix.

// Past this, a read is taken for lost. Writes get no limit, since an upload may rightly take minutes.
const READ_TIMEOUT_MS = 20_000;

/** Fires `signed-out` when the server no longer accepts the cookie. */
export const session = new EventTarget();

/** `status` is 0 if no answer came, and `field` names the field at fault, if one is. `faults` are those in its parts. */
export class Refusal extends Error {
  constructor(message, field = null, status = 422, faults = {}) {
    super(message);
    Object.assign(this, { field, status, faults });
  }
}

/** A path with those of the query's values that are set. */
export function address(path, query = {}) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  return text.size ? `${path}?${text}` : path;
}

export function get(path, query, signal = new AbortController().signal) {
  return request(address(path, query), { signal: AbortSignal.any([signal, AbortSignal.timeout(READ_TIMEOUT_MS)]) });
}

/** As `get`, but null if there is no such thing. */
export function find(path, query, signal) {
  return get(path, query, signal).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
}

/** `body` is a FormData, JSON text, or a value to send as JSON. */
export function send(method, path, body, signal) {
  if (body === undefined || body instanceof FormData) return request(path, { method, body, signal });
  const text = typeof body === "string" ? body : JSON.stringify(body);
  return request(path, { method, body: text, signal, headers: { "Content-Type": "application/json" } });
}

/**
 * JSON.parse, except that a whole number past 2^53, such as a 64-bit id, keeps its digits for JSON.stringify.
 * A browser that lacks JSON.rawJSON rounds it, which matters when a rerun copies the params.
 */
export function parse(text) {
  return JSON.parse(text, (_key, value, context) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && context
      ? JSON.rawJSON(context.source)
      : value,
  );
}

/** PUT a file, and tell `progress` how many bytes have gone, which `fetch` cannot. */
export async function putFile(path, file, progress, signal) {
  const sending = new XMLHttpRequest();
  sending.upload.onprogress = ({ loaded }) => progress(loaded);
  const stop = () => sending.abort();
  signal.addEventListener("abort", stop);
  await new Promise((ended) => {
    sending.onloadend = ended;
    sending.open("PUT", path);
    sending.send(file);
  });
  signal.removeEventListener("abort", stop);
  if (!sending.status) throw unreachable();
  return answerOf(path, sending.status, sending.getResponseHeader("Content-Type"), sending.responseText);
}

const unreachable = () => new Refusal("the server cannot be reached", null, 0);

async function request(path, options) {
  let response, text;
  try {
    response = await fetch(path, options);
    text = await response.text();
  } catch {
    throw unreachable();
  }
  return answerOf(path, response.status, response.headers.get("Content-Type"), text);
}

function answerOf(path, status, type, text) {
  if (status === 204) return null;
  // A proxy's own pages are not JSON.
  if (!type?.startsWith("application/json")) {
    throw new Refusal(`the server or its proxy answered with status ${status}`, null, 0);
  }
  const answer = parse(text);
  if (status < 400) return answer;
  if (status === 401 && path !== "session") session.dispatchEvent(new Event("signed-out"));
  throw new Refusal(answer.detail, answer.field, status, answer.faults);
}
