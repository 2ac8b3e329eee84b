// Shows the view that the address names, and keeps it up to date.

import { current } from "./address.js";
import { el, update } from "./dom.js";
import { follow } from "./events.js";
import { badge, button, empty, heading, sentence } from "./parts.js";
import { Problem, caller, identify, mayRead, setToken } from "./service.js";
import { cluster } from "./views/cluster.js";
import { dryRun } from "./views/dry-run.js";
import { job, jobs } from "./views/jobs.js";
import { node } from "./views/node.js";
import { playground } from "./views/playground.js";
import { queues } from "./views/queues.js";
import { signIn } from "./views/sign-in.js";

/** A form is drawn once, and then belongs to the visitor. */
const VIEWS = new Map([
  ["cluster", { draw: cluster }],
  ["node", { draw: node, tab: "cluster" }],
  ["queues", { draw: queues }],
  ["jobs", { draw: jobs }],
  ["job", { draw: job, tab: "jobs" }],
  ["dry-run", { draw: dryRun, isForm: true }],
  ["playground", { draw: playground, isForm: true }],
]);
const SIGN_IN = { draw: signIn, isForm: true };
const UNKNOWN = { draw: () => missing("this page has no such view") };

const MIN_REST_MS = 500;
const MAX_REST_MS = 10_000;
/** An update is followed by this many times its own time of rest, so a slow service is asked less. */
const REST_FACTOR = 4;

const main = document.querySelector("main");
const feed = { stop: null, isUp: false, isPaused: false };
let shown = null;
let latestTurn = 0;
let isStale = false;
let isCatchingUp = false;

async function show() {
  const turn = ++latestTurn;
  const next = await drawn().catch((error) => ({ error }));
  if (turn !== latestTurn) return;
  const { error } = next;
  if (error?.status === 401 && mayRead()) return signOut();
  if (error) {
    const age = main.children.length > 1 ? " What is shown may be out of date." : "";
    update(document.querySelector("#trouble"), el("p", sentence(error.message), age));
    if (!(error instanceof Problem)) reportError(error);
    // Otherwise the event stream brings the next try.
    if (!mayRead()) setTimeout(show, MAX_REST_MS);
  } else {
    update(document.querySelector("#trouble"));
    place(next);
  }
  tend();
}

async function drawn() {
  // The stream also ends when the token is revoked, which a form would never notice.
  if (!mayRead() || !feed.isUp) await identify();
  const address = current();
  const view = mayRead() ? (VIEWS.get(address.view) ?? UNKNOWN) : SIGN_IN;
  const next = {
    view,
    subject: address.name || address.query.domain,
    tab: view === SIGN_IN ? null : (view.tab ?? address.view),
  };
  if (view.isForm && view === shown?.view) return next;
  try {
    return { ...next, content: await view.draw(address) };
  } catch (error) {
    if (![400, 404, 422].includes(error.status)) throw error;
    return { ...next, content: missing(error.message) };
  }
}

function place({ view, subject, tab, content }) {
  if (!content) return;
  if (view === shown?.view && subject === shown.subject) {
    update(main, content);
  } else {
    main.replaceChildren();
    update(main, content);
    scrollTo(0, 0);
    const first = main.querySelector("[autofocus]") ?? (shown && main);
    first?.focus({ preventScroll: true });
  }
  shown = { view, subject };
  document.title = `${main.querySelector("h1").textContent} · Tightknit`;
  for (const link of document.querySelectorAll("#views a")) {
    link.ariaCurrent = link.hash === `#/${tab}` ? "page" : null;
  }
}

const missing = (cause) => [
  heading("Not found"),
  empty(sentence(cause), " ", el("a", { href: "#/cluster" }, "See the cluster")),
];

async function catchUp() {
  isStale = true;
  if (isCatchingUp) return;
  isCatchingUp = true;
  while (isStale && feed.stop) {
    isStale = false;
    const start = performance.now();
    await show();
    const rest = Math.min(MAX_REST_MS, MIN_REST_MS + REST_FACTOR * (performance.now() - start));
    await new Promise((resolve) => setTimeout(resolve, rest));
  }
  isCatchingUp = false;
}

/** Follows the events only while someone looks: a browser has just six connections for all its tabs. */
function tend() {
  const isWanted = mayRead() && !feed.isPaused && !document.hidden;
  if (isWanted) {
    feed.stop ??= follow((isUp) => {
      feed.isUp = isUp;
      catchUp();
    });
  } else {
    feed.stop?.();
    Object.assign(feed, { stop: null, isUp: false });
  }
  const state = feed.isPaused ? "Paused" : feed.isUp ? "Live" : "Connecting";
  const togglePause = () => {
    feed.isPaused = !feed.isPaused;
    tend();
  };
  update(
    document.querySelector("#standing"),
    mayRead() && [
      el("span.feed", { role: "status", "data-state": state }, state),
      button(feed.isPaused ? "Resume" : "Pause", togglePause),
      caller.name && [el("span", caller.name), badge(caller.role), button("Sign out", signOut)],
    ],
  );
}

function signOut() {
  setToken(null);
  main.replaceChildren();
  shown = null;
  tend();
  return show();
}

addEventListener("hashchange", show);
addEventListener("reload", show);
document.addEventListener("visibilitychange", tend);
show();
