// Allocations as tables, and one with the grounds for its placement. The page calls them jobs.

import { releaseButton } from "./actions.js";
import { el } from "./dom.js";
import { badge, counted, extent, facts, gpuList, link, number, section, sentence, table } from "./parts.js";

const MAX_CONTAINERS = 100;

export function stateBadge({ state, notice_seconds, faults }) {
  if (notice_seconds !== undefined) return badge(`notice, ${notice_seconds} s`, "warn");
  if (faults && state === "granted") return badge("granted, faulty", "bad");
  const tones = { granted: "good", queued: "plain", released: "plain" };
  return badge(state === "queued" ? "waiting" : state, tones[state] ?? "warn");
}

/** Of a job or a tenant. A grant that was stored without its ideal has only the bare cost. */
export const cost = ({ cost, versus_ideal }) => versus_ideal ?? number(cost);

/** Whole GPUs, or the part of one that each container asks for. */
export function gpuCount({ total_gpus, gpu_fraction, gpu_memory_mib, mig }) {
  const slice = gpu_fraction ?? mig ?? (gpu_memory_mib && `${number(gpu_memory_mib)} MiB`);
  if (!slice) return number(total_gpus);
  return total_gpus === 1 ? `${slice}` : `${number(total_gpus)} × ${slice}`;
}

/** Such as "4 cores, 8,192 MiB". Either may be undefined. */
export const amounts = (cpus, mib) =>
  [cpus && counted(cpus, "core"), mib && `${number(mib)} MiB`].filter(Boolean).join(", ");

export function jobTable(jobs) {
  const row = (job) => [
    job.id,
    link("job", job.id),
    stateBadge(job),
    job.user,
    job.queue,
    gpuCount(job),
    [job.containers.length > 0 && el("div", whereabouts(job)), job.reason && el("div", why(job))],
    releaseButton(job),
  ];
  return table(["Job", "State", "User", "Queue", "#GPUs", "Where it runs, or why it waits", ""], jobs.map(row));
}

const why = ({ position, reason }) => [position && el("b", `No. ${number(position)} in line. `), sentence(reason)];

function whereabouts({ containers, place }) {
  const [{ node, gpus }] = containers;
  if (containers.length === 1) return [link("node", node), gpus.length > 0 && ` GPU ${gpuList(gpus)}`];
  return [counted(containers.length, "container"), place && ` in ${place}`];
}

const victim = ({ id, queue, user, total_gpus }) =>
  el("div", link("job", id), `: ${counted(total_gpus, "GPU")} in queue ${queue}`, user && `, of ${user}`);

/** Of a reply of `explain` or a dry run. */
export function account(job) {
  const { containers, runner_up: rival } = job;
  const proof = `${job.optimal ? "proven" : "not proven"} best of what was free`;
  const hasNics = containers.some(({ nics }) => nics);
  const rivalGpus = rival?.gpus ? ` GPU ${gpuList(rival.gpus)}` : "";
  const rows = containers
    .slice(0, MAX_CONTAINERS)
    .map(({ node, gpus, nics = [], simulated, mig_uuid }, index) => [
      index,
      [link("node", node), " ", simulated && badge("simulated")],
      [gpuList(gpus), mig_uuid && el("div.quiet", mig_uuid)],
      ...(hasNics ? [nics.join(", ")] : []),
      ...(job.pods ? [job.pods[index]?.name] : []),
    ]);
  const grounds = facts({
    [job.state === "queued" ? "Why it waits" : "Note"]: job.reason && why(job),
    "Would preempt": job.would_preempt?.victims.map(victim),
    Faults: job.faults?.map((fault) => el("div", fault)),
    GPUs: gpuCount(job),
    "Each container": amounts(job.cpus, job.host_memory_mib),
    User: job.user,
    Queue: `${job.queue}, priority ${job.priority}`,
    Cost: job.cost !== null && `${cost(job)}, ${proof}`,
    Limit: job.limited_by,
    "Why there": job.explanation && sentence(job.explanation),
    "Runner-up": rival && `${rival.place}${rivalGpus} (${cost(rival)}): ${rival.lost_because}`,
  });
  return [
    el("div.card", grounds),
    rows.length > 0 &&
      section(
        "Containers",
        table(["Node", "GPUs", ...(hasNics ? ["NICs"] : []), ...(job.pods ? ["Pod"] : [])], rows),
        extent(rows.length, containers.length),
      ),
  ];
}
