// What a task has spent, what it is expected to spend, and its budget.

import { get } from "../api.js";
import { h } from "../dom.js";
import { several } from "../format.js";
import { ask } from "../parts/dialog.js";
import { checkbox } from "../parts/form.js";
import { UNPRICED, amount, amounts, budgetField, budgetText, economyField, namesIn } from "../parts/money.js";
import { meter, settled } from "../parts/progress.js";
import { table } from "../parts/table.js";
import { providersOf } from "./calls.js";

/** A row for each name, or nothing for a task that has none. */
export function spending(task) {
  const names = namesIn({ ...task.spent, ...task.budget });
  if (!names.length) return null;
  const over = (name) => Number(task.projected[name]) > Number(task.budget[name]);
  const projected = (name) =>
    Object.hasOwn(task.projected, name)
      ? h("span", { class: over(name) && "warn" }, amount(task.projected[name]), over(name) && ", over the budget")
      : "–";
  const cheaper = task.projected_with_economy;
  const columns = [
    {
      title: "Spending",
      width: "20%",
      narrow: "whole",
      cell: (name) => (name === UNPRICED ? "calls of unknown price" : name),
    },
    { title: "Spent", narrow: "labelled", cell: (name) => spentOf(task, name) },
    !task.closed_at && { title: "Projected", width: "30%", narrow: "labelled", cell: projected },
    cheaper.usd && {
      title: "With economy",
      width: "20%",
      narrow: "labelled",
      cell: (name) => amount(cheaper[name] ?? "0"),
    },
  ];
  return table("Spending", columns.filter(Boolean), names, (name) => name);
}

function spentOf({ spent, budget }, name) {
  const used = Object.hasOwn(spent, name) ? spent[name] : "0";
  if (!Object.hasOwn(budget, name)) return h("strong", {}, amount(used));
  return meter(`Budget of ${name}`, Number(used), Number(budget[name]), amount(budget[name]), amount(used));
}

/** A sentence about a budget that has measured nothing, as when its name is misspelt. */
export function unusedBudget(task) {
  const unused = Object.keys(task.budget).filter((name) => !Object.hasOwn(task.spent, name));
  const enough = task.succeeded + task.failed > 0 && (task.closed_at || task.state === "paused");
  return unused.length > 0 && enough && `The budget names ${unused.join(", ")}, which no item has spent.`;
}

/** `post(action, body)` steers the task. */
export function resumeWithBudget(task, post) {
  const input = h("input", { name: "budget", autocomplete: "off", value: budgetText(task.budget) });
  const budget = budgetField(input, "Such as usd=50. It includes what has been spent. Blank is no budget.");
  const projected = amounts(task.projected);
  const economy = economyField(
    h("input", { type: "checkbox", name: "economy", checked: Boolean(task.economy) }),
    task.economy,
  );
  const lacking = h("p", { hidden: true });
  economy.element.hidden = !task.economy;
  if (!task.economy)
    economyFor(task).then(({ offered, why }) => {
      economy.element.hidden = !offered;
      Object.assign(lacking, { hidden: !why, textContent: why });
    });
  const reorder = h("input", { type: "checkbox", name: "reorder" });
  const twice = "The calls of batches that are still out of reach are asked again, and may be paid for twice.";
  const mayBeLost = !task.paused_by && task.error && task.waiting?.batches.length > 0;
  const left = task.total !== null && `${several(task.total - settled(task), "item")} will run.`;
  const { usd } = task.projected_with_economy;
  const outlook = projected
    ? `In all, expect ${projected}${usd ? `, or ${amount(usd)} usd with economy` : ""}.`
    : "What the rest will cost is unknown.";
  ask({
    title: `Resume ${task.job} #${task.id}`,
    content: [
      h("p", {}, `It has spent ${amounts(task.spent) || "nothing"}. ${outlook}`),
      left && h("p", {}, h("strong", {}, left)),
      budget.element,
      economy.element,
      lacking,
      mayBeLost && checkbox("Reorder lost batches", reorder, twice),
    ],
    dismiss: "Leave it paused",
    buttons: [h("button", { type: "submit", class: "primary" }, "Resume the task")],
    // A number of seconds that was sent again would count from now.
    act: () =>
      post("resume", {
        budget: budget.read(),
        economy: economy.read() === task.economy ? null : economy.read(),
        reorder: reorder.checked,
      }),
  });
}

/** Whether a provider that the task calls can do economy and, if its sample shows a price for that, why not. */
async function economyFor(task) {
  const [jobs, called] = await Promise.all([get("jobs").catch(() => []), providersOf(task)]);
  const able = jobs.find(({ name }) => name === task.job)?.economy ?? called;
  const offered = task.succeeded > 0 ? called.some((name) => able.includes(name)) : able.length > 0;
  const needs = `Economy needs the provider ${called.join(" or ")} to have a url and an api_key.`;
  return { offered, why: !offered && task.projected_with_economy.usd ? needs : "" };
}
