// Shows jobs and arrays as rows of a table.

import { cancelButton } from "./actions.js";
import { nodeLinks, resources, warningBadges, whereOrWhy } from "./allocation.js";
import { el } from "./dom.js";
import { choiceFilter } from "./filters.js";
import { capitalized, dateTime, duration, number, sentence } from "./format.js";
import { badge, commaSeparated, link, table } from "./parts.js";
import { serviceNow } from "./service.js";

const JOB_STATES = ["queued", "running", "succeeded", "failed", "cancelled"];
const STATE_TONES = { running: "active", succeeded: "good", failed: "bad" };
const MAX_NODES_IN_ROW = 3;

export function jobBadges({ state, allocation }) {
  return el("span.badges", badge(state, STATE_TONES[state]), allocation && warningBadges(allocation));
}

/** Such as "3 running, 17 queued". */
export function arrayCounts(array) {
  const present = JOB_STATES.filter((state) => array[state] > 0);
  const count = (state) =>
    el("span.unbroken", { class: state === "failed" && "trouble" }, `${number(array[state])} ${state}`);
  return commaSeparated(present.map(count));
}

/** Of a job or an attempt. For a job, it includes the waits between its attempts. */
export function elapsed({ started_ms, ended_ms = serviceNow() }) {
  if (started_ms === undefined) return null;
  return duration((ended_ms - started_ms) / 1000);
}

export function jobTable(jobs) {
  const row = (job) => [
    job.id,
    [
      link("job", job.id, job.name),
      el("div.quiet", job.array ? `array ${job.id} [${job.array.indices}]` : `job ${job.id}`),
    ],
    jobBadges(job),
    job.user,
    job.queue,
    resources(job.allocation ?? job),
    el("span.unbroken", dateTime(job.submitted_ms)),
    job.started_ms && el("span.unbroken", elapsed(job)),
    details(job),
    cancelButton(job),
  ];
  const titles = ["Job", "State", "User", "Queue", "#GPUs", "Submitted", "#Elapsed", "Details", ""];
  return table(titles, jobs.map(row));
}

function details({ array, allocation, reason, attempts }) {
  const lastAttempt = attempts.at(-1);
  return [
    array && el("div", arrayCounts(array)),
    allocation && whereOrWhy(allocation, reason),
    !allocation && reason && el("div", sentence(reason)),
    !allocation && !reason && lastAttempt && el("div", nodeLinks(lastAttempt.nodes, MAX_NODES_IN_ROW)),
    attempts.length > 1 && el("div.quiet", `${number(attempts.length)} attempts`),
  ];
}

export function jobStateFilter() {
  const options = JOB_STATES.map((state) => [state, capitalized(state)]);
  return choiceFilter("State", "state", [["", "All"], ...options]);
}
