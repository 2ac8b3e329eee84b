// Counts down the notice that an allocation has been given, between two answers of the service too.

import { el } from "./dom.js";

/** The service gives whole seconds. A deadline that moves by less than this is kept, so the count never jumps back. */
const TOLERANCE_MS = 2000;

/** By allocation id, in the time of `Date.now()`. */
const deadlines = new Map();

export function countdown(id, seconds) {
  const deadline = Date.now() + 1000 * seconds;
  const isKnown = Math.abs(deadline - deadlines.get(id)) < TOLERANCE_MS;
  if (!isKnown) deadlines.set(id, deadline);
  return el("span", { "data-deadline": deadlines.get(id) }, timeLeft(deadlines.get(id)));
}

export function tickCountdowns() {
  for (const element of document.querySelectorAll("[data-deadline]")) {
    element.firstChild.data = timeLeft(Number(element.dataset.deadline));
  }
  for (const [id, deadline] of deadlines) {
    if (deadline < Date.now()) deadlines.delete(id);
  }
}

function timeLeft(deadline) {
  const seconds = Math.ceil((deadline - Date.now()) / 1000);
  return `${Math.max(0, seconds)} s`;
}
