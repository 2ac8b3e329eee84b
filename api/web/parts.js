// The small pieces that all views are made of.

import { current, to, varied } from "./address.js";
import { el } from "./dom.js";

export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** The service's messages are fragments, as a command prints them. */
export const sentence = (text) =>
  text.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1)).replace(/\.?$/, ".");

/** As `--free` takes them: `0,1,4-7`. */
export function gpuList(gpus) {
  const runs = [];
  for (const gpu of gpus.toSorted((a, b) => a - b)) {
    if (runs.at(-1)?.at(-1) === gpu - 1) runs.at(-1).push(gpu);
    else runs.push([gpu]);
  }
  return runs.map((run) => (run.length > 2 ? `${run[0]}-${run.at(-1)}` : run)).join(",");
}

export const link = (view, name) => el("a.name", { href: to(view, name) }, name);
export const button = (label, onclick, attributes = {}) =>
  el("button", { type: "button", onclick, ...attributes }, label);
export const badge = (text, tone = "plain") => el("span.badge", { class: tone }, text);
export const simulatedBadge = ({ nodes, simulated_nodes: count }) =>
  count > 0 && badge(count === nodes ? "simulated" : counted(count, "simulated node"), "warn");
export const empty = (...content) => el("p.empty", content);
export const failure = (error) => el("p.failure", { role: "alert" }, sentence(error.message));

export const extent = (shown, all, ...more) =>
  el("span.quiet", shown < all && `${number(shown)} of `, number(all), more);

export const heading = (title, ...beside) => el("div.heading", { "data-key": "heading" }, el("h1", title), beside);

export const section = (title, content, ...beside) =>
  el("section", { "data-key": title, "aria-label": title }, el("div.heading", el("h2", title), beside), content);

/** The way down to a domain or node through these domains, outermost first. */
export function trail(domains) {
  const step = (domain) =>
    el("a", { href: to("cluster", null, { domain, state: current().query.state }) }, domain ?? "Cluster");
  return el("nav.trail", { "aria-label": "Domains around it" }, [null, ...domains].map(step));
}

/** A title that starts with `#` is that of a column of numbers. A row is its key, then its cells. */
export function table(titles, rows) {
  const cell = (tag) => (content, column) => el(tag, { class: titles[column][0] === "#" && "number" }, content);
  return el(
    "div.table",
    el(
      "table",
      el("thead", el("tr", titles.map((title) => title.replace("#", "")).map(cell("th")))),
      el(
        "tbody",
        rows.map(([key, ...cells]) => el("tr", { "data-key": key }, cells.map(cell("td")))),
      ),
    ),
  );
}

/** Terms and their values. A term without one is left out. */
export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value && value.length !== 0);
  return el(
    "dl.facts",
    given.map(([term, value]) => el("div", { "data-key": term }, el("dt", term), el("dd", value))),
  );
}

export function pager(next) {
  const { cursor } = current().query;
  const onclick = (event) => event.target.closest("section, body").scrollIntoView();
  const step = (label, cursor) => el("a", { href: varied({ cursor }), onclick, "data-key": label }, label);
  return el("p.pager", cursor && step("First page", null), next && step("Next page", next));
}
