// Draws stacked columns over time. They are HTML, not SVG, so that the labels keep their size on a phone.

import { el } from "./dom.js";
import { rounded } from "./format.js";

const GRID_LINES = 4;
const ROUND_FACTORS = [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10];
const MAX_TIME_LABELS = 4;

/**
 * `times` has a label for each column. Each of `series` has a `name`, a `tone` for the style sheet,
 * and `values` with one number for each column.
 */
export function stackedPlot({ title, times, series }) {
  const totals = times.map((_, step) => series.reduce((sum, { values }) => sum + values[step], 0));
  const peak = Math.max(...totals);
  const top = GRID_LINES * roundStep(peak / GRID_LINES);

  const column = (time, step) => {
    const used = series.filter(({ values }) => values[step] > 0);
    const part = ({ tone, values }) => el("i", { "data-tone": tone, style: `height: ${(100 * values[step]) / top}%` });
    const tooltip = [time, ...used.map(({ name, values }) => `${name}: ${rounded(values[step])}`)];
    return el("div", { title: tooltip.join("\n") }, used.map(part));
  };
  const summary = `${title} from ${times[0]} to ${times.at(-1)}, with a peak of ${rounded(peak)}`;
  const legendEntry = ({ name, tone }) => el("span", el("i.swatch", { "data-tone": tone }), name);
  return el(
    "figure.card.plot",
    el("figcaption", title),
    valueAxis(top),
    el("div.columns", { role: "img", "aria-label": summary }, times.map(column)),
    timeAxis(times),
    el("p.legend", series.map(legendEntry)),
  );
}

/** The least round number that is at least `value`, give or take a rounding error. */
function roundStep(value) {
  if (value <= 0) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ROUND_FACTORS.find((factor) => factor * power >= value * 0.9999);
}

function valueAxis(top) {
  const values = Array.from({ length: GRID_LINES + 1 }, (_, line) => (top * line) / GRID_LINES);
  const labels = values.map((value) => el("span", rounded(value)));
  return el("div.values", { "aria-hidden": "true" }, labels);
}

/** Each label starts at the left edge of its column. */
function timeAxis(times) {
  const stride = Math.ceil(times.length / MAX_TIME_LABELS);
  const labels = [];
  for (let step = 0; step < times.length; step += stride) {
    const columns = Math.min(stride, times.length - step);
    labels.push(el("span", { style: `width: ${(100 * columns) / times.length}%` }, times[step]));
  }
  return el("div.times", { "aria-hidden": "true" }, labels);
}
