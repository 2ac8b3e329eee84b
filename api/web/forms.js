// Fields, and forms that show the answer to their latest question.

import { el, update } from "./dom.js";
import { failure } from "./parts.js";

export const field = (label, control) => el("label.field", el("span", label), control);

export const numberField = (label, name, value, min, max) =>
  field(label, el("input", { type: "number", name, value, min, max, required: true }));

/** `options` are pairs of a value and its label. */
export const choice = (label, attributes, options, chosen) =>
  field(
    label,
    el(
      "select",
      attributes,
      options.map(([value, text]) => el("option", { value, selected: value === chosen }, text)),
    ),
  );

export const policyField = () =>
  choice("Policy", { name: "policy" }, [
    ["pack", "Pack (cheapest)"],
    ["spread", "Spread (costliest)"],
  ]);

export const linksField = () =>
  choice("Required links", { name: "links" }, [
    ["", "Any"],
    ["nvlink", "NVLink"],
    ["socket", "Within a socket"],
  ]);

/** A form that shows in `output` what `answer` makes of its fields, of which empty ones are undefined. */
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
