// One item in full, in a dialog. The URL names it by its position, as `?item=`, or as `?key=`.

import { get } from "../api.js";
import { askedFields } from "../checking/value_input.js";
import { h, update } from "../dom.js";
import { moment, several } from "../format.js";
import { adjust, adjusting, here, link, watch } from "../location.js";
import { ask } from "../parts/dialog.js";
import { amounts } from "../parts/money.js";
import { badge } from "../parts/progress.js";
import { loading, notice } from "../parts/table.js";
import { valueBlock } from "../parts/value.js";
import { poll } from "../polling.js";
import { answersOf, answersTable } from "./answers.js";
import { callsPanel } from "./calls.js";
import { askToRedo } from "./editing.js";
import { failedRuns } from "./failed_runs.js";

const POLL_MS = 1000;

export const isOpen = ({ state }) => ["pending", "processing"].includes(state);

/** Keep a dialog open on the item that the URL names. `redone` gets the task after a redo. Returns what reads it anew. */
export function showLinkedItem(life, task, redone) {
  let dialog, reload;
  watch(life, ["item", "key"], ({ item, key }) => {
    dialog?.close();
    const byPosition = /^\d{1,9}$/.test(item);
    if (!byPosition && !key) return;
    const closed = new AbortController();
    const open = AbortSignal.any([life, closed.signal]);
    const about = h("div", { class: "stack" }, loading());
    const calls = callsPanel(task(), open);
    const body = h("div", { class: "stack item", tabindex: -1 }, about, calls.element);
    let found;
    const onclick = () => askToRedo(task(), [found.key], Object.keys(found.steps), redone);
    const redo = h("button", { type: "button", class: "writes", hidden: true, onclick }, "Redo this item");
    dialog = ask({ title: "Item", content: body, buttons: [redo], act() {} });
    body.focus();
    dialog.addEventListener("close", () => {
      closed.abort();
      const now = here().query;
      if (!life.aborted && now.item === item && now.key === key) adjust({ item: null, key: null });
    });
    reload = poll(open, POLL_MS, async (signal) => {
      const path = `tasks/${task().id}`;
      const wanted = byPosition ? { cursor: item > 0 ? item - 1 : null, limit: 1 } : { key };
      const row = found ?? (await get(`${path}/items`, wanted, signal)).items[0];
      if (!row) {
        update(about, loading("This task has no such item."));
        return Infinity;
      }
      found = await get(`${path}/item`, { key: row.key }, signal);
      update(about, content(task(), found));
      if (isOpen(found) && document.activeElement === redo) body.focus();
      redo.hidden = isOpen(found) || Boolean(task().parent);
      await calls.read(found.key, signal);
      return isOpen(found) ? POLL_MS : Infinity;
    });
  });
  return () => reload?.();
}

function content(task, item) {
  const attempts = h("span", { class: "muted" }, several(item.attempts, "attempt"));
  const spent = item.spent && h("span", { class: "muted" }, `Spent ${amounts(item.spent)}`);
  const subtasks = item.subtasks.map((id) => h("a", { href: link(`tasks/${id}`) }, `Subtask #${id}`));
  const source =
    typeof item.data?.path === "string" && h("a", adjusting({ check: item.position }), "Open the document");
  const answers = answersOf(item, item.state === "failed" ? askedFields(task).keys() : []);
  const result = item.state === "succeeded" && valueBlock("Result", item.result);
  return [
    h("p", { class: "row" }, h("code", {}, item.key), badge(item), attempts, spent, source, subtasks),
    item.sleeps_until && notice("accent", `Sleeping until ${moment(item.sleeps_until)}.`),
    item.on_item_error && valueBlock("Error of on_item", item.on_item_error),
    item.error !== null && valueBlock(item.state === "failed" ? "Error" : "Latest error", item.error),
    answers
      ? [answersTable(item.position, answers), result && h("details", {}, h("summary", {}, "The whole result"), result)]
      : result,
    item.correction && !answers && valueBlock("Corrections", item.correction),
    "previous_result" in item && valueBlock("Result before the redo", item.previous_result),
    valueBlock("Data", item.data),
    Object.keys(item.steps).length > 0 && valueBlock("Stored steps", item.steps),
    item.history.length > 0 && h("div", { class: "field" }, h("h3", {}, "Failed runs"), failedRuns(item.history)),
  ];
}
