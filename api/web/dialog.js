// Asks before a change, makes it, and reports its outcome.

import { reload } from "./address.js";
import { el, update } from "./dom.js";
import { sentence } from "./format.js";
import { button } from "./parts.js";

/**
 * `subject` completes the question "`verb` …?", `effect` says what would happen, and `act` makes the
 * change. `decline` labels the button that changes nothing.
 */
export function confirm({ verb, subject, effect, act, decline = "Cancel" }) {
  const outcome = el("div");
  const declineButton = button(decline, () => dialog.close());
  const confirmButton = el("button.danger", verb);
  let isSending = false;

  // A request that has been sent cannot be taken back, so nothing offers to.
  function setSending(value) {
    isSending = value;
    declineButton.disabled = value;
    confirmButton.disabled = value;
    dialog.setAttribute("closedby", value ? "none" : "closerequest");
    update(outcome, value && el("p.working", "Waiting for the service…"));
  }

  function showFailure(error) {
    update(outcome, el("p.failure", { role: "alert" }, failureText(error)));
    declineButton.textContent = "Close";
    declineButton.focus();
    if (error.code === "node_changed") confirmButton.remove();
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (isSending || !confirmButton.isConnected) return;
    setSending(true);
    const error = await failureOf(act);
    setSending(false);
    if (!dialog.open) showLateOutcome(`${verb} ${subject}`, error);
    else if (error) showFailure(error);
    else dialog.close();
    reload();
  }

  function oncancel(event) {
    if (isSending) event.preventDefault();
  }

  // The declining button comes first, so that it has the focus and a stray Enter changes nothing.
  const choices = el("div.choices", declineButton, confirmButton);
  const form = el("form", { onsubmit }, el("h2", { id: "question" }, `${verb} ${subject}?`), effect, outcome, choices);
  const dialog = el("dialog", { "aria-labelledby": "question", oncancel, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

async function failureOf(act) {
  try {
    await act();
    return null;
  } catch (error) {
    return error;
  }
}

function failureText(error) {
  const isOutcomeUnknown = error.status === 0 || error.status >= 500;
  if (!isOutcomeUnknown) return `${sentence(error.message)} This request changed nothing.`;
  const cause = error.status === 0 ? "No answer came" : `The service answered with HTTP ${error.status}`;
  return `${cause}, so the change may or may not have been made. It is safe to try again.`;
}

/** For a dialog that was closed while its request was on its way, as by Back. */
function showLateOutcome(action, error) {
  // The sign-in form already says that the token was refused.
  if (error?.status === 401) return;
  const text = `${action}: ${error ? failureText(error) : "done."}`;
  const dismiss = button("Dismiss", () => notice.remove());
  const notice = el("p", el("span", text), dismiss);
  document.querySelector("#outcomes").append(notice);
}
