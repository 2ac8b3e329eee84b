// The header's right end, and the bar below it: how fresh the view is, and who is signed in.

import { caller, mayRead } from "./caller.js";
import { el, update } from "./dom.js";
import { duration, sentence } from "./format.js";
import { badge, button, quiet } from "./parts.js";
import { freshness, togglePause } from "./refresh.js";
import { setToken } from "./token.js";

/** A view that was confirmed longer ago than this is not called live. */
const LIVE_MS = 4000;
/** A shorter wait for an answer is not shown, so that the status does not flicker. */
const LOADING_AFTER_MS = 1500;
const NAVIGATING_AFTER_MS = 300;
const WARN_AFTER_MS = 5000;

export function showStatus() {
  const now = performance.now();
  const waitedMs = now - (freshness.waitingSince ?? now);
  const ageMs = now - (freshness.confirmedAt ?? now);
  const isOldView = freshness.isNavigating && waitedMs > NAVIGATING_AFTER_MS;
  const state = isOldView ? "Loading" : stateOf(waitedMs, ageMs);

  document.querySelector("main").ariaBusy = isOldView ? "true" : null;
  update(document.querySelector("#status"), (mayRead() || state === "Loading") && controls(state, ageMs));
  update(document.querySelector("#warning"), warning(waitedMs));
}

function stateOf(waitedMs, ageMs) {
  if (freshness.error) return "Not updating";
  if (waitedMs > LOADING_AFTER_MS || freshness.confirmedAt === null) return "Loading";
  if (freshness.isPaused) return "Paused";
  return ageMs > LIVE_MS ? "Delayed" : "Live";
}

function controls(state, ageMs) {
  const signOut = () => setToken(null);
  return [
    ageMs > LIVE_MS && el("span.quiet", { "data-key": "age" }, `updated ${duration(ageMs / 1000)} ago`),
    el("span.feed", { role: "status", "data-key": "state", "data-state": state }, state),
    mayRead() && button(freshness.isPaused ? "Resume" : "Pause", togglePause),
    caller.name && [quiet(caller.name), badge(caller.role), button("Sign out", signOut)],
  ];
}

function warning(waitedMs) {
  const caution = freshness.confirmedAt !== null && " What is shown may be out of date.";
  if (freshness.error) return el("p", sentence(freshness.error.message), caution);
  if (waitedMs > WARN_AFTER_MS) return el("p", "Waiting for the service to answer.", caution);
  return null;
}
