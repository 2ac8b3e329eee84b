// The queues against their shares, and the waiting allocations in the order in which they are served.

import { to } from "../address.js";
import { allocationTable } from "../allocation.js";
import { el } from "../dom.js";
import { coresAndMemory, counted, duration, number } from "../format.js";
import { badge, empty, extent, heading, pager, quiet, section, simulatedBadge, table } from "../parts.js";
import { leafQueues } from "../queue-tree.js";
import { get } from "../service.js";

const PAGE_ALLOCATIONS = 50;

export async function queues({ query: { cursor } }) {
  const [list, waiting, { total }] = await Promise.all([
    get("queues"),
    get("allocations", { by_position: true, cursor, limit: PAGE_ALLOCATIONS }),
    get("overview", { limit: 1 }),
  ]);
  const preemption =
    list.grace_seconds === null ? "no preemption" : `preemption after ${list.grace_seconds} s of notice`;
  const topQueues = list.items.filter((queue) => !queue.parent);
  const waitingCount = topQueues.reduce((sum, queue) => sum + queue.waiting, 0);
  const legend = ["held", "guaranteed", "maximum"].map((part) => el("span", el("i", { class: part }), part));
  return [
    heading("Queues", quiet(`sharing ${counted(list.gpus, "GPU")}, with ${preemption}`), simulatedBadge(total)),
    queueTable(list),
    el("p.key", legend),
    section(
      "Waiting",
      [waiting.items.length > 0 ? allocationTable(waiting.items) : empty("Nothing waits."), pager(waiting.next)],
      waitingCount > 0 && el("span", extent(waiting.items.length, waitingCount, "allocation"), quiet(", by position")),
    ),
  ];
}

function queueTable(list) {
  const depths = new Map();
  for (const { name, parent } of list.items) depths.set(name, parent ? depths.get(parent) + 1 : 0);
  const leaves = new Set(leafQueues(list));

  const row = (listed) => {
    const queue = { ...listed, held: listed.held_gpus ?? listed.held };
    const { name, waiting } = queue;
    const title = leaves.has(name)
      ? el("a.name", { href: to("allocations", null, { queue: name }) }, name)
      : el("b", name);
    return [
      name,
      el("span", { style: `margin-left: ${depths.get(name)}em` }, title),
      list.gpus > 0 && shareBar(queue, list.gpus),
      number(queue.held),
      number(queue.guaranteed),
      number(queue.maximum),
      waiting
        ? el("span.unbroken", `${counted(waiting, "job")}, ${counted(queue.waiting_gpus, "GPU")}`)
        : quiet("none"),
      el("span.badges", useBadges(queue), limitBadges(queue)),
    ];
  };
  const titles = ["Queue", "Share", "#Held", "#Guaranteed", "#Maximum", "Waiting", "Use and limits"];
  return table(titles, list.items.map(row));
}

function shareBar(queue, clusterGpus) {
  const part = (kind) => {
    const percent = Math.min(100, (100 * queue[kind]) / clusterGpus);
    return el("i", { class: kind, style: `width: ${percent}%` });
  };
  return el("div.share", ["maximum", "held", "guaranteed"].map(part));
}

function useBadges({ held, guaranteed, maximum, held_cpus, held_host_memory_mib, recent_gpu_seconds }) {
  const amounts = coresAndMemory(held_cpus, held_host_memory_mib);
  return [
    held > guaranteed ? badge(`borrows ${number(held - guaranteed)}`, "warn") : badge("within its guarantee", "good"),
    held > 0 && held >= maximum && badge("at its maximum", "bad"),
    amounts !== "" && badge(`holds ${amounts}`),
    recent_gpu_seconds !== undefined &&
      badge(`recent usage ${number(Math.round(recent_gpu_seconds / 3600))} GPU-hours`),
  ];
}

function limitBadges(queue) {
  const {
    guaranteed,
    claimable,
    user_limit,
    model_limits = [],
    max_run_seconds,
    max_idle_seconds,
    max_priority,
  } = queue;
  const defaults = coresAndMemory(queue.cpus_per_gpu, queue.host_memory_mib_per_gpu);
  return [
    user_limit !== null && badge(`${counted(user_limit, "GPU")} per user`),
    !queue.preemptible && badge("never preempted"),
    queue.stop_overuse && badge("stops overuse of GPU memory"),
    claimable > guaranteed && badge(`can claim up to ${number(claimable)}`),
    model_limits.map(({ model, held, maximum }) => badge(`${number(held)} of ${number(maximum)} ${model}`)),
    max_run_seconds !== undefined && badge(`time limit ${duration(max_run_seconds)}`),
    max_idle_seconds !== undefined && badge(`idle limit ${duration(max_idle_seconds)}`),
    max_priority !== undefined && badge(`priority up to ${max_priority}`),
    defaults !== "" && badge(`${defaults} per GPU`),
  ];
}
