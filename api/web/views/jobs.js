// The live jobs, and one of them.

import { releaseButton } from "../actions.js";
import { varied } from "../address.js";
import { account, jobTable, stateBadge } from "../allocation.js";
import { el } from "../dom.js";
import { choice } from "../forms.js";
import { empty, heading, pager, simulatedBadge } from "../parts.js";
import { get, path } from "../service.js";
import { leaves } from "./queues.js";

const PAGE_JOBS = 50;

export async function jobs({ query: { queue, waiting, cursor } }) {
  const [page, queues, { total }] = await Promise.all([
    get("allocations", { queue, waiting, cursor, limit: PAGE_JOBS }),
    get("queues"),
    get("overview", { limit: 1 }),
  ]);
  const filter = (label, name, chosen, options) =>
    choice(
      label,
      { onchange: (event) => location.assign(varied({ [name]: event.target.value })) },
      [["", "All"], ...options],
      chosen,
    );
  const filters = el(
    "div.filters.end",
    filter("State", "waiting", waiting, [
      ["false", "Holding GPUs"],
      ["true", "Waiting"],
    ]),
    filter(
      "Queue",
      "queue",
      queue,
      leaves(queues).map((name) => [name, name]),
    ),
  );
  const none =
    queue || waiting || cursor
      ? "No job matches."
      : ["There is no job. Ask for GPUs with ", el("code", "tightknit allocate --gpus 2"), "."];
  return [
    heading("Jobs", el("span.quiet", "oldest first"), simulatedBadge(total), filters),
    page.items.length ? jobTable(page.items) : empty(none),
    pager(page.next),
  ];
}

export async function job({ name }) {
  const job = await get(path`allocations/${name}/explain`);
  return [heading(`Job ${job.id}`, stateBadge(job), el("div.end", releaseButton(job))), account(job)];
}
