// Keeps the shown view up to date, and records how fresh it is.
//
// Each round asks for the id of the latest event, which is cheap, and draws the view again if that
// has changed. An event stream would tell a frozen service from a quiet one much later, and each
// tab's stream would hold one of the six connections that a browser allows for a host.

import { identify, mayRead } from "./caller.js";
import { Problem, get } from "./service.js";

const MIN_PAUSE_MS = 1000;
const MAX_PAUSE_MS = 10_000;
/** The pause after a round is this many times as long as the round, so a slow service is asked less. */
const PAUSE_FACTOR = 3;
/** A token's role and queues can change without an event. */
const IDENTIFY_EVERY_MS = 10_000;

/** Times are those of `performance.now()`. */
export const freshness = {
  isPaused: false,
  /** When the shown view was last known to be current; null before the first. */
  confirmedAt: null,
  /** Since when an answer is awaited; null if none is. */
  waitingSince: null,
  /** Whether the address has changed, and the old view is still shown. */
  isNavigating: false,
  /** Why the last round failed; null if it did not. */
  error: null,
};

let page = null;
let latestRound = 0;
let timer = null;
let identifiedAt = 0;
let lastDraw = null;

/**
 * `isDue(ageMs, hasNews)` says whether the shown view must be drawn again. `draw()` resolves to a
 * function that shows the result, and `onChange()` is called when `freshness` has changed.
 */
export function startRefreshing({ isDue, draw, onChange }) {
  page = { isDue, draw, onChange };
  document.addEventListener("visibilitychange", resume);
  refreshNow();
}

export function refreshNow({ isNavigating = false } = {}) {
  lastDraw = null;
  if (isNavigating) freshness.isNavigating = true;
  runRound();
}

export function togglePause() {
  freshness.isPaused = !freshness.isPaused;
  resume();
  page.onChange();
}

function resume() {
  if (!freshness.isPaused && !document.hidden) runRound();
}

async function runRound() {
  clearTimeout(timer);
  const round = ++latestRound;
  const start = performance.now();
  freshness.waitingSince ??= start;
  try {
    const show = await fetchChanges(start);
    if (round !== latestRound) return;
    show();
    freshness.confirmedAt = start;
    freshness.isNavigating = false;
    freshness.error = null;
  } catch (error) {
    if (round !== latestRound) return;
    if (!(error instanceof Problem)) reportError(error);
    freshness.error = error;
  }
  freshness.waitingSince = null;
  page.onChange();

  const pauseMs = Math.max(MIN_PAUSE_MS, PAUSE_FACTOR * (performance.now() - start));
  timer = setTimeout(resume, mayRead() ? Math.min(pauseMs, MAX_PAUSE_MS) : MAX_PAUSE_MS);
}

/** Resolves to a function that shows what has changed. */
async function fetchChanges(start) {
  if (!mayRead() || start - identifiedAt > IDENTIFY_EVERY_MS) {
    await identify();
    identifiedAt = start;
  }
  const eventId = mayRead() ? (await get("events")).next : null;
  const isDue = !lastDraw || page.isDue(start - lastDraw.start, eventId !== lastDraw.eventId);
  if (!isDue) return () => {};
  const show = await page.draw();
  return () => {
    show();
    lastDraw = { start, eventId };
  };
}
