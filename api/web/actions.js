// The buttons that change the cluster. Each asks first, and is shown only to a role that may use it.

import { caller, mayControl } from "./caller.js";
import { confirm } from "./dialog.js";
import { el } from "./dom.js";
import { counted } from "./format.js";
import { field } from "./forms.js";
import { button } from "./parts.js";
import { call, path } from "./service.js";

const MAX_NOTE_CHARS = 253;
const RELEASE_EFFECT =
  "It gives up its GPUs, or its place in the queue. " +
  "Processes that an agent started are stopped; their owner must stop any others.";
const UNCORDON_EFFECTS = {
  cordoned: "The node takes jobs again.",
  draining: "This ends the node's drain, and it takes jobs again.",
  drained: "This ends the node's drain, and it takes jobs again.",
};

export function cordonButton(node) {
  if (caller.role !== "admin") return null;
  if (node.state === "open") return button("Cordon", () => askToCordon(node));
  return button("Uncordon", () => askToUncordon(node));
}

function askToCordon(node) {
  const note = el("input", { maxlength: MAX_NOTE_CHARS, autofocus: true });
  confirm({
    verb: "Cordon",
    subject: node.name,
    effect: [el("p", "The node takes no new jobs. Those on it keep running."), field("Reason (optional)", note)],
    act: () => changeNode(node, { state: "cordoned", note: note.value }),
  });
}

function askToUncordon(node) {
  confirm({
    verb: "Uncordon",
    subject: node.name,
    effect: [el("p", UNCORDON_EFFECTS[node.state]), node.note && el("p", "Its note is removed: ", el("b", node.note))],
    act: () => changeNode(node, { state: "open" }),
  });
}

/** The service refuses the change if the node is no longer as the visitor saw it. */
function changeNode({ name, state, note }, change) {
  return call("PATCH", path`nodes/${name}`, { ...change, if_state: state, if_note: note ?? "" });
}

export function releaseButton(allocation) {
  const { id, state, user, job } = allocation;
  if (!mayControl(user) || state === "released") return null;
  const consequence = job ? `This cancels job ${job}, and stops its processes.` : RELEASE_EFFECT;
  const ask = () =>
    confirm({
      verb: "Release",
      subject: `allocation ${id}`,
      effect: [summary(allocation), el("p", consequence)],
      act: () => call("DELETE", path`allocations/${id}`),
    });
  return button("Release", ask, { "aria-label": `Release allocation ${id}` });
}

export function cancelButton(job) {
  const { id, name, user, array, ended_ms } = job;
  if (!mayControl(user) || ended_ms !== undefined) return null;
  const verb = array ? "Cancel array" : "Cancel job";
  const consequence = array
    ? `This cancels the ${counted(array.queued + array.running, "job")} of the array that have not ended.`
    : "Its processes get SIGTERM, and then SIGKILL. It does not run again.";
  const ask = () =>
    confirm({
      verb,
      subject: `${id} (${name})`,
      effect: [summary(job), el("p", consequence)],
      act: () => call("DELETE", path`jobs/${id}`),
      decline: "Keep it",
    });
  return button("Cancel", ask, { "aria-label": `${verb} ${id}` });
}

const summary = ({ total_gpus, user, queue }) =>
  el("p", counted(total_gpus, "GPU"), user && [" for ", el("b", user)], " in queue ", el("b", queue), ".");
