// What the GPUs of the cluster or of one domain are doing. The service counts, so a reply stays small.

import { to, varied } from "../address.js";
import { el } from "../dom.js";
import {
  badge,
  counted,
  empty,
  extent,
  heading,
  number,
  pager,
  section,
  simulatedBadge,
  table,
  trail,
} from "../parts.js";
import { get } from "../service.js";

const PAGE_NODES = 60;
const STATES = {
  free: "on idle nodes",
  stranded: "free, on partly used nodes",
  busy: "held by a job or process",
  faulty: "reported bad, or lost",
  closed: "cordoned, silent or MIG",
};
const NAMES = Object.keys(STATES);

const sum = (gpus) => NAMES.reduce((all, state) => all + gpus[state], 0);
const capital = (word) => word[0].toUpperCase() + word.slice(1);
const swatch = (state, title) => el("i.swatch", { "data-state": state, title });

export async function cluster({ query: { domain, state, name, cursor } }) {
  const overview = await get("overview", { domain, state, name, cursor, limit: PAGE_NODES });
  const { total, domains, more_domains } = overview;
  if (total.nodes === 0) return [heading("Cluster"), noNodes()];
  return [
    domain && trail(overview.within),
    heading(
      domain ?? "Cluster",
      total.level && badge(total.level),
      el("span.quiet", `${counted(total.nodes, "node")}, ${counted(sum(total.gpus), "GPU")}`),
      simulatedBadge(total),
      total.slow_nodes > 0 && badge(counted(total.slow_nodes, "slow node"), "bad"),
      total.doctor_fault_nodes > 0 && badge(`${counted(total.doctor_fault_nodes, "node")} with findings`, "warn"),
    ),
    el(
      "nav.tiles",
      { "aria-label": "GPUs by state" },
      NAMES.map((own) => tile(own, total.gpus, own === state)),
    ),
    domains.length > 0 &&
      section("Domains", domainTable(domains), extent(domains.length, domains.length + more_domains)),
    nodeSection(overview, state, name),
  ];
}

const noNodes = () =>
  empty(
    "No node is registered yet. Run ",
    el("code", "tightknit agent"),
    " on each machine, or add one with ",
    el("code", "tightknit nodes add NAME FILE"),
    ". The ",
    el("a", { href: to("playground") }, "playground"),
    " needs none.",
  );

const tile = (state, gpus, isChosen) =>
  el(
    "a.card.tile",
    { href: varied({ state: isChosen ? null : state }), "aria-current": isChosen && "true" },
    el("span", swatch(state), capital(state)),
    el("strong", number(gpus[state])),
    el("small", STATES[state]),
  );

function domainTable(domains) {
  const part = (gpus) => (state) =>
    gpus[state] > 0 && el("i", { "data-state": state, style: `flex-grow: ${gpus[state]}` });
  const count = (gpus) => (state) =>
    el("span", { class: gpus[state] ? `some-${state}` : "quiet" }, number(gpus[state]));
  const row = ({ name, level, nodes, slow_nodes, gpus }) =>
    [
      name,
      el("a.name", { href: varied({ domain: name }) }, name),
      level,
      slow_nodes > 0 ? el("span", badge(`${number(slow_nodes)} slow`, "bad"), " ", number(nodes)) : number(nodes),
      el("div.bar", NAMES.map(part(gpus))),
      NAMES.map(count(gpus)),
    ].flat();
  const titles = ["Domain", "Level", "#Nodes", "GPUs", ...NAMES.map((state) => `#${capital(state)}`)];
  return el("div.domains", table(titles, domains.map(row)));
}

function nodeSection({ nodes, matching_nodes, next }, state, name) {
  const oninput = (event) => location.replace(varied({ name: event.target.value.trim() }));
  const finder = {
    type: "search",
    value: name,
    maxlength: 253,
    placeholder: "Find by name",
    "aria-label": "Find by name",
    oninput,
  };
  return section(
    "Nodes",
    [nodes.length ? el("div.nodes", nodes.map(nodeCard)) : empty("No node matches."), pager(next)],
    extent(nodes.length, matching_nodes, state && ` with a ${state} GPU`),
    state && el("a", { href: varied({ state: null }) }, "Show all"),
    el("input.end", finder),
  );
}

function nodeCard({ name, domain, state, slow, doctor_faults, gpus }) {
  const warning = state !== "open" ? state : slow ? "slow" : doctor_faults > 0 && "findings";
  const counts = Object.entries(Object.groupBy(gpus, (own) => own)).map(([own, all]) => `${all.length} ${own}`);
  return el(
    "a.card.node",
    { href: to("node", name), title: name, "data-key": name },
    el("span", el("b", name), warning ? badge(warning, "warn") : el("small", domain)),
    el(
      "span.gpus",
      { role: "img", "aria-label": counts.join(", ") },
      gpus.map((own, gpu) => swatch(own, `GPU${gpu}: ${own}`)),
    ),
  );
}
