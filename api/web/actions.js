// The buttons that change the cluster. Each asks first, and shows only to a role that may use it.

import { reload } from "./address.js";
import { el, update } from "./dom.js";
import { field } from "./forms.js";
import { button, counted, failure } from "./parts.js";
import { call, caller, path } from "./service.js";

const MAX_NOTE_CHARS = 253;

export function admissionButton({ name, state }) {
  if (caller.role !== "admin") return null;
  const change = (body) => call("PATCH", path`nodes/${name}`, body);
  if (state !== "open") {
    const effect = el("p", "It takes jobs again.");
    return button("Uncordon", () => confirm("Uncordon", name, effect, () => change({ state: "open" })));
  }
  return button("Cordon", () => {
    const note = el("input", { maxlength: MAX_NOTE_CHARS, autofocus: true });
    const effect = [el("p", "It takes no new jobs. Those on it keep running."), field("Reason (optional)", note)];
    confirm("Cordon", name, effect, () => change({ state: "cordoned", note: note.value }));
  });
}

export function releaseButton({ id, state, user, queue, total_gpus }) {
  const mayRelease = caller.role === "admin" || (caller.role === "user" && caller.name === user);
  if (!mayRelease || state === "released") return null;
  const ask = () => {
    const effect = [
      el("p", counted(total_gpus, "GPU"), user && [" for ", el("b", user)], " in queue ", el("b", queue), "."),
      el(
        "p",
        "It gives up its GPUs or its place in line for good. Ranks that an agent started are stopped; any others must be stopped by their owner.",
      ),
    ];
    confirm("Release", `job ${id}`, effect, () => call("DELETE", path`allocations/${id}`));
  };
  return button("Release", ask, { "aria-label": `Release job ${id}` });
}

function confirm(verb, subject, effect, act) {
  const outcome = el("div");
  const go = el("button.danger", verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    go.disabled = true;
    try {
      await act();
      dialog.close();
      reload();
    } catch (error) {
      update(outcome, failure(error));
      go.disabled = false;
    }
  };
  // Cancel comes first, so it has the focus and a stray Enter changes nothing.
  const choices = el(
    "div.choices",
    button("Cancel", () => dialog.close()),
    go,
  );
  const dialog = el(
    "dialog",
    { "aria-labelledby": "question", onclose: () => dialog.remove() },
    el("form", { onsubmit }, el("h2", { id: "question" }, `${verb} ${subject}?`), effect, outcome, choices),
  );
  document.body.append(dialog);
  dialog.showModal();
}
