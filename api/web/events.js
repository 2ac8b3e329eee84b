// Follows the event stream. `EventSource` cannot send a token, so this reads it with `fetch`.
//
// Events only say when to look again; what is shown always comes from the state. So nothing is lost
// with a connection, and a new one starts from now.

import { authorization } from "./service.js";

/** The service sends a comment every 15 s. */
const SILENCE_MS = 40_000;
const RETRY_MS = 2000;

/** Calls `onNews(true)` when something arrives, and `onNews(false)` when it cannot connect. Returns how to stop. */
export function follow(onNews) {
  const stop = new AbortController();
  (async () => {
    while (!stop.signal.aborted) {
      const endedWell = await read(stop.signal, onNews).catch(() => false);
      if (!endedWell && !stop.signal.aborted) onNews(false);
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  })();
  return () => stop.abort();
}

async function read(stopped, onNews) {
  const silence = new AbortController();
  const watch = () => setTimeout(() => silence.abort(), SILENCE_MS);
  let timer = watch();
  try {
    const response = await fetch("v1/events", {
      headers: { ...authorization(), Accept: "text/event-stream" },
      cache: "no-store",
      signal: AbortSignal.any([stopped, silence.signal]),
    });
    if (!response.ok) return false;
    const reader = response.body.getReader();
    while (!(await reader.read()).done) {
      clearTimeout(timer);
      timer = watch();
      onNews(true);
    }
    return true;
  } finally {
    clearTimeout(timer);
  }
}
