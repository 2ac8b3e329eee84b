// Calls the service with the visitor's token.

import { setToken, token } from "./token.js";

/** A little over the time after which the service itself gives up. */
const DEADLINE_MS = 35_000;
/** The `Date` header has only whole seconds, so a smaller difference between the clocks is ignored. */
const MIN_CLOCK_SKEW_MS = 3000;

export const REVOKED = "This token was revoked. Ask an operator for a new one.";
const TOKEN_NEEDED = "The service now asks for a token.";

let clockSkewMs = 0;

/** The time by the service's clock, which is the one that its replies use. */
export const serviceNow = () => Date.now() + clockSkewMs;

/** A refusal by the service, or with status 0 no answer from it. */
export class Problem extends Error {
  constructor(status, detail, code = null) {
    super(detail);
    this.status = status;
    this.code = code;
  }
}

export const noAnswer = () => new Problem(0, "the service does not answer");

/** A tag for templates that keeps each value within its own part of the path. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** `?a=1&b=2`, without the fields that are empty. */
export function search(fields) {
  const given = Object.entries(fields).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const get = (route, query = {}) => call("GET", route + search(query));

/** For `catch`: gives null for something that has been removed since it was listed. */
export function nullIfGone(error) {
  if (error.status === 404) return null;
  throw error;
}

/** Resolves to the reply's JSON, or to null if it has none. */
export async function call(method, route, body, options) {
  return readJson(await send(method, route, body, options));
}

/** Resolves to a successful response whose body is still unread. Throws a `Problem` otherwise. */
export async function send(method, route, body, { signal, bearer = token() } = {}) {
  const request = {
    method,
    headers: bearer ? { Authorization: `Bearer ${bearer}` } : {},
    body: JSON.stringify(body),
    cache: "no-store",
    signal: signal ?? AbortSignal.timeout(DEADLINE_MS),
  };
  let response;
  try {
    // The URL is relative, so that the page also works under a proxy's prefix.
    response = await fetch(`v1/${route}`, request);
  } catch {
    throw noAnswer();
  }
  noteClock(response);
  if (response.ok) return response;

  if (response.status === 401 && bearer === token()) setToken(null, bearer ? REVOKED : TOKEN_NEEDED);
  const problem = await readJson(response);
  throw new Problem(response.status, problem?.detail ?? `the reply was HTTP ${response.status}`, problem?.code);
}

async function readJson(response) {
  const isJson = response.headers.get("Content-Type")?.includes("json");
  try {
    const text = await response.text();
    return isJson ? JSON.parse(text) : null;
  } catch {
    throw noAnswer();
  }
}

function noteClock(response) {
  const skewMs = Date.parse(response.headers.get("Date")) - Date.now();
  clockSkewMs = Math.abs(skewMs) >= MIN_CLOCK_SKEW_MS ? skewMs : 0;
}
