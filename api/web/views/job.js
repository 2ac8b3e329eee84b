// One job with its attempts and its output, or one array with its jobs.

import { cancelButton } from "../actions.js";
import { to, varied } from "../address.js";
import { containerSection, gpuCount, nodeLinks, placementFacts } from "../allocation.js";
import { mayControl } from "../caller.js";
import { el } from "../dom.js";
import { dateTime, memory, number, sentence } from "../format.js";
import { arrayCounts, elapsed, jobBadges, jobStateFilter, jobTable } from "../job.js";
import { logPane } from "../log.js";
import { badge, commaSeparated, empty, extent, facts, heading, link, pager, quiet, section, table } from "../parts.js";
import { get, nullIfGone, path } from "../service.js";
import { allocation } from "./allocations.js";

const JOB_ID = /^\d+(_\d+)?$/;
const PAGE_JOBS = 50;
const MAX_NODES_IN_ROW = 8;

export async function job(address) {
  // Links from release 0.1.0 have an allocation's id here.
  if (!JOB_ID.test(address.name)) return allocation(address);
  const job = await get(path`jobs/${address.name}`);
  const [arrayId, index] = job.id.split("_");
  const title = [
    el("nav.trail", el("a", { href: to("jobs") }, "Jobs"), index && link("job", arrayId, `Array ${arrayId}`)),
    heading(
      job.name,
      quiet(`${job.array ? "array" : "job"} ${job.id}`),
      jobBadges(job),
      el("div.end", cancelButton(job)),
    ),
  ];
  if (job.array) return [title, summary(job), await arraySection(job, address.query)];

  const placement = job.allocation && (await get(path`allocations/${job.allocation.id}/explain`).catch(nullIfGone));
  const shownAttempt = chosenAttempt(job, address.query.attempt);
  return [
    title,
    summary(job, placement),
    job.attempts.length > 0 && [section("Attempts", attemptTable(job, shownAttempt)), outputSection(job, shownAttempt)],
    placement && containerSection(placement),
  ];
}

/** The one that the address names, or else the latest. */
function chosenAttempt({ attempts }, text) {
  const named = Number.parseInt(text);
  return attempts[named] ? named : attempts.length - 1;
}

function summary(job, placement) {
  const { array, reason, after = [], exit_code } = job;
  const position = job.allocation?.position;
  const all = facts({
    [job.state === "queued" ? "Why it waits" : "Reason"]: reason && [
      position && el("b", `Position ${number(position)}. `),
      sentence(reason),
    ],
    Jobs: array && arrayCounts(array),
    Indices: array?.indices,
    "Exit code": exit_code !== null && String(exit_code),
    Command: job.command && el("code", job.command.map(quoted).join(" ")),
    Directory: job.directory,
    User: job.user,
    Queue: `${job.queue}, priority ${job.priority}`,
    After: commaSeparated(after.map((id) => link("job", id))),
    Retries: job.retries > 0 && `up to ${job.retries}`,
    Submitted: dateTime(job.submitted_ms),
    Ended: job.ended_ms && dateTime(job.ended_ms),
    GPUs: gpuCount(job),
    ...(placement && placementFacts(placement)),
  });
  return el("div.card", { "data-key": "summary" }, all);
}

/** As a shell would need the argument. */
function quoted(argument) {
  if (/^[\w@%+=:,./-]+$/.test(argument)) return argument;
  return `'${argument.replaceAll("'", "'\\''")}'`;
}

function attemptTable(job, shownAttempt) {
  const row = (attempt, index) => {
    // Without an attempt in its address, the view moves on to each new one.
    const isLatest = index === job.attempts.length - 1;
    const href = varied({ attempt: isLatest ? null : index });
    return [
      index,
      el("a.unbroken", { href, "aria-current": index === shownAttempt && "true" }, `Attempt ${index}`),
      el("span.unbroken", dateTime(attempt.started_ms)),
      el("span.unbroken", elapsed(attempt)),
      [nodeLinks(attempt.nodes, MAX_NODES_IN_ROW), " ", attempt.simulated && badge("simulated")],
      [outcomeBadge(attempt), " ", attempt.reason && sentence(attempt.reason), overuseNote(attempt)],
    ];
  };
  return table(["Attempt", "Started", "#Elapsed", "Nodes", "Outcome"], job.attempts.map(row));
}

function overuseNote({ overuse }) {
  if (!overuse) return null;
  const { node, gpu, used_mib, booked_mib } = overuse;
  return el(
    "div.trouble",
    `It used ${memory(used_mib)} of GPU ${gpu} on ${node}, and had booked ${memory(booked_mib)}.`,
  );
}

function outcomeBadge({ ended, exit_code }) {
  if (ended === null) return badge("running", "active");
  if (ended === "exited" && exit_code === 0) return badge("exited", "good");
  const isFailure = !["preempted", "cancelled"].includes(ended);
  return badge(ended.replaceAll("_", " "), isFailure ? "bad" : "warn");
}

function outputSection(job, attempt) {
  const content = mayControl(job.user)
    ? logPane(job, attempt)
    : empty("Only the job's user and admins may read its output.");
  return section("Output", content, quiet(`of attempt ${attempt}`));
}

async function arraySection({ id, array }, { state, cursor }) {
  const page = await get("jobs", { array: id, state, cursor, limit: PAGE_JOBS });
  const total = state ? array[state] : array.queued + array.running + array.succeeded + array.failed + array.cancelled;
  return section(
    "Jobs of the array",
    [page.items.length > 0 ? jobTable(page.items) : empty("No job matches."), pager(page.next)],
    extent(page.items.length, total ?? 0),
    el("div.filters.end", jobStateFilter()),
  );
}
