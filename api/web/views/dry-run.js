// What the scheduler would do with a request now.

import { account } from "../allocation.js";
import { el } from "../dom.js";
import { choice, field, linksField, numberField, policyField, question } from "../forms.js";
import { picture } from "../inspection.js";
import { empty, heading, sentence } from "../parts.js";
import { call, caller, get, path } from "../service.js";
import { leaves } from "./queues.js";

const LEVELS = [
  ["", "Anywhere"],
  ["nvlink", "One NVLink domain"],
  ["node", "One node"],
  ["rack", "One rack"],
  ["spine", "One spine"],
];

export async function dryRun() {
  const title = heading("Dry run", el("span.quiet", "what a request would get now; nothing is allocated"));
  if (caller.role === "reader")
    return [title, empty("A dry run takes a user's or an admin's token, and yours is a reader's.")];
  const queues = leaves(await get("queues")).map((name) => [name, name]);
  const output = el(
    "div",
    { "aria-live": "polite" },
    empty("Describe a job to see where it would run, or why it would wait."),
  );
  const fields = el(
    "div.fields",
    numberField("GPUs per container", "gpus", 2, 1, 128),
    numberField("Containers", "containers", 1, 1),
    choice("Queue", { name: "queue" }, queues, "default"),
    numberField("Priority", "priority", 0, -(2 ** 31), 2 ** 31 - 1),
    linksField(),
    choice("All within", { name: "level" }, LEVELS),
    field("Model", el("input", { name: "model", placeholder: "Any", maxlength: 253 })),
    policyField(),
  );
  return [title, el("div.workbench", question(output, answer, fields, el("button.primary", "Try it")), output)];
}

async function answer({ gpus, containers, queue, priority, links, level, model, policy }) {
  const amounts = { gpus: Number(gpus), containers: Number(containers), priority: Number(priority) };
  // With `wait`, a job that does not fit also learns its place in line.
  const request = { ...amounts, queue, policy, require: { links, level, model }, wait: true };
  let job;
  try {
    job = await call("POST", "allocations?dry_run=true", request);
  } catch (error) {
    if (error.status !== 409) throw error;
    return [el("h2", "It would be refused"), el("p.card", sentence(error.message))];
  }
  if (job.state === "queued") return [el("h2", "It would wait"), account(job)];
  const [{ node }] = job.containers;
  const chosen = job.containers.filter((container) => container.node === node).flatMap((container) => container.gpus);
  const { svg } = await get(path`nodes/${node}/inspection`);
  const mark = { gpus: chosen, label: "chosen", tone: "chosen", isSet: true };
  return [el("h2", "It would start now"), picture(svg, [mark], node), account(job)];
}
