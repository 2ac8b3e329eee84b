// The queues against their shares, and why each job waits.

import { to } from "../address.js";
import { amounts, jobTable } from "../allocation.js";
import { el } from "../dom.js";
import { badge, counted, empty, extent, heading, number, pager, section, simulatedBadge, table } from "../parts.js";
import { get } from "../service.js";

const PAGE_JOBS = 50;

/** The names of the queues that take jobs. */
export function leaves({ items }) {
  const parents = new Set(items.map((queue) => queue.parent));
  return items.map((queue) => queue.name).filter((name) => !parents.has(name));
}

export async function queues({ query: { cursor } }) {
  const [list, waiting, { total }] = await Promise.all([
    get("queues"),
    get("allocations", { waiting: true, cursor, limit: PAGE_JOBS }),
    get("overview", { limit: 1 }),
  ]);
  const preemption =
    list.grace_seconds === null ? "no preemption" : `preemption after ${list.grace_seconds} s of notice`;
  const count = list.items.reduce((all, queue) => all + (queue.parent ? 0 : queue.waiting), 0);
  const inLine = waiting.items.toSorted((a, b) => a.position - b.position);
  return [
    heading(
      "Queues",
      el("span.quiet", `sharing ${counted(list.gpus, "GPU")}, with ${preemption}`),
      simulatedBadge(total),
    ),
    queueTable(list),
    el(
      "p.key",
      ["held", "guaranteed", "maximum"].map((part) => el("span", el("i", { class: part }), part)),
    ),
    section(
      "Waiting jobs",
      [inLine.length ? jobTable(inLine) : empty("No job waits."), pager(waiting.next)],
      count > 0 && extent(inLine.length, count, waiting.next && ", oldest first"),
    ),
  ];
}

function queueTable(list) {
  const [depths, takesJobs] = [new Map(), new Set(leaves(list))];
  const row = (queue) => {
    const { name, held, guaranteed, maximum, waiting } = queue;
    depths.set(name, (depths.get(queue.parent) ?? -1) + 1);
    const title = takesJobs.has(name) ? el("a.name", { href: to("jobs", null, { queue: name }) }, name) : el("b", name);
    const part = (kind) => el("i", { class: kind, style: `width: ${Math.min(100, (100 * queue[kind]) / list.gpus)}%` });
    return [
      name,
      el("span", { style: `margin-left: ${depths.get(name)}em` }, title),
      list.gpus > 0 && el("div.share", ["maximum", "held", "guaranteed"].map(part)),
      ...[held, guaranteed, maximum].map(number),
      waiting ? `${counted(waiting, "job")}, ${counted(queue.waiting_gpus, "GPU")}` : el("span.quiet", "none"),
      el("span.badges", standing(queue)),
    ];
  };
  return table(
    ["Queue", "Share of the cluster", "#Held", "#Guaranteed", "#Maximum", "Waiting", "Standing"],
    list.items.map((queue) => row({ ...queue, held: queue.held_gpus ?? queue.held })),
  );
}

const standing = ({ held, guaranteed, claimable, maximum, user_limit, preemptible, ...optional }) => [
  held > guaranteed ? badge(`borrows ${number(held - guaranteed)}`, "warn") : badge("within its guarantee", "good"),
  held > 0 && held >= maximum && badge("at its maximum", "bad"),
  user_limit !== null && badge(`${number(user_limit)} a user`),
  !preemptible && badge("never preempted"),
  claimable > guaranteed && badge(`can claim up to ${number(claimable)}`),
  ...optionalLimits(optional),
  ...amountBadges(optional),
];

function amountBadges({ held_cpus, held_host_memory_mib, cpus_per_gpu, host_memory_mib_per_gpu }) {
  const [held, perGpu] = [amounts(held_cpus, held_host_memory_mib), amounts(cpus_per_gpu, host_memory_mib_per_gpu)];
  return [held !== "" && badge(`holds ${held}`), perGpu !== "" && badge(`${perGpu} for each GPU`)];
}

/** Badges for the fields that a queue has only where they are set. */
const optionalLimits = ({ model_limits = [], max_run_seconds, max_priority, recent_gpu_seconds }) => [
  ...model_limits.map(({ model, held, maximum }) => badge(`${number(held)} of ${number(maximum)} ${model}`)),
  max_run_seconds !== undefined && badge(`runs up to ${number(max_run_seconds)} s`),
  max_priority !== undefined && badge(`priority up to ${max_priority}`),
  recent_gpu_seconds !== undefined && badge(`${number(Math.round(recent_gpu_seconds / 3600))} GPU-hours lately`),
];
