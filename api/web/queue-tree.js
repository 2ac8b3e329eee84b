// Questions about the tree of queues, as `GET /v1/queues` lists it: a parent before its children.

import { caller } from "./caller.js";

/** The names of the queues that take jobs. */
export function leafQueues({ items }) {
  const parents = new Set(items.map((queue) => queue.parent));
  return items.map((queue) => queue.name).filter((name) => !parents.has(name));
}

/** Those of the leaves that the visitor's token may use. */
export function usableQueues(queueList) {
  if (caller.role !== "user" || caller.queues.includes("*")) return leafQueues(queueList);
  // A token may list a queue by a dotted path, whose last part is the queue's name.
  const usable = new Set(caller.queues.map((listed) => listed.split(".").at(-1)));
  for (const { name, parent } of queueList.items) {
    if (usable.has(parent)) usable.add(name);
  }
  return leafQueues(queueList).filter((name) => usable.has(name));
}
