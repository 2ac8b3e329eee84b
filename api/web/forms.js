// Fields, and forms that show the answer to their latest question.

import { el, update } from "./dom.js";
import { failure } from "./parts.js";

export const field = (label, control) => el("label.field", el("span", label), control);

export const numberField = (label, name, attributes) =>
  field(label, el("input", { type: "number", name, ...attributes }));

/** `options` are pairs of a value and its label. */
export const optionList = (options, chosen) =>
  options.map(([value, text]) => el("option", { value, selected: value === chosen, "data-key": value }, text));

export const choice = (label, attributes, options, chosen) =>
  field(label, el("select", attributes, optionList(options, chosen)));

export const policyField = () =>
  choice("Policy", { name: "policy" }, [
    ["pack", "Pack"],
    ["spread", "Spread"],
  ]);

export const linksField = () =>
  choice("Required links", { name: "links" }, [
    ["", "Any"],
    ["nvlink", "NVLink"],
    ["socket", "Within a socket"],
  ]);

/** A form that shows in `output` what `answer` makes of its fields. Empty fields are left out. */
export function question(output, answer, ...content) {
  let latestTurn = 0;
  const onsubmit = async (event) => {
    event.preventDefault();
    const turn = ++latestTurn;
    const fields = [...new FormData(event.target)].filter(([, value]) => value.trim());
    output.ariaBusy = "true";
    const shown = await answer(Object.fromEntries(fields)).catch(failure);
    if (turn !== latestTurn) return;
    output.ariaBusy = null;
    update(output, shown);
  };
  return el("form.card", { onsubmit }, content);
}
