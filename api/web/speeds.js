// Shows the bandwidths that `tightknit measure` has stored for a node.

import { dateTime, rounded, sentence } from "./format.js";
import { badge, empty, quiet, section, table } from "./parts.js";

const LINKS = { gpus: "Between its GPUs", network: "To another node", uplink: "From its rack to another" };

function bandwidth(kilobytesPerSecond) {
  if (kilobytesPerSecond === null) return null;
  if (kilobytesPerSecond >= 1e6) return `${rounded(kilobytesPerSecond / 1e6)} GB/s`;
  return `${rounded(kilobytesPerSecond / 1e3)} MB/s`;
}

export function speedSection({ measured, simulated }) {
  if (!measured) return null;
  const row = (name) => {
    const { kilobytes_per_second, median, slow, measured_ms } = measured[name];
    const link = [LINKS[name], " ", slow && badge("slow", "bad")];
    return [name, link, bandwidth(kilobytes_per_second), bandwidth(median), dateTime(measured_ms)];
  };
  const names = Object.keys(LINKS).filter((name) => measured[name]);
  const titles = ["Allreduce", "#Bandwidth", "#Median of its kind", "Measured"];
  return section(
    "Measured bandwidth",
    names.length > 0 ? table(titles, names.map(row)) : empty("No test has given a result."),
    simulated && quiet("The GPUs are simulated, so host memory was timed."),
    measured.problem && quiet(sentence(measured.problem)),
  );
}

/** A sentence for each of a node's slow links. */
export function slowLinks({ measured }) {
  const names = Object.keys(LINKS).filter((name) => measured?.[name]?.slow);
  return names.map((name) => {
    const { kilobytes_per_second, median } = measured[name];
    const comparison = median ? `, where the median is ${bandwidth(median)}` : "";
    return `${LINKS[name]}: ${bandwidth(kilobytes_per_second)}${comparison}.`;
  });
}
