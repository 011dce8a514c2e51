// A task's items: searched, filtered, paged, and selected for a redo.

import { get } from "../api.js";
import { showLinkedCheck } from "../checking/checker.js";
import { remainingBar } from "../checking/remaining.js";
import { askedFields } from "../checking/value_input.js";
import { h, update } from "../dom.js";
import { count, plain } from "../format.js";
import { adjust, adjusting, here, watch } from "../location.js";
import { allOr, select } from "../parts/form.js";
import { pager } from "../parts/pager.js";
import { empty, loading } from "../parts/table.js";
import { poll, restAfter } from "../polling.js";
import { askToRedo } from "./editing.js";
import { showLinkedItem } from "./item.js";
import { itemTable, toRow } from "./item_table.js";

const PAGE = 25;
const POLL_MS = 2000;
const TYPING_MS = 250; // A search starts after this long without a key.
const STATES = ["pending", "processing", "succeeded", "failed", "cancelled"];
const TO_CHECK = "check"; // In place of a state: the results that have answers to check.
const NO_FILTER = { q: null, state: null, error: null, cursor: null };

export function goToItems() {
  document.getElementById("items").focus();
  document.getElementById("items").scrollIntoView();
}

/** A link to the items that pass a filter. */
export function itemsLink(filter, text) {
  return h("a", adjusting({ ...NO_FILTER, ...filter }, goToItems), text);
}

/** `task()` gives the task as it is now, and `steered` gets it after a redo. */
export function itemsPanel(life, task, steered) {
  const search = h("input", {
    type: "search",
    maxlength: 200,
    placeholder: "Search items",
    "aria-label": "Search items",
  });
  const state = select({ "aria-label": "Item state" }, allOr("All states", STATES));
  const toCheck = h("option", { value: TO_CHECK, hidden: true }, "answers to check");
  const errorFilter = h("div", { class: "row" });
  const selection = h("div", { class: "row selection" });
  const body = h("div", {}, loading());
  const pages = pager("Pages of items", adjust);
  const remaining = remainingBar(life, task, () => reloadPage());
  const selected = new Set();
  let typing;
  let asked = true; // The filter has changed, and what is on screen does not answer it.

  const reloadPage = poll(life, POLL_MS, async (signal) => {
    const { id, closed_at, total, parent, rerun_of } = task();
    const { q, state, error, cursor } = here().query;
    const scanned = (upto) =>
      asked && update(body, loading(`Searched ${count(upto)} of ${count(total ?? upto)} items…`));
    const began = performance.now();
    let page;
    try {
      page = await readPage(id, { q: q?.trim(), state, error }, cursor, signal, scanned);
    } catch (fault) {
      if (fault.status !== 422) throw fault;
      update(body, empty("This link has a wrong filter", `${plain(fault.message)}. `, itemsLink({}, "See all items")));
      return Infinity;
    }
    const { rows, next } = page;
    if (rerun_of) await markChanges(id, rows, signal);
    asked = false;
    if (state === TO_CHECK || rows.some((row) => row.answers) || askedFields(task()).size) {
      toCheck.hidden = false;
      remaining.start();
    }
    update(
      body,
      rows.length
        ? itemTable(rows, parent ? null : selected, drawSelection)
        : nothing(task(), q || state || error || cursor),
    );
    pages.show(next);
    // A full page of successes changes only by an edit, for which the view calls `reload`.
    const final =
      rows.length === PAGE && !state && !q && rows.every((row) => row.state === "succeeded" && !row.on_item_error);
    if (closed_at || final) return Infinity;
    return q || error || state === TO_CHECK ? restAfter(began, POLL_MS) : POLL_MS;
  });

  function drawSelection() {
    const redo = () => askToRedo(task(), [...selected], [], (answer) => clearSelection() || redone(answer));
    update(
      selection,
      selected.size > 0 && [
        h("button", { class: "primary", onclick: redo }, `Redo ${count(selected.size)} selected`),
        h("button", { class: "quiet", onclick: clearSelection }, "Select none"),
      ],
    );
  }

  function clearSelection() {
    selected.clear();
    drawSelection();
    reloadPage();
  }

  function redone(answer) {
    steered(answer);
    reload();
  }

  function reload() {
    reloadPage();
    reloadItem();
    remaining.reload();
  }

  search.oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(() => {
      typing = null;
      adjust({ q: search.value, cursor: null });
    }, TYPING_MS);
  };
  search.onkeydown = ({ key }) => void (key === "Enter" && reloadPage());
  state.append(toCheck);
  state.onchange = () => adjust({ state: state.value, error: null, cursor: null });
  life.addEventListener("abort", () => clearTimeout(typing));

  watch(life, ["q", "state", "error", "cursor"], (query) => {
    if (!typing) search.value = query.q ?? "";
    state.value = query.state ?? "";
    const clear = h("button", { onclick: () => adjust({ error: null, state: null, cursor: null }) }, "Clear filter");
    update(errorFilter, query.error && ["With the error", h("code", { class: "bad" }, query.error), clear]);
    asked = true;
    reloadPage();
  });
  const reloadItem = showLinkedItem(life, task, redone);
  showLinkedCheck(life, task, reload);

  const filters = h("div", { class: "row filters" }, search, state);
  const heading = h("div", { class: "row spread" }, h("h2", {}, "Items"), filters);
  const attributes = { id: "items", class: "card stack", "aria-label": "Items", tabindex: -1 };
  const element = h("section", attributes, heading, errorFilter, body, selection, pages.element);
  return { element, toCheck: remaining.element, reload };
}

/** The server stops searching after a moment, so one page may take many requests. An exact key comes first of all. */
async function readPage(id, { q, state, error }, cursor, signal, scanned) {
  const filter = state === TO_CHECK ? { error, to_check: true } : { error, state };
  const read = async (query) => {
    const { items, next_cursor } = await get(`tasks/${id}/items`, { ...filter, ...query, brief: true }, signal);
    return [items.map(toRow), next_cursor];
  };
  const [exact] = q && !cursor ? await read({ key: q }) : [[]];
  const rows = [];
  for (;;) {
    const [found, next] = await read({ q, cursor, limit: PAGE - rows.length });
    rows.push(...found.filter((row) => row.key !== q));
    if (next === null || rows.length === PAGE) return { rows: [...exact, ...rows], next };
    scanned(Number((cursor = next)) + 1);
  }
}

/** Give each row its `changes` from the first task of a rerun, by column. */
async function markChanges(id, rows, signal) {
  const positions = rows.flatMap((row) => (row.state === "succeeded" ? `position=${row.position}` : []));
  if (!positions.length) return;
  const { differences } = await get(`tasks/${id}/changes?${positions.join("&")}`, {}, signal);
  for (const row of rows) {
    row.changes = new Map(differences.filter(({ key }) => key === row.key).map((each) => [each.column, each]));
  }
}

function nothing(task, filtered) {
  if (filtered) return empty("No item matches", itemsLink({}, "See all items"));
  if (task.total === null && !task.closed_at) return empty("No items yet", "They appear once they have been listed.");
  return empty("This task has no items");
}
