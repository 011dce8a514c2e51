// The dialogs that change a task after its submission. `steered` gets the task as the server answers with it.

import { get, send } from "../api.js";
import { h } from "../dom.js";
import { count, several, some } from "../format.js";
import { link } from "../location.js";
import { ask } from "../parts/dialog.js";
import { field, group, select } from "../parts/form.js";
import { providersOf } from "./calls.js";

const STEPS_OFFERED = 40;
const ITEMS_LOOKED_AT = 5; // Of those to redo, for the providers that they called.

const name = (task) => `${task.job} #${task.id}`;
const confirm = (text, tone = "primary") => [h("button", { type: "submit", class: tone }, text)];

/** The steps and the providers whose answers the first failed item has stored, which a retry would use again. */
export async function stepsOfFailures(task) {
  try {
    const [{ key }] = (await get(`tasks/${task.id}/items`, { state: "failed", limit: 1 })).items;
    return [...Object.keys((await get(`tasks/${task.id}/item`, { key })).steps), ...(await providersOf(task, key))];
  } catch {
    return [];
  }
}

/** For a task that has stored steps, or cancelled items, which may be many more than its failures. */
export function askToRetry(task, storedSteps, steered) {
  const [failed, cancelled] = [`${count(task.failed)} failed`, `${count(task.cancelled)} cancelled`];
  const which = select(
    {},
    task.failed && task.cancelled
      ? { false: `Only the ${failed}`, true: `The ${failed} and the ${cancelled}` }
      : { true: `The ${task.failed ? failed : cancelled}` },
  );
  const steps = stepChoices(storedSteps);
  ask({
    title: `Retry ${name(task)}`,
    content: [field("Items to run again", which), steps.element],
    buttons: confirm("Retry"),
    act: async () =>
      steered(await send("POST", `tasks/${task.id}/retry?cancelled=${which.value}`, { refresh: steps.read() })),
  });
}

/** `redone` gets the task as the server answers with it. */
export async function askToRedo(task, keys, storedSteps, redone) {
  const cached = await get("cache/steps", { job: task.job }).catch(() => []);
  const providers = await Promise.all(keys.slice(0, ITEMS_LOOKED_AT).map((key) => providersOf(task, key)));
  const steps = stepChoices([...providers.flat(), ...storedSteps, ...cached]);
  ask({
    title: `Redo ${several(keys.length, "item")}?`,
    content: [h("p", {}, some(keys)), steps.element],
    buttons: confirm("Redo"),
    act: async () => redone(await send("POST", `tasks/${task.id}/redo`, { keys, refresh: steps.read() })),
  });
}

function stepChoices(steps) {
  // An item shows a step's other keys as "ask (2)" and so on, and one name refreshes them all.
  const names = [...new Set(steps)].filter((step) => !steps.includes(/^(.*) \(\d+\)$/s.exec(step)?.[1]));
  const boxes = names.slice(0, STEPS_OFFERED).map((value) => h("input", { type: "checkbox", value }));
  const choices = h(
    "div",
    { class: "row" },
    boxes.map((box) => h("label", {}, box, box.value)),
  );
  const hint = "One that is not ticked gives what it has stored, if it has, and costs nothing.";
  return {
    element: boxes.length > 0 && group("Providers and steps to run afresh", choices, hint),
    read: () => boxes.filter((box) => box.checked).map((box) => box.value),
  };
}

export function askToDelete(task) {
  ask({
    title: `Delete ${name(task)}?`,
    content: h("p", {}, "Its items, results and log are removed. This cannot be undone."),
    dismiss: "Keep the task",
    buttons: confirm("Delete the task", "danger"),
    async act() {
      await send("DELETE", `tasks/${task.id}`);
      location.assign(link("tasks"));
    },
  });
}
