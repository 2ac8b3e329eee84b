// The small pieces that all views are made of.

import { current, to, varied } from "./address.js";
import { el } from "./dom.js";
import { counted, number, sentence } from "./format.js";

/** On a phone, a table with more columns than this is shown as a list of cards. */
const MAX_PHONE_COLUMNS = 3;

export const link = (view, name, text = name) => el("a.name", { href: to(view, name) }, text);
export const button = (label, onclick, attributes = {}) =>
  el("button", { type: "button", onclick, ...attributes }, label);
export const badge = (text, tone = "plain") => el("span.badge", { class: tone }, text);
export const quiet = (...content) => el("span.quiet", content);
export const empty = (...content) => el("p.empty", content);
export const failure = (error) => el("p.failure", { role: "alert" }, sentence(error.message));

/** For the `total` of an overview. */
export function simulatedBadge({ nodes, simulated_nodes: count }) {
  if (count === 0) return null;
  return badge(count === nodes ? "simulated" : counted(count, "simulated node"), "warn");
}

/** Such as "50 of 141 jobs", or without a noun "50 of 141". */
export function extent(shown, all, noun) {
  return quiet(shown < all && `${number(shown)} of `, noun ? counted(all, noun) : number(all));
}

/** Shows what a message of the service has between backticks as code. */
export function withCode(text) {
  return text.split("`").map((part, index) => (index % 2 === 1 ? el("code", part) : part));
}

export const commaSeparated = (items) => items.map((item, index) => [index > 0 && ", ", item]);

export const heading = (title, ...beside) => el("div.heading", { "data-key": "heading" }, el("h1", title), beside);

export const section = (title, content, ...beside) =>
  el("section", { "data-key": title, "aria-label": title }, el("div.heading", el("h2", title), beside), content);

/** Links to the cluster and to these domains, outermost first. */
export function trail(domains) {
  const { state } = current().query;
  const step = (domain) => el("a", { href: to("cluster", null, { domain, state }) }, domain ?? "Cluster");
  return el("nav.trail", { "aria-label": "Enclosing domains" }, [null, ...domains].map(step));
}

/** A title that starts with `#` is that of a column of numbers. A row is its key, then its cells. */
export function table(titles, rows) {
  const columns = titles.map((title) => ({ label: title.replace("#", ""), style: title.startsWith("#") && "number" }));
  const header = ({ label, style }) => el("th", { class: style }, label);
  const cell = (content, index) => {
    const { label, style } = columns[index];
    return el("td", { class: style, "data-label": label }, el("div", content));
  };
  const row = ([key, ...cells]) => el("tr", { "data-key": key }, cells.map(cell));
  const content = el("table", el("thead", el("tr", columns.map(header))), el("tbody", rows.map(row)));
  return el("div.table", { class: titles.length > MAX_PHONE_COLUMNS && "wide" }, content);
}

/** Terms and their values. A term without a value is left out. */
export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value && value.length !== 0);
  const fact = ([term, value]) => el("div", { "data-key": term }, el("dt", term), el("dd", value));
  return el("dl.facts", given.map(fact));
}

export function pager(next) {
  const onclick = (event) => event.target.closest("section, body").scrollIntoView();
  const step = (label, cursor) => el("a", { href: varied({ cursor }), onclick, "data-key": label }, label);
  return el("p.pager", current().query.cursor && step("First page", null), next && step("Next page", next));
}
