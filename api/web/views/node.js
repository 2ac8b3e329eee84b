// One node: its links, who holds each GPU, and what is wrong with it.

import { cordonButton, releaseButton } from "../actions.js";
import { allocationBadges, cost, gpuCount, holderLink, isSlice } from "../allocation.js";
import { el } from "../dom.js";
import { findingSection } from "../findings.js";
import { coresAndMemory, gpuList, memory, number } from "../format.js";
import { holderTone, marksOf } from "../node-marks.js";
import { badge, commaSeparated, empty, extent, facts, heading, quiet, section, table, trail } from "../parts.js";
import { picture } from "../picture.js";
import { get, nullIfGone, path } from "../service.js";
import { speedSection } from "../speeds.js";

/** Each takes a request, and a node with slices can have very many. */
const MAX_ALLOCATIONS = 128;
const OWNERS = { kubelet: "its kubelet", node_manager: "its NodeManager" };

export async function node({ name }) {
  const node = await get(path`nodes/${name}`);
  const [inspection, topology, allocations] = await Promise.all([
    get(path`nodes/${name}/inspection`),
    get(path`nodes/${name}/topology`),
    allocationsOn(node),
  ]);
  const faults = faultsOf(node, topology);
  const owner = OWNERS[node.owner];
  const allocationCount = Object.keys(node.allocations).length;
  return [
    trail(node.domains.toReversed()),
    heading(node.name, badges(node), node.note && quiet(node.note), el("div.end", cordonButton(node))),
    node.agent === "silent" &&
      el(
        "p.failure",
        "The node's agent does not report. The node takes no jobs, and what its GPUs do now is not known.",
      ),
    picture(inspection.svg, marksOf(node, topology, allocations, faults)),
    faults.length > 0 && section("Faulty GPUs", faultTable(faults, node, allocations)),
    owner && section("Tenants", tenantTable(node.tenants), quiet(`${owner} hands out this node's GPUs`)),
    (!owner || allocationCount > 0) &&
      section("Allocations", allocationTable(allocations), extent(allocations.length, allocationCount)),
    node.mig_instances && section("MIG instances", migTable(node, allocations)),
    speedSection(node),
    findingSection(inspection.findings),
    section("Details", el("div.card", details(node))),
  ];
}

/** Each also gets the `gpus` that it has on this node. */
async function allocationsOn(node) {
  const explained = async ([id, gpus]) => {
    const allocation = await get(path`allocations/${id}/explain`).catch(nullIfGone);
    return allocation && { ...allocation, gpus };
  };
  const entries = Object.entries(node.allocations).slice(0, MAX_ALLOCATIONS);
  const allocations = await Promise.all(entries.map(explained));
  return allocations.filter(Boolean);
}

/** The faults that the agent reports, and the GPUs that the topology has as lost. */
function faultsOf(node, topology) {
  const isUnreported = ({ index }) => !node.faults.some((fault) => fault.gpu === index);
  const lost = topology.gpus.filter((gpu) => gpu.withheld === "lost").filter(isUnreported);
  return [...node.faults, ...lost.map(({ index }) => ({ gpu: index, reason: "The driver has lost it" }))];
}

function badges(node) {
  const isSilent = node.agent === "silent";
  const takesJobs = node.state === "open" && !isSilent && !node.unconfirmed;
  return [
    takesJobs && badge("open", "good"),
    isSilent && badge("silent", "bad"),
    node.state !== "open" && badge(node.state, "warn"),
    node.unconfirmed && badge("unconfirmed", "warn"),
    node.slow && badge("slow", "bad"),
    node.measured?.uplink?.slow && badge("slow uplink", "warn"),
    node.simulated && badge("simulated", "warn"),
    OWNERS[node.owner] && badge(`owned by ${OWNERS[node.owner]}`),
  ];
}

