// Shows the output of a job's attempt as it grows.

import { el, update } from "./dom.js";
import { number } from "./format.js";
import { LogReader, MAX_KEPT_CHARS } from "./log-reader.js";
import { empty, failure } from "./parts.js";

const PAINT_EVERY_MS = 200;
const SLOW_READ_MS = 2000;
/** The escape sequences with which programs colour their output and move the cursor. */
const TERMINAL_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

let reader = null;
let paintTimer = null;

/** Also reads on in the background, so call it for as long as the log is shown. */
export function logPane(job, attemptNumber) {
  if (reader?.job !== job.id || reader.attempt !== attemptNumber) {
    closeLog();
    reader = new LogReader(job.id, attemptNumber);
  }
  reader.read(job.attempts[attemptNumber], paintSoon);
  return el("div", { id: "log", "data-key": `${job.id} ${attemptNumber}` }, content());
}

export function closeLog() {
  reader?.stop();
  reader = null;
}

function paintSoon() {
  paintTimer ??= setTimeout(paint, PAINT_EVERY_MS);
}

function paint() {
  paintTimer = null;
  const pane = document.querySelector("#log");
  if (reader && pane?.dataset.key === `${reader.job} ${reader.attempt}`) update(pane, content());
}

function content() {
  const text = readable(reader.text);
  const output = el("div.log", { role: "log", tabindex: 0, "aria-live": "off", "data-key": "text" }, el("pre", text));
  const truncation = [
    ` Only the last ${number(MAX_KEPT_CHARS)} characters are shown; `,
    el("code", "tightknit logs"),
    " prints all.",
  ];
  return [
    text
      ? output
      : reader.hasCaughtUp && empty(reader.isComplete ? "It wrote nothing." : "It has written nothing yet."),
    reader.error ? failure(reader.error) : el("p.quiet", progress(), reader.isTruncated && truncation),
  ];
}

function progress() {
  if (reader.isComplete) return "The attempt has ended.";
  const isSlow = reader.readingSince !== null && performance.now() - reader.readingSince > SLOW_READ_MS;
  return isSlow || !reader.hasCaughtUp ? "Reading from the nodes…" : "New output is added as it comes.";
}

/** As a terminal would leave it: a progress bar that redraws its line shows only its last state. */
function readable(text) {
  const lastDrawn = (line) => line.split("\r").findLast(Boolean) ?? "";
  return text.replace(TERMINAL_CODES, "").split("\n").map(lastDrawn).join("\n");
}
