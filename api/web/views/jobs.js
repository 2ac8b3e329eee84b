// The list of jobs and arrays.

import { to } from "../address.js";
import { el } from "../dom.js";
import { filterBar, queueFilter, textFilter, userFilter } from "../filters.js";
import { counted } from "../format.js";
import { jobStateFilter, jobTable } from "../job.js";
import { empty, extent, heading, pager, quiet, simulatedBadge } from "../parts.js";
import { get } from "../service.js";

const PAGE_JOBS = 50;

export async function jobs({ query: { search, user, queue, state, cursor } }) {
  const filters = { search, user, queue, state, cursor };
  const [page, queueList, { total }] = await Promise.all([
    get("jobs", { ...filters, count: true, limit: PAGE_JOBS }),
    get("queues"),
    get("overview", { limit: 1 }),
  ]);
  return [
    heading(
      "Jobs",
      el("span", extent(page.items.length, page.total, "job"), quiet(", newest first")),
      simulatedBadge(total),
    ),
    filterBar(
      textFilter("Search", "search", "Search by name, id or user"),
      userFilter(),
      jobStateFilter(),
      queueFilter(queueList),
    ),
    page.items.length > 0 ? jobTable(page.items) : await noJobs(filters),
    pager(page.next),
  ];
}

/** Also points to the allocations, since pods and `tightknit allocate` hold GPUs without a job. */
async function noJobs(filters) {
  const { search, user, queue } = filters;
  const { total } = await get("allocations", { search, user, queue, count: true, limit: 1 });
  const text = Object.values(filters).some(Boolean)
    ? "No job matches."
    : ["There is no job. Submit one with ", el("code", "tightknit submit"), "."];
  const allocations = el("a", { href: to("allocations", null, { search, user, queue }) }, counted(total, "allocation"));
  return empty(text, total > 0 && [" See also ", allocations, "."]);
}
