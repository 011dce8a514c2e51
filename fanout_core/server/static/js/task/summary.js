// A task's name, its figures, what holds it back, and its details.

import { h } from "../dom.js";
import { count, duration, moment, rate, sentence, several } from "../format.js";
import { link } from "../location.js";
import { badge, needsHelp, percent, progressBar, progressText, settled } from "../parts/progress.js";
import { notice } from "../parts/table.js";
import { valueBlock } from "../parts/value.js";
import { chosenKey } from "../submit/drafts.js";
import { itemsLink } from "./items.js";
import { currentRate, meanRate } from "./rates.js";
import { spending, unusedBudget } from "./spending.js";

const ABOUT_CAPACITY = ["no_worker", "unknown_job", "stalled", "limit", "at_cap", "queued"];
const IDLE_SECONDS = 10; // A shorter gap between items is not worth a mention.

export function title(task) {
  const name = h("h1", {}, task.job, h("span", { class: "muted" }, ` #${task.id}`));
  const state = h("span", { role: "status", "aria-label": "State" }, badge(task));
  const maker = h("a", { href: link(`tasks/${task.parent}`, { key: task.parent_item }) }, task.parent_item);
  return h(
    "div",
    { class: "row title" },
    name,
    state,
    task.has_subtasks && h("a", { href: link("tasks", { parent: task.id }) }, "Subtasks"),
    task.rerun_of && h("a", { href: link(`tasks/${task.rerun_of}`) }, `A rerun of task #${task.rerun_of}`),
    task.parent && h("p", { class: "muted" }, "A subtask of the item ", maker, ` in task #${task.parent}`),
  );
}

/** `run` is null until the history has been read. */
export function summary(task, run) {
  const moving = task.state === "processing" && !needsHelp(task);
  const speed = run && (task.closed_at ? meanRate(run) : moving ? currentRate(run) : null);
  const left = task.total === null ? null : task.total - settled(task);
  const figures = [
    entry("Succeeded", count(task.succeeded), task.succeeded > 0 && "good"),
    entry("Failed", count(task.failed), task.failed > 0 && "bad"),
    task.cancelled > 0 && entry("Cancelled", count(task.cancelled)),
    entry("To do", left === null ? "–" : count(left)),
    entry(task.closed_at ? "Mean rate" : "Rate", speed ? rate(speed) : "–"),
    entry("Working time", run?.seconds == null ? "–" : duration(run.seconds)),
    !task.closed_at && entry("Time left", timeLeft(task, speed && left / speed, run?.dueIn)),
  ];
  const share = h("span", { class: "muted" }, task.total !== null && `${percent(task)}%`);
  return [
    h("div", { class: "row spread" }, h("h2", {}, progressText(task)), share),
    progressBar(task),
    h("dl", { class: "figures" }, figures),
    spending(task),
    // A busy task waits off and on. Without this stand-in, everything below would jump each time.
    task.waiting ? waiting(task) : !task.closed_at && notice("accent", "Nothing is holding it back."),
    task.error && task.state !== "paused" && notice("bad", sentence(task.error)),
    task.total === 0 && task.state === "completed" && notice("warn", "No items were found, so nothing has run."),
    unusedBudget(task) && notice("warn", unusedBudget(task)),
    task.finish_error && notice("bad", finishError(task.finish_error)),
  ];
}

/** The rate says nothing of items that sleep or wait for a retry, nor of a task that has stood still for longer. */
function timeLeft(task, atThisRate, dueIn) {
  if (task.state !== "processing" || needsHelp(task)) return "–";
  if (dueIn > (atThisRate ?? 0)) return `≥ ${duration(dueIn)}`;
  return atThisRate && !(task.waiting?.idle_seconds > Math.max(atThisRate, IDLE_SECONDS)) ? duration(atThisRate) : "–";
}

export function details(task) {
  const time = (value) => (value ? moment(value) : "–");
  return [
    h("h2", {}, "Details"),
    h(
      "dl",
      { class: "columns facts" },
      entry("Queue", task.queue),
      task.group && entry("Group", h("a", { href: link("tasks", { group: task.group }) }, task.group)),
      entry("Task key", chosenKey(task) ?? "–"),
      entry("Priority", count(task.priority)),
      task.sample && entry("Sample", several(task.sample, "item")),
      task.economy && entry("Economy", task.economy === true ? "On" : `For ${duration(task.economy)}`),
      entry("Submitted", time(task.created_at)),
      entry("Started", time(task.started_at)),
      entry("Closed", time(task.closed_at)),
    ),
    Object.keys(task.params).length > 0 && valueBlock("Params", task.params),
    task.result !== null && valueBlock("Result", task.result),
    h(
      "p",
      { class: "writes" },
      h("a", { href: link("submit", { like: task.id }) }, "Submit another task like this one"),
    ),
  ];
}

function finishError(text) {
  return text.startsWith("on_item ") ? `The job's ${text}` : `The job's on_finish failed: ${text}`;
}

function entry(name, value, tone) {
  return h("div", { "data-key": name }, h("dt", {}, name), h("dd", { class: tone }, value));
}

function waiting(task) {
  const { reason, idle_seconds, subtask, sleeps_until } = task.waiting;
  const message = sleeps_until ? `Sleeping until ${moment(sleeps_until)}` : sentence(task.waiting.message);
  const idle = idle_seconds >= IDLE_SECONDS && !["paused", "sleeping", "subtasks", "economy"].includes(reason);
  return notice(
    needsHelp(task) ? "warn" : "accent",
    message.endsWith(".") ? message : `${message}.`,
    idle && ` No progress for ${duration(idle_seconds)}.`,
    ABOUT_CAPACITY.includes(reason) && [" ", h("a", { href: link("capacity") }, "See capacity")],
    subtask && [" ", h("a", { href: link(`tasks/${subtask}`) }, "Open that subtask")],
    task.paused_by && task.succeeded > 0 && [" ", itemsLink({ state: "succeeded" }, "Read the results so far")],
  );
}
