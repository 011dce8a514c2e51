// The schedules that the code declares, with their next and last runs.

import { get } from "../api.js";
import { h, update } from "../dom.js";
import { between, duration, moment } from "../format.js";
import { link } from "../location.js";
import { badge } from "../parts/progress.js";
import { empty, loading, table } from "../parts/table.js";
import { poll } from "../polling.js";

const POLL_MS = 3000;

const COLUMNS = [
  { title: "Schedule", width: "22%", narrow: "whole", cell: name },
  {
    title: "When",
    width: "20%",
    narrow: "whole",
    cell: (row) => [h("code", {}, row.cron), h("small", {}, row.timezone)],
  },
  { title: "Next run", narrow: "whole labelled", cell: next },
  { title: "Last run", narrow: "whole labelled", cell: last },
];

export function schedulesView(life) {
  const list = h("div", { class: "card" }, loading());
  poll(life, POLL_MS, async (signal) => {
    const rows = await get("schedules", {}, signal);
    const none = empty("No schedules", "Declare one with ", h("code", {}, "app.schedule"), ".");
    update(list, rows.length ? table("Schedules", COLUMNS, rows, (row) => row.name) : none);
  });
  return [h("h1", {}, "Schedules"), list];
}

function name(row) {
  return [row.name, h("small", {}, h("a", { href: link("tasks", { job: row.job }) }, row.job))];
}

function next({ active, next_at }) {
  if (!active) return [h("span", { class: "badge warn" }, "inactive"), h("small", {}, "No running worker declares it")];
  if (!next_at) return "–";
  const left = -between(next_at);
  return [moment(next_at), h("small", {}, left > 0 ? `in ${duration(left)}` : "due now")];
}

function last({ last_at, last_task, last_state, last_succeeded, last_failed, skipped_at, error }) {
  return [
    last_task && [
      h("a", { href: link(`tasks/${last_task}`) }, `Task #${last_task}`),
      " ",
      badge({ state: last_state, succeeded: last_succeeded, failed: last_failed }),
    ],
    h("small", {}, last_at ? moment(last_at) : "It has not run yet"),
    skipped_at && h("small", { class: "warn" }, `Skipped on ${moment(skipped_at)}: ${error}`),
  ];
}
