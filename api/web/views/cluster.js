// What the GPUs of the cluster, or of one domain, are doing. The service counts them, so a reply stays small.

import { to, varied } from "../address.js";
import { el } from "../dom.js";
import { textFilter } from "../filters.js";
import { capitalized, counted, memory, number } from "../format.js";
import { GPU_STATES, swatch } from "../gpu-states.js";
import { badge, empty, extent, heading, pager, quiet, section, simulatedBadge, table, trail } from "../parts.js";
import { get } from "../service.js";

const PAGE_NODES = 60;
const STATES = Object.keys(GPU_STATES);

export async function cluster({ query: { domain, state, name, cursor } }) {
  const overview = await get("overview", { domain, state, name, cursor, detailed: true, limit: PAGE_NODES });
  const { total, domains, more_domains } = overview;
  if (total.nodes === 0) return [heading("Cluster"), noNodes()];
  const gpuCount = STATES.reduce((sum, each) => sum + total.gpus[each], 0);
  const tiles = STATES.map((each) => tile(each, total.gpus[each], each === state));
  return [
    domain && trail(overview.within),
    heading(
      domain ?? "Cluster",
      total.level && badge(total.level),
      quiet(`${counted(total.nodes, "node")}, ${counted(gpuCount, "GPU")}`),
      simulatedBadge(total),
      healthLinks(total, domain),
      bookedAmounts(total),
    ),
    el("nav.tiles", { "aria-label": "GPUs by state" }, tiles),
    domains.length > 0 &&
      section("Domains", domainTable(domains, total), extent(domains.length, domains.length + more_domains)),
    nodeSection(overview, state),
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
    " works without nodes.",
  );

function healthLinks({ slow_nodes, doctor_fault_nodes }, domain) {
  const toHealth = (text) => el("a.badge.bad", { href: to("health", null, { domain }) }, text);
  return [
    slow_nodes > 0 && toHealth(counted(slow_nodes, "slow node")),
    doctor_fault_nodes > 0 && toHealth(`${counted(doctor_fault_nodes, "node")} with findings`),
  ];
}

function bookedAmounts({ cpus, booked_cpus, host_memory_mib, booked_host_memory_mib }) {
  const amounts = [];
  if (cpus > 0) amounts.push(`${number(booked_cpus)} of ${counted(cpus, "core")}`);
  if (host_memory_mib > 0) amounts.push(`${memory(booked_host_memory_mib)} of ${memory(host_memory_mib)} of memory`);
  return amounts.length > 0 && el("span.quiet.end", `Booked: ${amounts.join(", ")}`);
}

const tile = (state, count, isChosen) =>
  el(
    "a.card.tile",
    { href: varied({ state: isChosen ? null : state }), "aria-current": isChosen && "true" },
    el("span", swatch(state), capitalized(state)),
    el("strong", { class: count === 0 && "quiet" }, number(count)),
    el("small", GPU_STATES[state]),
  );

function domainTable(domains, total) {
  const states = STATES.filter((state) => total.gpus[state] > 0);
  const row = ({ name, level, nodes, slow_nodes, gpus }) => [
    name,
    [el("a.name", { href: varied({ domain: name }) }, name), " ", slow_nodes > 0 && badge(`${slow_nodes} slow`, "bad")],
    level,
    number(nodes),
    stateBar(gpus),
    ...states.map((state) => el("span", { class: gpus[state] ? `some-${state}` : "quiet" }, number(gpus[state]))),
  ];
  const titles = ["Domain", "Level", "#Nodes", "GPUs", ...states.map((state) => `#${capitalized(state)}`)];
  return el("div.domains", table(titles, domains.map(row)));
}

function stateBar(gpus) {
  const present = STATES.filter((state) => gpus[state] > 0);
  const part = (state) => el("i", { "data-state": state, style: `flex-grow: ${gpus[state]}` });
  const label = present.map((state) => `${number(gpus[state])} ${state}`).join(", ");
  return el("div.bar", { role: "img", "aria-label": label, title: label }, present.map(part));
}

function nodeSection({ nodes, matching_nodes, next }, state) {
  const cards = nodes.length > 0 ? el("div.nodes", nodes.map(nodeCard)) : empty("No node matches.");
  return section(
    "Nodes",
    [cards, pager(next)],
    el("span", extent(nodes.length, matching_nodes, "node"), state && quiet(` with ${state} GPUs`)),
    state && el("a", { href: varied({ state: null }) }, "Show all"),
    el("div.end", textFilter("Find by name", "name")),
  );
}

function nodeCard(node) {
  const { name, domain, gpus } = node;
  const counts = [...Map.groupBy(gpus, (state) => state)].map(([state, all]) => `${all.length} ${state}`);
  const swatches = gpus.map((state, gpu) => swatch(state, `GPU${gpu}: ${state}`));
  const badges = nodeBadges(node);
  return el(
    "a.card.node",
    { href: to("node", name), "data-key": name },
    el("span.title", el("b", name), badges.length > 0 ? badges : el("small", domain)),
    el("span.gpus", { role: "img", "aria-label": counts.join(", ") }, swatches),
  );
}

function nodeBadges({ state, silent, unconfirmed, slow, doctor_faults }) {
  const badges = [
    silent && badge("silent", "bad"),
    state !== "open" && badge(state, "warn"),
    unconfirmed && badge("unconfirmed", "warn"),
    slow && badge("slow", "bad"),
    doctor_faults > 0 && badge(counted(doctor_faults, "finding"), "bad"),
  ];
  return badges.filter(Boolean);
}
