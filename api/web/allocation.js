// Shows allocations: as rows of a table, and one with the reasons for its placement.

import { releaseButton } from "./actions.js";
import { countdown } from "./countdown.js";
import { el } from "./dom.js";
import { coresAndMemory, counted, dateTime, duration, gpuList, memory, number, sentence } from "./format.js";
import { badge, commaSeparated, extent, facts, link, section, table } from "./parts.js";

const MAX_CONTAINERS = 1000;
const MAX_NODES_IN_ROW = 3;
const STATE_TONES = { granted: "good", queued: "plain", released: "plain" };

export function allocationBadges(allocation) {
  const { state } = allocation;
  return el("span.badges", badge(state, STATE_TONES[state] ?? "warn"), warningBadges(allocation));
}

/** What threatens an allocation, or is wasted by it. */
export function warningBadges({ id, notice_seconds, faults, idle_gpus }) {
  return [
    notice_seconds !== undefined && badge(["must leave in ", countdown(id, notice_seconds)], "warn"),
    faults && badge("at risk", "bad"),
    idle_gpus > 0 && badge(counted(idle_gpus, "idle GPU"), "warn"),
  ];
}

/** A link to an allocation's job, or else to the allocation itself. */
export const holderLink = ({ id, job, job_name }) =>
  job ? [link("job", job, job_name ?? job), " ", el("span.quiet.unbroken", `job ${job}`)] : link("allocation", id);

/** Of an allocation or a tenant. A grant that was stored without its ideal has only the bare cost. */
export const cost = ({ cost, versus_ideal }) => versus_ideal ?? number(cost);

export const isSlice = ({ gpu_fraction, gpu_memory_mib, mig }) => Boolean(gpu_fraction ?? gpu_memory_mib ?? mig);

/** Whole GPUs, or the part of one that each container asks for. */
export function gpuCount(allocation) {
  const { total_gpus, gpu_fraction, gpu_memory_mib, mig } = allocation;
  if (!isSlice(allocation)) return number(total_gpus);
  const slice = gpu_fraction ?? mig ?? memory(gpu_memory_mib);
  return total_gpus === 1 ? `${slice}` : `${number(total_gpus)} × ${slice}`;
}

/** The GPUs, and below them the cores and memory of each container. */
export function resources(allocation) {
  const amounts = coresAndMemory(allocation.cpus, allocation.host_memory_mib);
  return [gpuCount(allocation), amounts !== "" && el("div.quiet.unbroken", amounts)];
}

export function allocationTable(allocations) {
  const row = (allocation) => [
    allocation.id,
    holderLink(allocation),
    allocationBadges(allocation),
    allocation.user,
    allocation.queue,
    resources(allocation),
    whereOrWhy(allocation),
    releaseButton(allocation),
  ];
  return table(["Allocation", "State", "User", "Queue", "#GPUs", "Details", ""], allocations.map(row));
}

/** Where an allocation runs or why it waits, and what is wrong with it. */
export function whereOrWhy(allocation, reason = allocation.reason) {
  const { containers, faults = [] } = allocation;
  return [
    containers.length > 0 && el("div", whereabouts(containers)),
    reason && el("div", why(allocation, reason)),
    faults.length > 0 && el("div.trouble", sentence(faults[0])),
  ];
}

const why = ({ position }, reason) => [position && el("b", `Position ${number(position)}. `), sentence(reason)];

function whereabouts(containers) {
  const [{ node, gpus }] = containers;
  if (containers.length === 1) return [link("node", node), gpus.length > 0 && ` GPU ${gpuList(gpus)}`];
  return nodeLinks(nodesOf(containers), MAX_NODES_IN_ROW);
}

export const nodesOf = (containers) => [...new Set(containers.map((container) => container.node))];

export function nodeLinks(names, limit) {
  const links = names.slice(0, limit).map((name) => link("node", name));
  return [commaSeparated(links), names.length > limit && ` and ${number(names.length - limit)} more`];
}

/** The facts of an allocation that its job does not repeat. */
export function placementFacts(allocation) {
  const { runner_up: rival, expected_start_ms } = allocation;
  const proof = allocation.optimal ? "proven best of what was free" : "not proven best of what was free";
  const rivalGpus = rival?.gpus ? ` GPU ${gpuList(rival.gpus)}` : "";
  return {
    "Expected start": expected_start_ms && dateTime(expected_start_ms),
    Faults: allocation.faults?.map((fault) => el("div.trouble", sentence(fault))),
    GPUs: gpuCount(allocation),
    "Per container": coresAndMemory(allocation.cpus, allocation.host_memory_mib),
    "GPU utilization": utilization(allocation),
    "Time limit": allocation.max_run_seconds && duration(allocation.max_run_seconds),
    "Link cost": allocation.cost !== null && `${cost(allocation)}, ${proof}`,
    Bottleneck: allocation.limited_by,
    "Why there": allocation.explanation && sentence(allocation.explanation),
    "Runner-up": rival && `${rival.place}${rivalGpus} (${cost(rival)}): ${rival.lost_because}`,
  };
}

function utilization({ utilization_percent, idle_seconds, idle_gpus, total_gpus }) {
  if (utilization_percent === undefined) return null;
  const idleTime = idle_gpus > 0 && idle_gpus >= total_gpus ? `, idle for ${duration(idle_seconds)}` : "";
  return `${utilization_percent}%${idleTime}`;
}

/** For a reply of `explain`, or of a dry run. */
export function allocationFacts(allocation) {
  const { state, reason, job, granted_ms } = allocation;
  const all = facts({
    Job: job && holderLink(allocation),
    [state === "queued" ? "Why it waits" : "Reason"]: reason && why(allocation, reason),
    User: allocation.user,
    Queue: `${allocation.queue}, priority ${allocation.priority}`,
    // A dry run has no id, and has been granted nothing.
    Granted: allocation.id && granted_ms && dateTime(granted_ms),
    ...placementFacts(allocation),
  });
  return el("div.card", all);
}

export function containerSection({ containers, pods }) {
  if (containers.length === 0) return null;
  const hasNics = containers.some(({ nics }) => nics);
  const titles = ["Node", "GPUs"];
  if (hasNics) titles.push("NICs");
  if (pods) titles.push("Pod");

  const row = ({ node, gpus, nics = [], simulated, mig_uuid }, index) => {
    const cells = [
      [link("node", node), " ", simulated && badge("simulated")],
      [gpuList(gpus), mig_uuid && el("div.quiet", mig_uuid)],
    ];
    if (hasNics) cells.push(nics.join(", "));
    if (pods) cells.push(pods[index]?.name);
    return [index, ...cells];
  };
  const rows = containers.slice(0, MAX_CONTAINERS).map(row);
  return section("Containers", table(titles, rows), extent(rows.length, containers.length));
}
