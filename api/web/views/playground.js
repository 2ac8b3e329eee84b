// The best set on a pasted node, as `tightknit place` finds it.

import { el } from "../dom.js";
import { choice, field, linksField, numberField, policyField, question } from "../forms.js";
import { findings, picture } from "../inspection.js";
import { badge, button, counted, empty, facts, gpuList, heading, number, sentence } from "../parts.js";
import { call } from "../service.js";

/** Leaves room for JSON's escapes within the route's 1 MiB. */
const MAX_PASTE_BYTES = 500 << 10;
const EXAMPLE = `     GPU0 GPU1 GPU2 GPU3 GPU4 GPU5 GPU6 GPU7
GPU0  X   NV1  NV1  NV2  NV2  SYS  SYS  SYS
GPU1 NV1   X   NV2  NV1  SYS  NV2  SYS  SYS
GPU2 NV1  NV2   X   NV1  SYS  SYS  NV2  SYS
GPU3 NV2  NV1  NV1   X   SYS  SYS  SYS  NV2
GPU4 NV2  SYS  SYS  SYS   X   NV1  NV1  NV2
GPU5 SYS  NV2  SYS  SYS  NV1   X   NV2  NV1
GPU6 SYS  SYS  NV2  SYS  NV1  NV2   X   NV1
GPU7 SYS  SYS  SYS  NV2  NV2  NV1  NV1   X
`;
const LOST_BECAUSE = {
  nvlink_cut: "its narrowest NVLink cut is narrower",
  look_ahead: "it leaves worse sets for later jobs",
  nearness: "it is further from its CPUs or NICs",
  index: "its indices are higher",
};

export function playground() {
  // The GPUs that the visitor has ticked as taken, among those that the pasted node can offer.
  const gpus = { topology: null, offered: [], taken: new Set() };
  const output = el(
    "div",
    { "aria-live": "polite" },
    empty("Paste a node, or use the example, to see its best set lit."),
  );
  const ask = () => paste.value.trim() && form.requestSubmit();
  const paste = el("textarea", {
    name: "topology",
    rows: 11,
    wrap: "off",
    spellcheck: "false",
    required: true,
    onpaste: () => setTimeout(ask),
  });
  const useExample = () => {
    paste.value = EXAMPLE;
    ask();
  };
  const form = question(
    output,
    (fields) => answer(fields, gpus, ask),
    field("Output of nvidia-smi topo -m", paste),
    el(
      "div.fields",
      { onchange: ask },
      numberField("GPUs wanted", "gpus", 2, 1, 128),
      policyField(),
      linksField(),
      choice("Weights", { name: "weights" }, [
        ["", "Default"],
        ["hadoop", "Hadoop's"],
      ]),
    ),
    el("div.choices", el("button.primary", "Find the best set"), button("Use the example", useExample)),
  );
  return [
    heading("Playground", el("span.quiet", "the best set on any machine; nothing is stored")),
    el("div.workbench", form, output),
  ];
}

async function answer({ topology = "", gpus: wanted, policy, links, weights }, gpus, ask) {
  if (new Blob([topology]).size > MAX_PASTE_BYTES) {
    throw new Error(`the text is over ${MAX_PASTE_BYTES >> 10} KiB; paste only the matrix, or use tightknit place`);
  }
  if (topology !== gpus.topology) Object.assign(gpus, { topology, offered: [], taken: new Set() });
  const free = gpus.taken.size ? gpus.offered.filter((gpu) => !gpus.taken.has(gpu)).join() : undefined;
  const outcome = await call("POST", "playground", {
    topology,
    gpus: Number(wanted),
    free,
    policy,
    require: links,
    weights,
  });
  if (free === undefined && topology === gpus.topology) gpus.offered = outcome.free;
  const { placement, inspection } = outcome;
  const marks = [
    { gpus: [...gpus.taken], label: "taken", tone: "closed" },
    { gpus: placement?.gpus ?? [], label: "chosen", tone: "chosen", isSet: true },
  ];
  return [
    el(
      "h2",
      placement ? `${policy === "spread" ? "Costliest" : "Best"} set: GPU ${gpuList(placement.gpus)}` : "No set fits",
    ),
    outcome.warnings.map((warning) => el("p", badge("warning", "warn"), " ", sentence(warning))),
    picture(inspection.svg, marks),
    takenBoxes(gpus, ask),
    el("div.card", placement ? grounds(placement) : sentence(outcome.reason)),
    findings(inspection.findings),
  ];
}

function takenBoxes({ offered, taken }, ask) {
  const box = (gpu) => {
    const onchange = (event) => {
      if (event.target.checked) taken.add(gpu);
      else taken.delete(gpu);
      ask();
    };
    return el("label", el("input", { type: "checkbox", checked: taken.has(gpu), onchange }), `GPU${gpu}`);
  };
  return el("fieldset", el("legend", "Taken by other jobs"), offered.map(box));
}

function grounds({
  cost,
  versus_ideal,
  optimal,
  lower_bound,
  upper_bound,
  links,
  narrowest_nvlink_cut: cut,
  runner_up,
  decided_by,
  first_fit,
}) {
  const proof = optimal
    ? "proven optimal"
    : `not proven optimal: the best lies between ${number(lower_bound)} and ${number(upper_bound)}`;
  const kinds = Object.entries(Object.groupBy(links, (pair) => pair.link)).map(
    ([kind, pairs]) => `${pairs.length} × ${kind}`,
  );
  const rival = (set) => `GPU ${gpuList(set.gpus)}, at a cost of ${number(set.cost)}`;
  return facts({
    Cost: `${number(cost)}, ${proof}; ${versus_ideal}`,
    Links: kinds.join(", ") + (cut ? `; narrowest cut: ${counted(cut, "NVLink")}` : ""),
    "Runner-up": runner_up && [rival(runner_up), LOST_BECAUSE[decided_by]].filter(Boolean).join(": "),
    "First fit":
      rival(first_fit) +
      (cost > 0 && first_fit.cost > cost ? `, ${(first_fit.cost / cost).toFixed(2)} times as much` : ""),
  });
}
