// The live allocations, and one of them.

import { releaseButton } from "../actions.js";
import { allocationBadges, allocationFacts, allocationTable, containerSection } from "../allocation.js";
import { el } from "../dom.js";
import { choiceFilter, filterBar, queueFilter, textFilter, userFilter } from "../filters.js";
import { empty, extent, heading, pager, quiet, simulatedBadge } from "../parts.js";
import { get, path } from "../service.js";

const PAGE_ALLOCATIONS = 50;
const STATES = [
  ["", "All"],
  ["false", "Holding GPUs"],
  ["true", "Queued"],
];

export async function allocations({ query: { search, user, queue, waiting, cursor } }) {
  const filters = { search, user, queue, waiting, cursor };
  const [page, queueList, { total }] = await Promise.all([
    get("allocations", { ...filters, count: true, limit: PAGE_ALLOCATIONS }),
    get("queues"),
    get("overview", { limit: 1 }),
  ]);
  const none = Object.values(filters).some(Boolean)
    ? "No allocation matches."
    : ["Nothing is allocated. Ask for GPUs with ", el("code", "tightknit allocate --gpus 2"), "."];
  return [
    heading(
      "Allocations",
      el("span", extent(page.items.length, page.total, "allocation"), quiet(", oldest first")),
      simulatedBadge(total),
    ),
    filterBar(
      textFilter("Search", "search", "Search by id, job name or user"),
      userFilter(),
      choiceFilter("State", "waiting", STATES),
      queueFilter(queueList),
    ),
    page.items.length > 0 ? allocationTable(page.items) : empty(none),
    pager(page.next),
  ];
}

export async function allocation({ name }) {
  const allocation = await get(path`allocations/${name}/explain`);
  return [
    heading(`Allocation ${allocation.id}`, allocationBadges(allocation), el("div.end", releaseButton(allocation))),
    allocationFacts(allocation),
    containerSection(allocation),
  ];
}
