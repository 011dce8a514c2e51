// Failed runs with their tracebacks: an item's, and those of the task's listing and on_finish.

import { get } from "../api.js";
import { h, update } from "../dom.js";
import { moment } from "../format.js";
import { poll } from "../polling.js";

const SUBJECTS = {
  item: "Attempt",
  listing: "Listing, attempt",
  on_finish: "on_finish, attempt",
  on_pause: "on_pause, attempt",
};
const POLL_MS = 5000;

/** Newest first, with that one unfolded. */
export function failedRuns(runs) {
  return runs.toReversed().map((run, index) => {
    const title = `${SUBJECTS[run.of]} ${run.attempt}, ${moment(run.at)}${run.worker ? `, on ${run.worker}` : ""}`;
    const text = h("pre", { tabindex: 0, role: "group", "aria-label": title }, run.traceback ?? run.error);
    return h("details", { "data-key": run.at, open: index === 0 }, h("summary", {}, title), text);
  });
}

/** It is hidden while there are none. `task()` gives the task as it is now. */
export function failedRunsPanel(life, task) {
  const title = "Failed runs of the listing and on_finish";
  const element = h("section", { class: "card stack", "aria-label": title, hidden: true });
  const reload = poll(life, POLL_MS, async (signal) => {
    const { id, closed_at, finishing } = task();
    const { runs } = await get(`tasks/${id}/failed-runs`, {}, signal);
    element.hidden = !runs.length;
    update(element, h("h2", {}, title), failedRuns(runs));
    return closed_at && !finishing ? Infinity : POLL_MS;
  });
  return { element, reload };
}
