// States and shares at a glance.

import { h } from "../dom.js";
import { count, several } from "../format.js";

const TONES = {
  processing: "accent",
  paused: "warn",
  cancelling: "warn",
  completed: "good",
  succeeded: "good",
  failed: "bad",
};
const OUTCOMES = ["succeeded", "failed", "cancelled"];

const ran = (task) => task.succeeded + task.failed;
export const settled = (task) => ran(task) + task.cancelled;

/** Whether the task will stand still until a person does something, or its provider comes back. */
export const needsHelp = ({ waiting }) =>
  ["paused", "script", "no_worker", "unknown_job", "stalled"].includes(waiting?.reason) || waiting?.held === "outage";

/** The state of a task or an item. A task that completed with failures is not shown as all well. */
export function badge({ state, succeeded, failed }) {
  if (state === "completed" && failed && !succeeded) return h("span", { class: "badge bad" }, "all failed");
  const tone = state === "completed" && failed ? "warn" : (TONES[state] ?? "muted");
  return h("span", { class: `badge ${tone}` }, state);
}

/** The share that has run. It is rounded down, so that 100% means all. */
export function percent(task) {
  return task.total === null ? null : task.total ? Math.floor((100 * ran(task)) / task.total) : 100;
}

export function progressText(task) {
  if (task.total === null) return task.closed_at ? "No items were listed" : "Items not listed yet";
  return `${count(ran(task))} of ${several(task.total, "item")}${task.cancelled ? " ran" : ""}`;
}

export function progressBar(task) {
  const attributes = {
    class: task.total === null && !task.closed_at ? "bar unknown" : "bar",
    role: "progressbar",
    "aria-label": `Progress of task ${task.id}`,
    "aria-valuenow": percent(task),
    "aria-valuetext": progressText(task),
  };
  return h(
    "div",
    attributes,
    OUTCOMES.map((outcome) => share(outcome, task[outcome], task.total)),
  );
}

/** Use against a cap, which is null if there is none. */
export function meter(label, used, cap, capText = count(cap), usedText = count(used)) {
  if (cap === null) return h("div", {}, h("strong", {}, count(used)), h("span", { class: "muted" }, ", no cap"));
  const attributes = { class: "bar", role: "meter", "aria-label": label, "aria-valuenow": used, "aria-valuemax": cap };
  return [
    h("div", {}, h("strong", {}, usedText), ` of ${capText}`),
    h("div", attributes, share(used >= cap ? "full" : "used", used, Math.max(used, cap))),
  ];
}

function share(fill, part, total) {
  const width = `${total ? ((100 * part) / total).toFixed(2) : 0}%`;
  return h("span", { class: `fill-${fill}${part ? " some" : ""}`, style: { width } });
}
