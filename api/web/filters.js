// Controls that narrow a list. Each keeps its value in the address, under the name `key`.

import { current, reload, varied } from "./address.js";
import { caller } from "./caller.js";
import { el } from "./dom.js";
import { choice } from "./forms.js";
import { leafQueues } from "./queue-tree.js";

const TYPING_PAUSE_MS = 200;
const MAX_TEXT_CHARS = 253;

const typingTimers = new Map();

export const filterBar = (...controls) => el("div.filters", { role: "search", "data-key": "filters" }, controls);

export function textFilter(label, key, placeholder = label) {
  const oninput = ({ target }) => {
    const text = target.value.trim();
    const apply = () => {
      if (!target.isConnected) return;
      // Typing adds nothing to the history, so that Back leaves the list.
      history.replaceState(null, "", varied({ [key]: text }));
      reload();
    };
    clearTimeout(typingTimers.get(key));
    typingTimers.set(key, setTimeout(apply, TYPING_PAUSE_MS));
  };
  const value = current().query[key];
  return el("input", {
    type: "search",
    name: key,
    value,
    maxlength: MAX_TEXT_CHARS,
    placeholder,
    "aria-label": label,
    oninput,
  });
}

/** `options` are pairs of a value and its label. The first is the default, and has the value "". */
export function choiceFilter(label, key, options) {
  const chosen = current().query[key] ?? "";
  const isListed = options.some(([value]) => value === chosen);
  const onchange = (event) => location.assign(varied({ [key]: event.target.value }));
  return choice(label, { onchange }, isListed ? options : [...options, [chosen, chosen]], chosen);
}

export function queueFilter(queueList) {
  const options = leafQueues(queueList).map((name) => [name, name]);
  return choiceFilter("Queue", "queue", [["", "All"], ...options]);
}

/** A field for any user, and a box for the visitor if the token has a name. */
export function userFilter() {
  const isMine = current().query.user === caller.name;
  const onchange = (event) => location.assign(varied({ user: event.target.checked ? caller.name : null }));
  const mine = el("label", el("input", { type: "checkbox", checked: isMine, onchange }), "Mine");
  return [textFilter("User", "user"), caller.name && mine];
}
