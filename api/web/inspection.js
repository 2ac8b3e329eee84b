// A node's picture with its GPUs marked, and the doctor's findings.

import { el } from "./dom.js";
import { badge, empty, facts, section, sentence } from "./parts.js";

/** The service escapes all text in its pictures, and nothing else is ever parsed. */
const markup = globalThis.trustedTypes?.createPolicy("picture", { createHTML: (text) => text });

/** The picture's own heading takes this much, and the caption stands in for it. */
const HEADING_HEIGHT = 56;
/** A wider picture scrolls, so that its text stays readable. */
const LEAST_SCALE = 0.6;
const MAX_LABEL_CHARS = 11;

/**
 * Each mark has `gpus`, a `label` to write on them and a `tone` for the style sheet. A later mark
 * covers an earlier one. The NVLinks within a mark that `isSet` take its tone.
 */
export function picture(text, marks, name) {
  const svg = new DOMParser().parseFromString(markup?.createHTML(text) ?? text, "text/html").querySelector("svg");
  const caption = svg.querySelector("title").textContent;
  svg.querySelectorAll("title, .heading, .paper").forEach((part) => part.remove());
  const [width, height] = ["width", "height"].map((name) => Number(svg.getAttribute(name)));
  svg.setAttribute("viewBox", `0 ${HEADING_HEIGHT} ${width} ${height - HEADING_HEIGHT}`);
  svg.removeAttribute("height");
  svg.style.minWidth = `${width * LEAST_SCALE}px`;

  const markOf = new Map(marks.flatMap((mark) => mark.gpus.map((gpu) => [gpu, mark])));
  markOf.forEach((mark, gpu) => paint(svg, gpu, mark));
  for (const line of svg.querySelectorAll(".nvlink")) {
    const ends = [...line.classList].slice(1).map((name) => markOf.get(Number(name.replace("gpu-", ""))));
    if (ends[0]?.isSet && ends[0].gpus.length > 1 && ends.every((end) => end === ends[0])) {
      line.dataset.tone = ends[0].tone;
      line.parentNode.insertBefore(line, svg.querySelector("rect"));
    }
  }
  const spoken = [...markOf].sort(([a], [b]) => a - b).map(([gpu, { label }]) => `GPU${gpu} ${label}`);
  svg.ariaLabel = [`Links of ${caption}`, ...spoken].join(", ");
  return el("figure.card.picture", el("figcaption", name && `${name}: `, caption), el("div", svg));
}

function paint(svg, gpu, { label, tone }) {
  const [box, title, detail] = svg.querySelectorAll(`.gpu.gpu-${gpu}`);
  // The node may have been replaced between the two replies.
  if (!box) return;
  detail?.remove();
  const [top, line] = [Number(box.getAttribute("y")), title.cloneNode()];
  title.setAttribute("y", top + 21);
  line.setAttribute("y", top + 38);
  line.classList.add("label");
  const letters = [...label];
  line.textContent = letters.length > MAX_LABEL_CHARS ? `…${letters.slice(1 - MAX_LABEL_CHARS).join("")}` : label;
  title.after(line);
  box.dataset.tone = tone;
}

export function findings(all) {
  const one = ({ severity, summary, evidence, cost, fix }) =>
    el(
      "article.card",
      el("h3", badge(severity, severity === "fault" ? "bad" : "warn"), " ", sentence(summary)),
      facts({ Evidence: sentence(evidence), Cost: sentence(cost), Fix: sentence(fix) }),
    );
  return section("Doctor's findings", all.length ? all.map(one) : empty("Nothing is wrong with its links."));
}
