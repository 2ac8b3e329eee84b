// What the scheduler would do with a request now.

import { allocationFacts, containerSection, holderLink, nodesOf } from "../allocation.js";
import { caller } from "../caller.js";
import { el, update } from "../dom.js";
import { counted, dateTime, number, sentence } from "../format.js";
import { choice, field, linksField, numberField, optionList, policyField, question } from "../forms.js";
import { empty, heading, quiet, section, table } from "../parts.js";
import { picture } from "../picture.js";
import { usableQueues } from "../queue-tree.js";
import { call, get, nullIfGone, path, serviceNow } from "../service.js";

const MAX_PICTURES = 16;
const MIB_PER_GIB = 1024;
const LEVELS = [
  ["", "Anywhere"],
  ["nvlink", "One NVLink domain"],
  ["node", "One node"],
  ["rack", "One rack"],
  ["spine", "One spine"],
];

export function dryRun() {
  const title = heading("Dry run", quiet("what a request would get; nothing is allocated"));
  if (caller.role === "reader") {
    return el("div", title, empty("A dry run needs a user's or an admin's token, and yours is a reader's."));
  }
  const hint = empty("Describe a job to see where it would run, or why it would wait.");
  const output = el("div.answer", { "aria-live": "polite" }, hint);
  const textField = (label, name, placeholder) => field(label, el("input", { name, placeholder, maxlength: 253 }));
  const optional = { min: 0, step: "any", placeholder: "Queue's default" };
  const fields = el(
    "div.fields",
    numberField("GPUs per container", "gpus", { value: 2, min: 0, max: 128, required: true }),
    numberField("Containers", "containers", { value: 1, min: 1, required: true }),
    choice("Queue", { name: "queue" }, []),
    numberField("Priority", "priority", { value: 0, min: -(2 ** 31), max: 2 ** 31 - 1, required: true }),
    numberField("Cores per container", "cpus", optional),
    numberField("GiB per container", "memory", optional),
    numberField("Fraction of one GPU", "fraction", { min: 0.001, max: 0.999, step: 0.001, placeholder: "Whole GPUs" }),
    textField("MIG profile", "mig", "None"),
    textField("GPU model", "model", "Any"),
    linksField(),
    choice("All within", { name: "level" }, LEVELS),
    policyField(),
  );
  const form = question(output, answer, fields, el("div.choices", el("button.primary", "Try it")));
  return el("div", title, form, output);
}

/** Offers the queues that the visitor may use now, and keeps the choice if it is among them. */
export async function refreshDryRun(content) {
  const select = content.querySelector("select[name=queue]");
  if (!select) return;
  const names = usableQueues(await get("queues"));
  const options = names.map((name) => [name, name]);
  const chosen = select.value || "default";
  update(select, optionList(options));
  select.value = names.includes(chosen) ? chosen : names[0];
}

function requestOf({ gpus, containers, queue, priority, cpus, memory, fraction, mig, links, level, model, policy }) {
  return {
    gpus: Number(gpus),
    containers: Number(containers),
    priority: Number(priority),
    cpus: cpus && Number(cpus),
    host_memory_mib: memory && Math.ceil(memory * MIB_PER_GIB),
    gpu_fraction: fraction && Number(fraction),
    mig,
    queue,
    policy,
    require: { links, level, model },
    // With `wait`, a request that does not fit learns its position and whom it would preempt.
    wait: true,
  };
}

async function answer(fields) {
  let allocation;
  try {
    allocation = await call("POST", "allocations?dry_run=true", requestOf(fields));
  } catch (error) {
    if (error.status !== 409) throw error;
    return [verdict("It would be refused"), el("p.card", sentence(error.message))];
  }
  const preemption = allocation.would_preempt;
  if (preemption) {
    return [
      verdict(`It would preempt ${counted(preemption.victims.length, "allocation")}, and then start`),
      allocationFacts(allocation),
      section("Would be preempted", victimTable(preemption.victims)),
      await placement(preemption),
    ];
  }
  if (allocation.state === "queued") return [verdict("It would wait"), allocationFacts(allocation)];
  return [verdict("It would start now"), allocationFacts(allocation), await placement(allocation)];
}

/** The answer is not kept up to date, so it has its time. */
const verdict = (text) => el("div.heading", el("h2", text), quiet(`as of ${dateTime(serviceNow())}`));

function victimTable(victims) {
  const row = (victim) => [
    victim.id,
    holderLink(victim),
    victim.user,
    victim.queue,
    victim.priority,
    number(victim.total_gpus),
  ];
  return table(["Allocation", "User", "Queue", "#Priority", "#GPUs"], victims.map(row));
}

async function placement({ containers }) {
  const nodes = nodesOf(containers);
  const draw = async (node) => {
    const inspection = await get(path`nodes/${node}/inspection`).catch(nullIfGone);
    const gpus = containers.filter((container) => container.node === node).flatMap((container) => container.gpus);
    return inspection && picture(inspection.svg, [{ gpus, label: "chosen", tone: "chosen", isSet: true }], node);
  };
  const pictures = await Promise.all(nodes.slice(0, MAX_PICTURES).map(draw));
  const omission = `Only the first ${MAX_PICTURES} of the ${number(nodes.length)} nodes are drawn.`;
  return [containerSection({ containers }), pictures, nodes.length > MAX_PICTURES && el("p.quiet", omission)];
}
