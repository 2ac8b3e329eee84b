// Shows the service's picture of a node, with marks on its GPUs.

import { el } from "./dom.js";
import { button } from "./parts.js";

/** The service escapes all text in its pictures, and nothing else is ever parsed as markup. */
const markup = globalThis.trustedTypes?.createPolicy("picture", { createHTML: (text) => text });

/** The height of the picture's own heading, which the caption replaces. */
const HEADING_HEIGHT = 56;
/** A wider picture is shrunk on any screen, and so always gets its zoom button. */
const MAX_UNSCALED_WIDTH = 1200;
const MAX_LABEL_CHARS = 11;
/** The baselines of the text in a GPU's box, without and with a warning. */
const BASELINES = { plain: [21, 38], withWarning: [15, 29, 42] };

/**
 * Each mark has `gpus`, a `label` to write on them and a `tone` for the style sheet, and may have a
 * `warning` to write below. A later mark replaces an earlier one. If a mark `isSet`, the NVLinks
 * between its GPUs take its tone.
 */
export function picture(text, marks, nodeName) {
  const parsed = new DOMParser().parseFromString(markup?.createHTML(text) ?? text, "text/html");
  const svg = parsed.querySelector("svg");
  const caption = svg.querySelector("title").textContent;
  const width = Number(svg.getAttribute("width"));
  removeHeading(svg);

  const markOf = new Map(marks.flatMap((mark) => mark.gpus.map((gpu) => [gpu, mark])));
  for (const [gpu, mark] of markOf) paintGpu(svg, gpu, mark);
  paintLinks(svg, markOf);
  svg.ariaLabel = [`Links of ${caption}`, ...describe(markOf)].join(", ");

  const title = el("span", nodeName && `${nodeName}: `, caption);
  const attributes = { class: width > MAX_UNSCALED_WIDTH && "large" };
  return el("figure.card.picture", attributes, el("figcaption", title, zoomButton()), el("div", svg));
}

function removeHeading(svg) {
  for (const part of svg.querySelectorAll("title, .heading, .paper")) part.remove();
  const height = Number(svg.getAttribute("height")) - HEADING_HEIGHT;
  svg.setAttribute("viewBox", `0 ${HEADING_HEIGHT} ${svg.getAttribute("width")} ${height}`);
  svg.removeAttribute("height");
}

/** The zoom is a class of the body, so that it outlasts updates. The style sheet shows one of the labels. */
function zoomButton() {
  const labels = [el("span.zoom-in", "Zoom in"), el("span.zoom-out", "Zoom out")];
  return button(labels, () => document.body.classList.toggle("zoomed"));
}

function paintGpu(svg, gpu, { label, warning, tone }) {
  const [box, title, detail] = svg.querySelectorAll(`.gpu.gpu-${gpu}`);
  // The node may have been replaced between two replies.
  if (!box) return;
  detail?.remove();
  box.dataset.tone = tone;

  const line = (kind, text) => {
    const element = title.cloneNode();
    element.classList.add(kind);
    element.textContent = shortened(text);
    return element;
  };
  const lines = [line("label", label)];
  if (warning) lines.push(line("warning", warning));
  title.after(...lines);

  const top = Number(box.getAttribute("y"));
  const baselines = warning ? BASELINES.withWarning : BASELINES.plain;
  [title, ...lines].forEach((text, index) => text.setAttribute("y", top + baselines[index]));
}

/** Keeps the end, where names most often differ. */
function shortened(text) {
  const letters = [...text];
  if (letters.length <= MAX_LABEL_CHARS) return text;
  return `…${letters.slice(1 - MAX_LABEL_CHARS).join("")}`;
}

function paintLinks(svg, markOf) {
  for (const line of svg.querySelectorAll(".nvlink")) {
    const gpuClasses = [...line.classList].slice(1);
    const ends = gpuClasses.map((name) => markOf.get(Number(name.replace("gpu-", ""))));
    const [mark] = ends;
    const isWithinSet = mark?.isSet && mark.gpus.length > 1 && ends.every((end) => end === mark);
    if (!isWithinSet) continue;
    line.dataset.tone = mark.tone;
    // This draws the line over the other lines, and still under the boxes.
    line.parentNode.insertBefore(line, svg.querySelector("rect"));
  }
}

/** The marks in words, for a screen reader. */
function describe(markOf) {
  const byGpu = [...markOf].sort(([a], [b]) => a - b);
  return byGpu.map(([gpu, { label, warning }]) => [`GPU${gpu}`, label, warning].filter(Boolean).join(" "));
}
