// What is shown is all in the address, as `#/view/name?query`, so that it can be linked and gone back to.

import { path, search } from "./service.js";

export function current() {
  const [, view, name, query] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)(.*)$/s);
  const fields = [...new URLSearchParams(query)].filter(([, value]) => value !== "");
  return { view: view || "cluster", name: decoded(name), query: Object.fromEntries(fields) };
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

export const to = (view, name, query = {}) => (name ? path`#/${view}/${name}` : `#/${view}`) + search(query);

/** This address with another query. Unless a cursor is given, it is that of the first page. */
export function varied(changes) {
  const { view, name, query } = current();
  return to(view, name, { ...query, cursor: null, ...changes });
}

/** Asks for what is shown to be fetched again now. */
export const reload = () => dispatchEvent(new Event("reload"));
