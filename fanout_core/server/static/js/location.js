// The part of the URL after "#", which holds the view and its filters, so that anything on screen can be linked to.

import { address } from "./api.js";

export function here() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  return { path: path || "tasks", query: Object.fromEntries(new URLSearchParams(query)) };
}

export function link(path, query) {
  return `#/${address(path, query)}`;
}

/** A link to this view with some of its query changed. Null removes a value. */
export function linkWith(changes) {
  const { path, query } = here();
  return link(path, { ...query, ...changes });
}

/** Go to `linkWith(changes)`. With `replace`, the Back button skips the place that is left. */
export function change(changes, { replace = false } = {}) {
  if (replace) location.replace(linkWith(changes));
  else location.assign(linkWith(changes));
}

/** Call `changed` now, and whenever one of these values of the query changes, until `life` is aborted. */
export function watch(life, names, changed) {
  let seen;
  function check() {
    const { query } = here();
    const values = JSON.stringify(names.map((name) => query[name]));
    if (values === seen) return;
    seen = values;
    changed(query);
  }
  addEventListener("hashchange", check, { signal: life });
  check();
}
