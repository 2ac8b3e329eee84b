// One node: its links with who holds each GPU, and what is wrong with it.

import { admissionButton, releaseButton } from "../actions.js";
import { cost, gpuCount, stateBadge } from "../allocation.js";
import { el } from "../dom.js";
import { findings, picture } from "../inspection.js";
import { badge, empty, facts, gpuList, heading, link, number, section, table, trail } from "../parts.js";
import { get, path } from "../service.js";

const TONES = 8;
const OWNERS = { kubelet: "its kubelet", node_manager: "its NodeManager" };

/** By its first GPU, so that a holder keeps its colour while others come and go. Each further eight shift by one. */
const tone = ({ gpus }) => `holder-${(gpus[0] + Math.floor(gpus[0] / TONES)) % TONES}`;
const chip = (holder) => holder.gpus.length > 0 && el("i.swatch", { "data-tone": tone(holder) });

export async function node({ name }) {
  const node = await get(path`nodes/${name}`);
  const job = async ([id, gpus]) => ({ ...(await get(path`allocations/${id}/explain`)), gpus });
  const [inspection, ...jobs] = await Promise.all([
    get(path`nodes/${name}/inspection`),
    ...Object.entries(node.allocations).map(job),
  ]);
  const owner = OWNERS[node.owner];
  return [
    trail(node.domains.toReversed()),
    heading(
      node.name,
      badge(node.state, node.state === "open" ? "good" : "warn"),
      node.agent === "silent" && badge("agent silent", "bad"),
      node.unconfirmed && badge("unconfirmed", "warn"),
      node.slow && badge("slow", "bad"),
      node.measured?.uplink?.slow && badge("slow uplink", "warn"),
      node.simulated && badge("simulated", "warn"),
      owner && badge(`owned by ${owner}`),
      node.note && el("span.quiet", node.note),
      el("div.end", admissionButton(node)),
    ),
    picture(inspection.svg, marks(node, jobs)),
    node.faults.length > 0 &&
      section(
        "Faulty GPUs",
        table(
          ["GPU", "Fault"],
          node.faults.map(({ gpu, reason }) => [gpu, `GPU${gpu}`, reason]),
        ),
      ),
    owner && section("Tenants", tenantTable(node.tenants), el("span.quiet", `${owner} hands out this node's GPUs`)),
    (!owner || jobs.length > 0) && section("Jobs", jobTable(jobs)),
    node.mig_instances && section("MIG instances", migTable(node.mig_instances)),
    node.measured && section("Measured", speedTable(node.measured), el("span.quiet", node.measured.problem)),
    findings(inspection.findings),
    section("Details", el("div.card", details(node))),
  ];
}

function marks(node, jobs) {
  const holder = (label) => (own) => ({ gpus: own.gpus, label: label(own), tone: tone(own), isSet: true });
  const shared = (gpu, label) => ({ gpus: [gpu], label, tone: tone({ gpus: [gpu] }) });
  const isOpen = node.state === "open" && node.agent !== "silent" && !node.unconfirmed;
  return [
    { gpus: [...Array(node.gpu_count).keys()], label: "withheld", tone: "closed" },
    { gpus: node.free, label: isOpen ? "free" : "closed", tone: isOpen ? "free" : "closed" },
    { gpus: node.reserved, label: "reserved", tone: "closed" },
    { gpus: node.busy, label: "in use", tone: "closed" },
    { gpus: node.held_back, label: "held back", tone: "closed" },
    // Ids start with the time, so it is their ends that differ.
    ...jobs.filter((job) => job.gpus.length > 0).map(holder((job) => `…${job.id.slice(-6)}`)),
    ...(node.sliced ?? []).map(({ gpu, booked }) => shared(gpu, `${Math.round(100 * booked)}% booked`)),
    ...(node.mig_instances ?? []).map(({ gpu }) => shared(gpu, "MIG")),
    ...node.tenants.map(holder((tenant) => tenant.name)),
    { gpus: node.faults.map((fault) => fault.gpu), label: "✕ faulty", tone: "faulty" },
  ];
}

const inOrder = (holders) => holders.toSorted((a, b) => (a.gpus[0] ?? -1) - (b.gpus[0] ?? -1));

const isSliced = (job) => Boolean(job.gpu_fraction ?? job.gpu_memory_mib ?? job.mig);

function jobTable(jobs) {
  if (jobs.length === 0) return empty("No job is on this node.");
  const row = (job) => [
    job.id,
    [chip(job), link("job", job.id)],
    [gpuList(job.gpus), isSliced(job) && el("div.quiet", gpuCount(job))],
    stateBadge(job),
    job.user,
    job.queue,
    job.cost !== null && [cost(job), job.limited_by && el("div.quiet", job.limited_by)],
    releaseButton(job),
  ];
  return table(["Job", "GPUs", "State", "User", "Queue", "Cost of the whole job", ""], inOrder(jobs).map(row));
}

function migTable(instances) {
  const use = ({ allocation, fault, busy, held_back }) => {
    if (allocation) return link("job", allocation);
    if (fault) return badge(`faulty: ${fault}`, "bad");
    return busy || held_back ? badge(busy ? "in use" : "held back", "warn") : badge("free", "good");
  };
  const row = (instance) => [instance.uuid, `GPU${instance.gpu}`, instance.profile, instance.uuid, use(instance)];
  return table(["GPU", "Profile", "UUID", "Use"], instances.map(row));
}

function tenantTable(tenants) {
  if (tenants.length === 0) return empty("No tenant is on this node.");
  const row = (tenant) => [tenant.name, [chip(tenant), tenant.name], gpuList(tenant.gpus), cost(tenant)];
  return table(["Tenant", "GPUs", "Cost"], inOrder(tenants).map(row));
}

const LINKS = { gpus: "Between its GPUs", network: "To another node", uplink: "From its rack to another" };

function speedTable(measured) {
  const gigabytes = (kilobytes) => kilobytes && (kilobytes / 1e6).toLocaleString("en", { maximumSignificantDigits: 3 });
  const row = (name) => {
    const { kilobytes_per_second, median, slow, measured_ms } = measured[name];
    const when = new Date(measured_ms).toLocaleString();
    return [name, [LINKS[name], " ", slow && badge("slow", "bad")], gigabytes(kilobytes_per_second), gigabytes(median), when];
  };
  const names = Object.keys(LINKS).filter((name) => measured[name]);
  if (names.length === 0) return empty("No test has given a result.");
  return table(["Allreduce", "#GB/s", "#Median of its kind", "When"], names.map(row));
}

const details = (node) =>
  facts({
    Models: node.models.join(", "),
    Cores: node.cpus && `${number(node.free_cpus)} of ${number(node.cpus)} free`,
    "Host memory":
      node.host_memory_mib && `${number(node.free_host_memory_mib)} of ${number(node.host_memory_mib)} MiB free`,
    Agent: [node.agent ?? "none", node.launcher && ", starts ranks"],
    Labels: Object.entries(node.labels).map(([name, value]) => el("div", `${name}=${value}`)),
    Reserved: node.reserved.length && `GPU ${gpuList(node.reserved)}, for the first job in line`,
    "In use": node.busy.length && `GPU ${gpuList(node.busy)}, by a process of no job`,
    "Held back": node.held_back.length && `GPU ${gpuList(node.held_back)}, until reported idle`,
  });
