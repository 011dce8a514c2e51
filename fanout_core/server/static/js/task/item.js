// One item in full, in a dialog. `?item=` in the URL is its position.

import { Refusal, get } from "../api.js";
import { h, update } from "../dom.js";
import { several } from "../format.js";
import { change, here, watch } from "../location.js";
import { ask } from "../parts/dialog.js";
import { badge } from "../parts/progress.js";
import { loading } from "../parts/table.js";
import { valueBlock } from "../parts/value.js";

/** Keep a dialog open on the item that the URL names, until `life` is aborted. */
export function showLinkedItem(life, taskId) {
  let dialog;
  watch(life, ["item"], async ({ item }) => {
    dialog?.close();
    if (!/^\d{1,9}$/.test(item)) return;
    const body = h("div", { class: "stack item" }, loading());
    dialog = ask({ title: "Item", content: body });
    dialog.addEventListener("close", () => {
      if (!life.aborted && here().query.item === item) change({ item: null }, { replace: true });
    });
    try {
      const { items } = await get(`tasks/${taskId}/items`, { cursor: item > 0 ? item - 1 : null, limit: 1 }, life);
      update(body, items.length ? content(items[0]) : loading("This task has no such item."));
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      update(body, h("p", { class: "fault sentence", role: "alert" }, error.message));
    }
  });
}

function content(item) {
  const attempts = h("span", { class: "muted" }, several(item.attempts, "attempt"));
  return [
    h("p", { class: "row" }, h("code", {}, item.key), badge(item), attempts),
    item.error !== null && valueBlock(item.state === "failed" ? "Error" : "Latest error", item.error),
    item.state === "succeeded" && valueBlock("Result", item.result),
    valueBlock("Data", item.data),
  ];
}
