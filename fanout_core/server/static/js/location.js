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
function linkWith(changes) {
  const { path, query } = here();
  return link(path, { ...query, ...changes });
}

/** Go to `linkWith(changes)`. */
export function change(changes) {
  location.assign(linkWith(changes));
}

/** As `change`, but Back skips the place that is left. So one press leaves a task, whatever was opened in it. */
export function adjust(changes) {
  history.replaceState(history.state, "", linkWith(changes));
  dispatchEvent(new HashChangeEvent("hashchange"));
}

/** The attributes of a link that adjusts, and that still opens in a new tab. */
export function adjusting(changes, afterwards = () => {}) {
  function onclick(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    adjust(changes);
    afterwards();
  }
  return { href: linkWith(changes), onclick };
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
