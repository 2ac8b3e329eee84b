// Shows the view that the address names.

import { current } from "./address.js";
import { forgetCaller, mayRead } from "./caller.js";
import { tickCountdowns } from "./countdown.js";
import { closeDialogs } from "./dialog.js";
import { el, update } from "./dom.js";
import { sentence } from "./format.js";
import { closeLog } from "./log.js";
import { empty, heading } from "./parts.js";
import { refreshNow, startRefreshing } from "./refresh.js";
import { showStatus } from "./status.js";
import { allocation, allocations } from "./views/allocations.js";
import { cluster } from "./views/cluster.js";
import { dryRun, refreshDryRun } from "./views/dry-run.js";
import { health } from "./views/health.js";
import { job } from "./views/job.js";
import { jobs } from "./views/jobs.js";
import { node } from "./views/node.js";
import { playground } from "./views/playground.js";
import { queues } from "./views/queues.js";
import { signIn } from "./views/sign-in.js";
import { usage } from "./views/usage.js";

/**
 * A view is drawn again after each event, and also every few seconds, since some things change
 * without one. One with `everyMs` is drawn at that interval instead.
 *
 * A form is drawn once and then kept, so that its input outlasts a visit to another view. Its
 * `refresh`, if it has one, is called in place of drawing it again.
 */
const VIEWS = new Map([
  ["cluster", { draw: cluster }],
  ["node", { draw: node, tab: "cluster" }],
  ["health", { draw: health }],
  ["queues", { draw: queues }],
  ["jobs", { draw: jobs }],
  ["job", { draw: job, tab: "jobs", everyMs: 0 }],
  ["allocations", { draw: allocations }],
  ["allocation", { draw: allocation, tab: "allocations" }],
  ["usage", { draw: usage, everyMs: 30_000 }],
  ["dry-run", { draw: dryRun, isForm: true, refresh: refreshDryRun }],
  ["playground", { draw: playground, isForm: true }],
]);
const SIGN_IN = { draw: () => signIn(signOutReason), isForm: true };
const UNKNOWN = { draw: () => notFound("this page has no such view") };

const MAX_AGE_MS = 3000;
const TICK_MS = 250;

const main = document.querySelector("main");
/** The elements of each form that has been shown. */
const keptForms = new Map();
let shown = null;
let signOutReason = null;

function isDue(ageMs, hasNews) {
  if (shown?.view.everyMs !== undefined) return ageMs >= shown.view.everyMs;
  return hasNews || ageMs >= MAX_AGE_MS;
}

async function draw() {
  const address = current();
  const view = mayRead() ? (VIEWS.get(address.view) ?? UNKNOWN) : SIGN_IN;
  const content = keptForms.get(view) ?? (await contentOf(view, address));
  await view.refresh?.(content);
  return () => show(view, address, content);
}

async function contentOf(view, address) {
  try {
    return await view.draw(address);
  } catch (error) {
    if (![400, 404, 422].includes(error.status)) throw error;
    return notFound(error.message);
  }
}

function show(view, address, content) {
  const subject = address.name || address.query.domain;
  if (view.isForm) keptForms.set(view, content);
  if (view !== shown?.view || subject !== shown.subject) enter(content);
  else if (!view.isForm) update(main, content);
  shown = { view, subject };

  document.title = `${main.querySelector("h1").textContent} · Tightknit`;
  const tab = view === SIGN_IN ? null : (view.tab ?? address.view);
  for (const link of document.querySelectorAll("#views a")) {
    link.ariaCurrent = link.hash === `#/${tab}` ? "page" : null;
  }
}

function enter(content) {
  main.replaceChildren();
  update(main, content);
  scrollTo(0, 0);
  const first = main.querySelector("[autofocus]") ?? (shown && main);
  first?.focus({ preventScroll: true });
}

const notFound = (cause) => [
  heading("Not found"),
  empty(sentence(cause), " ", el("a", { href: "#/cluster" }, "See the cluster")),
];

addEventListener("hashchange", () => {
  closeDialogs();
  closeLog();
  // A field that has the focus is not updated, and after Back it would show another search than the list.
  if (document.activeElement?.type === "search") document.activeElement.blur();
  refreshNow({ isNavigating: true });
});

// Nothing that one token has seen or typed may stay for the next.
addEventListener("tokenchange", (event) => {
  signOutReason = event.detail.reason;
  forgetCaller();
  closeDialogs();
  closeLog();
  keptForms.clear();
  main.replaceChildren();
  shown = null;
  refreshNow({ isNavigating: true });
  showStatus();
});

addEventListener("reload", () => refreshNow());
setInterval(showStatus, TICK_MS);
setInterval(tickCountdowns, TICK_MS);
startRefreshing({ isDue, draw, onChange: showStatus });
