// Shows what `tightknit doctor` finds in a node's topology.

import { el } from "./dom.js";
import { sentence } from "./format.js";
import { badge, empty, facts, section, withCode } from "./parts.js";

export function findingSection(findings) {
  const content = findings.length > 0 ? findings.map(findingCard) : empty("Nothing is wrong with its topology.");
  return section("Doctor's findings", content);
}

function findingCard({ severity, summary, evidence, cost, fix }) {
  const title = el("h3", badge(severity, severity === "fault" ? "bad" : "warn"), " ", sentence(summary));
  return el(
    "article.card",
    title,
    facts({ Evidence: sentence(evidence), Effect: sentence(cost), Fix: withCode(sentence(fix)) }),
  );
}
