// The best set on a pasted node, as `tightknit place` finds it.

import { el } from "../dom.js";
import { findingSection } from "../findings.js";
import { counted, gpuList, number, sentence } from "../format.js";
import { choice, field, linksField, numberField, policyField, question } from "../forms.js";
import { badge, button, empty, facts, heading, quiet } from "../parts.js";
import { picture } from "../picture.js";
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
  // The GPUs that the visitor has ticked as taken, among those that the pasted node offers.
  const gpus = { topology: null, offered: [], taken: new Set() };
  const hint = empty("Paste a node's topology, or use the example, to see its best set of GPUs.");
  const output = el("div.answer", { "aria-live": "polite" }, hint);
  const paste = el("textarea", { name: "topology", rows: 9, wrap: "off", spellcheck: "false", required: true });

  function ask() {
    if (paste.value.trim()) form.requestSubmit();
  }
  function useExample() {
    paste.value = EXAMPLE;
    ask();
  }
  // The event comes before the pasted text is in the field.
  paste.onpaste = () => setTimeout(ask);

  const options = el(
    "div.fields",
    { onchange: ask },
    numberField("GPUs wanted", "gpus", { value: 2, min: 1, max: 128, required: true }),
    policyField(),
    linksField(),
    choice("Weights", { name: "weights" }, [
      ["", "Default"],
      ["hadoop", "Hadoop's"],
    ]),
  );
  const buttons = el("div.choices", el("button.primary", "Find the best set"), button("Use the example", useExample));
  const inputs = el("div.paste", field("Output of nvidia-smi topo -m", paste), el("div", options, buttons));
  const form = question(output, (fields) => answer(fields, gpus, ask), inputs);
  return [heading("Playground", quiet("the best set of GPUs on any machine; nothing is stored")), form, output];
}

async function answer({ topology = "", gpus: wanted, policy, links, weights }, gpus, ask) {
  if (new Blob([topology]).size > MAX_PASTE_BYTES) {
    throw new Error(`the text is over ${MAX_PASTE_BYTES >> 10} KiB; paste only the matrix, or use tightknit place`);
  }
  const trial = { topology, gpus: Number(wanted), policy, require: links, weights };
  const { placement, inspection, warnings, reason } = await placeOnUntaken(trial, gpus);
  const marks = [
    { gpus: [...gpus.taken], label: "taken", tone: "closed" },
    { gpus: placement?.gpus ?? [], label: "chosen", tone: "chosen", isSet: true },
  ];
  const kind = policy === "spread" ? "Most spread set" : "Best set";
  return [
    el("h2", placement ? `${kind}: GPU ${gpuList(placement.gpus)}` : "No set fits"),
    warnings.map((warning) => el("p", badge("warning", "warn"), " ", sentence(warning))),
    takenBoxes(gpus, ask),
    picture(inspection.svg, marks),
    el("div.card", placement ? placementFacts(placement) : sentence(reason)),
    findingSection(inspection.findings),
  ];
}

/** The ticks stay through an edit of the text, unless it then offers other GPUs. */
async function placeOnUntaken(trial, gpus) {
  if (trial.topology !== gpus.topology || gpus.taken.size === 0) {
    const outcome = await call("POST", "playground", trial);
    if (outcome.free.join() !== gpus.offered.join()) gpus.taken.clear();
    gpus.topology = trial.topology;
    gpus.offered = outcome.free;
    if (gpus.taken.size === 0) return outcome;
  }
  const free = gpus.offered.filter((gpu) => !gpus.taken.has(gpu));
  return call("POST", "playground", { ...trial, free: free.join() });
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

function placementFacts(placement) {
  const { cost, runner_up, first_fit, narrowest_nvlink_cut: cut } = placement;
  const bounds = () => `the best lies between ${number(placement.lower_bound)} and ${number(placement.upper_bound)}`;
  const proof = placement.optimal ? "proven optimal" : `not proven optimal: ${bounds()}`;
  const pairsByLink = Map.groupBy(placement.links, (pair) => pair.link);
  const links = [...pairsByLink].map(([link, pairs]) => `${pairs.length} × ${link}`);
  const rival = (set) => `GPU ${gpuList(set.gpus)}, at a cost of ${number(set.cost)}`;
  const lostBecause = LOST_BECAUSE[placement.decided_by];
  const isFirstFitWorse = cost > 0 && first_fit.cost > cost;
  return facts({
    "Link cost": `${number(cost)}, ${proof}; ${placement.versus_ideal}`,
    Links: links.length > 0 && [links.join(", "), cut > 0 && `; narrowest cut: ${counted(cut, "NVLink")}`],
    "Runner-up": runner_up && [rival(runner_up), lostBecause && `: ${lostBecause}`],
    "First fit": [rival(first_fit), isFirstFitWorse && `, ${(first_fit.cost / cost).toFixed(2)} times as much`],
  });
}
