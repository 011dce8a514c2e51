// How many of a task's answers are still to check, and the way to them.

import { get } from "../api.js";
import { h, update } from "../dom.js";
import { several } from "../format.js";
import { adjusting } from "../location.js";
import { poll, restAfter } from "../polling.js";

const [OPEN_MS, DONE_MS] = [2000, 10_000];

/** It reads nothing until `start()` says that the task has answers. `moved` is called when the count has changed. */
export function remainingBar(life, task, moved) {
  const element = h("div", { class: "stack" });
  let [started, last] = [false, null];

  const reload = poll(life, Infinity, async (signal) => {
    if (!started) return Infinity;
    const began = performance.now();
    const { answers, items } = await get(`tasks/${task().id}/to-check`, {}, signal);
    const text = `${several(answers, "answer")} to check, in ${several(items, "item")}`;
    const go = h("a", { class: "button primary", ...adjusting({ check: "all", field: null }) }, "Check answers");
    const some = h("div", { class: "row spread notice warn" }, h("span", {}, text), go);
    update(element, answers ? some : h("small", {}, "No answer has a warning that is still to check."));
    if (last !== null && answers !== last) moved();
    last = answers;
    return restAfter(began, task().closed_at ? DONE_MS : OPEN_MS);
  });

  function start() {
    if (!started) reload((started = true));
  }

  return { element, start, reload };
}
