// Calls the service with the visitor's token, which lasts as long as the tab.

const TOKEN_KEY = "tightknit-token";
/** A little over the time after which the service itself gives up. */
const DEADLINE_MS = 35_000;

/** A refusal by the service, or with status 0 no answer from it. */
export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** The visitor's `name` and `role`, as `identify` last found them. */
export const caller = { name: null, role: null };

export async function identify() {
  Object.assign(caller, await get("caller"));
}

export const mayRead = () => ["reader", "user", "admin"].includes(caller.role);

export function setToken(token) {
  if (token) sessionStorage.setItem(TOKEN_KEY, token);
  else sessionStorage.removeItem(TOKEN_KEY);
  Object.assign(caller, { name: null, role: null });
}

export function authorization() {
  const token = sessionStorage.getItem(TOKEN_KEY);
  return token ? { Authorization: `Bearer ${token}` } : {};
}

/** A tag for templates that keeps each value within its own part of the path. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** `?a=1&b=2`, without the fields that are empty. */
export function search(fields) {
  const given = Object.entries(fields).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const get = (route, query = {}) => call("GET", route + search(query));

export async function call(method, route, body) {
  let response, text;
  try {
    // Relative, so that the page also works under a proxy's prefix.
    response = await fetch(`v1/${route}`, {
      method,
      headers: authorization(),
      body: JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.timeout(DEADLINE_MS),
    });
    text = await response.text();
  } catch {
    throw new Problem(0, "the service does not answer; check that it runs and can be reached");
  }
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const reply = isJson ? JSON.parse(text) : null;
  if (response.ok) return reply;
  throw new Problem(response.status, reply?.detail ?? `the reply was HTTP ${response.status}`);
}