const colourKey = (holder) => holder.gpus.length > 0 && el("i.swatch", { "data-tone": holderTone(holder.gpus) });
const byFirstGpu = (holders) => holders.toSorted((a, b) => (a.gpus[0] ?? -1) - (b.gpus[0] ?? -1));

function faultTable(faults, node, allocations) {
  const row = ({ gpu, reason }) => {
    const hasGpu = (holder) => holder.gpus.includes(gpu);
    const links = allocations.filter(hasGpu).map(holderLink);
    const tenants = node.tenants.filter(hasGpu).map((tenant) => tenant.name);
    return [gpu, `GPU${gpu}`, reason, commaSeparated([...links, ...tenants])];
  };
  return table(["GPU", "Fault", "Held by"], faults.map(row));
}

function allocationTable(allocations) {
  if (allocations.length === 0) return empty("Nothing is allocated on this node.");
  const row = (allocation) => {
    const amounts = coresAndMemory(allocation.cpus, allocation.host_memory_mib);
    return [
      allocation.id,
      [colourKey(allocation), holderLink(allocation)],
      [
        allocation.gpus.length > 0 ? `GPU ${gpuList(allocation.gpus)}` : "No GPU",
        isSlice(allocation) && quiet(` (slice ${gpuCount(allocation)})`),
        amounts !== "" && el("div.quiet", amounts),
      ],
      allocationBadges(allocation),
      allocation.user,
      allocation.queue,
      allocation.utilization_percent !== undefined && `${allocation.utilization_percent}%`,
      allocation.cost !== null && [cost(allocation), allocation.limited_by && el("div.quiet", allocation.limited_by)],
      releaseButton(allocation),
    ];
  };
  const titles = ["Allocation", "Holds here", "State", "User", "Queue", "#Utilization", "Link cost", ""];
  return table(titles, byFirstGpu(allocations).map(row));
}

function migTable(node, allocations) {
  const takesJobs = node.state === "open" && node.agent !== "silent" && !node.unconfirmed;
  const use = ({ allocation: id, fault, busy, held_back }) => {
    if (id) return holderLink(allocations.find((each) => each.id === id) ?? { id });
    if (busy) return badge("in use", "warn");
    if (held_back) return badge("held back", "warn");
    if (fault) return null;
    return takesJobs ? badge("free", "good") : badge("closed");
  };
  const row = (instance) => [
    instance.uuid,
    `GPU${instance.gpu}`,
    instance.profile,
    instance.uuid,
    [use(instance), instance.fault && el("div.trouble", `Faulty: ${instance.fault}`)],
  ];
  return table(["GPU", "Profile", "UUID", "Use"], node.mig_instances.map(row));
}

function tenantTable(tenants) {
  if (tenants.length === 0) return empty("No pod or container has a GPU on this node.");
  const row = (tenant) => [tenant.name, [colourKey(tenant), tenant.name], gpuList(tenant.gpus), cost(tenant)];
  return table(["Tenant", "GPUs", "Link cost"], byFirstGpu(tenants).map(row));
}

function details(node) {
  const someGpus = (gpus, meaning) => gpus?.length > 0 && `GPU ${gpuList(gpus)}, ${meaning}`;
  const { cpus, free_cpus, host_memory_mib, free_host_memory_mib } = node;
  return facts({
    Models: node.models.join(", "),
    Cores: cpus && `${number(free_cpus)} of ${number(cpus)} free`,
    "Host memory": host_memory_mib && `${memory(free_host_memory_mib)} of ${memory(host_memory_mib)} free`,
    Agent: [node.agent ?? "none", node.launcher && ", can start jobs"],
    "Limits not enforced": node.no_limits,
    Labels: Object.entries(node.labels).map(([name, value]) => el("div", `${name}=${value}`)),
    Reserved: someGpus(node.reserved, "for a waiting job"),
    Idle: someGpus(node.idle, "held but doing no work"),
    "In use": someGpus(node.busy, "by a process that belongs to no job"),
    "Held back": someGpus(node.held_back, "until the agent reports that no process is left"),
  });
}
