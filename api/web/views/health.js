// The nodes that need an operator's attention, and why.

import { to } from "../address.js";
import { el } from "../dom.js";
import { sentence } from "../format.js";
import { badge, empty, extent, heading, link, pager, quiet, simulatedBadge, table } from "../parts.js";
import { get, nullIfGone, path } from "../service.js";
import { slowLinks } from "../speeds.js";

const PAGE_NODES = 20;

export async function health({ query: { domain, cursor } }) {
  const query = { domain, cursor, needs_attention: true, detailed: true, limit: PAGE_NODES };
  const { total, nodes, matching_nodes, next } = await get("overview", query);
  const rows = await Promise.all(nodes.map((node) => nodeRow(node).catch(nullIfGone)));
  const none = "No node is silent, cordoned or draining, has a fault, failed a test, or was measured slow.";
  return [
    heading(
      domain ? `Health of ${domain}` : "Health",
      el("span", extent(nodes.length, matching_nodes, "node"), quiet(" in need of attention")),
      simulatedBadge(total),
      domain && el("a", { href: to("health") }, "Show the whole cluster"),
    ),
    nodes.length > 0 ? el("div.health", table(["Node", "What is wrong"], rows.filter(Boolean))) : empty(none),
    pager(next),
    el("p.quiet", "A node is known to be slow only after ", el("code", "tightknit measure"), " has tested it."),
  ];
}

async function nodeRow({ name, domain, gpus, doctor_faults }) {
  const node = await get(path`nodes/${name}`);
  const { findings } = doctor_faults > 0 ? await get(path`nodes/${name}/inspection`) : { findings: [] };
  const problems = [
    node.agent === "silent" && problem("silent", "bad", "Its agent does not report, so it takes no jobs."),
    node.unconfirmed && problem("unconfirmed", "warn", "It was restored from a backup, and takes no jobs yet."),
    node.state !== "open" && problem(node.state, "warn", node.note ?? "No reason was given."),
    gpuFaults(node, gpus).map((text) => problem("faulty", "bad", text)),
    slowLinks(node).map((text) => problem("slow", "bad", text)),
    node.measured?.problem && problem("failed test", "warn", sentence(node.measured.problem)),
    findings
      .filter(({ severity }) => severity === "fault")
      .map(({ summary }) => problem("finding", "bad", sentence(summary))),
  ];
  return [name, [link("node", name), domain && el("div.quiet", domain)], problems];
}

const problem = (kind, tone, text) => el("div.problem", el("span", badge(kind, tone)), el("span", text));

function gpuFaults({ faults, mig_instances = [] }, gpuStates) {
  const texts = [];
  for (const [gpu, state] of gpuStates.entries()) {
    const reason = faults.find((fault) => fault.gpu === gpu)?.reason;
    if (state === "faulty") texts.push(`GPU${gpu}: ${reason ?? "the driver has lost it"}`);
  }
  for (const { gpu, profile, fault } of mig_instances) {
    if (fault && gpuStates[gpu] !== "faulty") texts.push(`GPU${gpu}, instance ${profile}: ${fault}`);
  }
  return texts;
}
