// The buttons that steer a task and download its results.

import { address, get, send } from "../api.js";
import { h, update } from "../dom.js";
import { plain, several } from "../format.js";
import { link } from "../location.js";
import { ask } from "../parts/dialog.js";
import { field, select } from "../parts/form.js";
import { askToAdd } from "./adding.js";
import { callsLink, providersOf } from "./calls.js";
import { askToDelete, askToRetry, stepsOfFailures } from "./editing.js";
import { resumeWithBudget } from "./spending.js";

const FORMATS = { csv: "CSV", xlsx: "Excel", jsonl: "JSON Lines" };

let steering = null; // A press counts for nothing while the last one is on its way.

/** `steered` gets the task as the server answers with it. */
export function actions(life, task, steered, compare) {
  const post = async (action, body) => steered(await send("POST", `tasks/${task.id}/${action}`, body));
  const refused = (action) => (error) =>
    ask({ title: `Could not ${action} the task`, content: h("p", {}, plain(error.message)) });
  const steer = (action, body) => () =>
    (steering ??= post(action, body)
      .catch(refused(action))
      .finally(() => (steering = null)));
  const add = () =>
    Promise.all([get("jobs", {}, life), get(`tasks/${task.id}/options`, {}, life)]).then(
      ([jobs, options]) => askToAdd(task, jobs.find(({ name }) => name === task.job) ?? {}, options, steered),
      refused("add to"),
    );
  const tryAgain = async () => {
    const steps = await stepsOfFailures(task);
    if (task.cancelled > 0 || steps.length > 0) askToRetry(task, steps, steered);
    else steer("retry")();
  };
  // Pause and Resume share a key, so that focus stays on the button when one turns into the other.
  const button = (key, text, onclick, primary) =>
    h("button", { "data-key": key, class: primary ? "writes primary" : "writes", onclick }, text);
  const running = ["pending", "processing"].includes(task.state);
  const paused = task.state === "paused";
  // A sample that spent nothing may have come from the cache.
  const costly = task.paused_by === "sample" || task.economy || Object.keys({ ...task.spent, ...task.budget }).length > 0;
  const root = !task.parent; // A subtask runs again only with its root.
  const retry = root && task.closed_at && retryLabel(task);
  return h(
    "div",
    { class: "row" },
    running && button("hold", "Pause", steer("pause")),
    root && paused && button("hold", "Resume", costly ? () => resumeWithBudget(task, post) : steer("resume"), true),
    root &&
      task.waiting?.reason === "script" &&
      button("workers", "Run on the workers", steer("resume", { on_workers: true }), true),
    (running || paused) && button("cancel", "Cancel", () => confirmCancel(task, post)),
    retry && button("retry", retry, tryAgain, true),
    root && task.total !== null && task.state !== "cancelling" && button("add", "Add items", add),
    task.total > 0 && h("a", { class: "button writes", href: link("submit", { like: task.id }) }, "Rerun"),
    task.total > 0 && h("button", { "data-key": "compare", onclick: compare }, "Compare"),
    h("button", { "data-key": "download", onclick: () => chooseDownload(task) }, "Download"),
    task.closed_at && !task.finishing && root && button("delete", "Delete", () => askToDelete(task)),
  );
}

function retryLabel(task) {
  const unfinished = task.failed + task.cancelled;
  if (unfinished) return `Retry ${several(unfinished, "item")}`;
  return (task.state !== "completed" || task.finish_error !== null) && "Retry";
}

function confirmCancel(task, post) {
  ask({
    title: `Cancel ${task.job} #${task.id}?`,
    content: h(
      "p",
      {},
      "Waiting items are cancelled, and running ones finish. Results are kept, and Retry runs the rest.",
    ),
    dismiss: "Keep the task",
    buttons: [h("button", { type: "submit", class: "danger" }, "Cancel the task")],
    act: () => post("cancel"),
  });
}

function chooseDownload(task) {
  const states = { "": "All items", succeeded: "Succeeded", failed: "Failed", cancelled: "Cancelled" };
  const state = select({ onchange: showLinks }, states);
  const links = h("div", { class: "row" });

  // As plain links, the browser streams them to disk and the page holds none of it.
  function showLinks() {
    const to = (format) => address(`tasks/${task.id}/results`, { format, state: state.value });
    const button = ([format, label]) => h("a", { class: "button primary", href: to(format), download: true }, label);
    update(links, Object.entries(FORMATS).map(button));
  }

  showLinks();
  const hint = task.closed_at ? null : "The task is still open, so the file has the outcomes so far.";
  const calls = h("p", { hidden: true }, callsLink(task, null, "Calls through providers"), ", as JSON Lines.");
  providersOf(task).then((names) => (calls.hidden = !names.length));
  ask({ title: "Download results", content: [field("Items to include", state, hint), links, calls] });
}
