// The form that submits a task. `?job=` chooses the job, and `?like=ID` starts from that task's items, params and options.

import { Refusal, address, find, get, send } from "../api.js";
import { h, update } from "../dom.js";
import { count, sentence, several } from "../format.js";
import { here, link, watch } from "../location.js";
import { allOr, bound, field, form, formData, select, wholeNumber } from "../parts/form.js";
import { budgetField, budgetText, economyField } from "../parts/money.js";
import { empty, loading, notice } from "../parts/table.js";
import { poll } from "../polling.js";
import { dropDraft, findDraft, keepDraft, keyFor } from "../submit/drafts.js";
import { inFormTerms } from "../submit/item_file.js";
import { itemSource } from "../submit/item_source.js";
import { paramsEditor } from "../submit/params.js";
import { providersOf } from "../task/calls.js";

const POLL_MS = 2000; // While no worker has declared a job.
const RARE = ["key", "group", "priority", "max_failed", "refresh"];

const latestSettings = new WeakMap(); // For each draft, what reads the last form that was built for it.

export function submitView(life) {
  const card = h("div", { class: "card stack", tabindex: -1 }, loading());
  let built = false;

  const reload = poll(life, POLL_MS, async (signal) => {
    if (built) return Infinity;
    const jobs = await get("jobs", {}, signal);
    if (!jobs.length) return update(card, empty("No job is known yet", "Jobs appear when a worker starts."));
    const { job, like } = here().query;
    const origin = address("", { job, like });
    const kept = findDraft(origin);
    const likeId = kept ? kept.like : like;
    const earlier = /^\d+$/.test(likeId) ? await find(`tasks/${likeId}`, {}, signal) : null;
    const options = earlier && !kept && (await find(`tasks/${likeId}/options`, {}, signal));
    const draft = kept ?? newDraft(origin, earlier, options, job || (like ? "" : jobs[0].name));
    const known = jobs.some(({ name }) => name === draft.job);

    function startAgain() {
      dropDraft(draft);
      card.focus();
      rebuild();
    }

    const again = h("button", { type: "button", class: "link", onclick: startAgain }, "Start again");
    update(
      card,
      likeId && !earlier && notice("warn", `There is no task ${likeId} to start from. It may have been deleted.`),
      draft.job && !known && notice("warn", `No job is named “${draft.job}”. Choose one, or start its worker.`),
      kept &&
        notice(
          "accent",
          `This is the form as you left it${kept.reloaded ? ", without any chosen files" : ""}. `,
          again,
        ),
    );
    card.append(submitForm(life, jobs, draft, earlier));
    built = true;
    return Infinity;
  });

  function rebuild() {
    built = false;
    card.replaceChildren(loading());
    reload();
  }

  watch(life, ["job", "like"], rebuild);
  return [h("div", { class: "slim stack" }, h("h1", {}, "Submit a task"), card)];
}

function newDraft(origin, earlier, options, job) {
  if (!earlier || !options) return { origin, job, params: {}, items: {} };
  const { group, priority, max_failed, budget, sample, economy } = options;
  const texts = { group, priority: priority || null, max_failed, budget: budgetText(budget), sample, economy };
  const params = { [earlier.job]: { value: earlier.params } };
  return { origin, like: earlier.id, job: earlier.job, params, items: {}, ofUploads: options.of_uploads, ...texts };
}

function submitForm(life, jobs, draft, earlier) {
  const job = select(
    { name: "job" },
    allOr(
      "Choose a job",
      jobs.map(({ name }) => name),
    ),
  );
  const about = h("span", { class: "lines" });
  const ofJob = h("div", { class: "stack sections" });
  const input = (name) => bound(h("input", { name, autocomplete: "off" }), draft, name);
  if (!earlier) delete draft.refresh; // Its field is not shown.
  const [key, group, priority, maxFailed, refresh, sample] = [...RARE, "sample"].map(input);
  const budget = budgetField(input("budget"), "Such as usd=50. The task pauses before it would pass it.");
  const economy = economyField(bound(h("input", { type: "checkbox", name: "economy" }), draft, "economy"), draft.economy);
  const called = h("span");
  const refreshHint = ["Their names, with commas between. What they have stored is not used.", called];
  if (earlier)
    providersOf(earlier).then((names) => names.length && called.append(` That task called: ${names.join(", ")}.`));
  const plan = h("span", { role: "status", "aria-label": "What will run" });
  let params, items, number, submitted;

  function showJob() {
    const chosen = jobs[job.selectedIndex - 1];
    job.options[0].hidden = Boolean(chosen);
    about.textContent = chosen ? (chosen.description ?? `It runs on the queue ${chosen.queue}.`) : "";
    economy.element.hidden = !chosen?.economy.length && !economy.read(); // Or it would pay the full price unasked.
    if (!chosen) return;
    // Params that were typed as text are as likely to be meant for this job.
    const carried = !chosen.params_schema && params && "text" in params.save() ? params.save() : {};
    draft.job = chosen.name;
    params = paramsEditor(chosen.params_schema, draft.params[draft.job] ?? carried);
    const again = earlier?.job === draft.job;
    items?.stop();
    items = itemSource(chosen, draft.items, {
      earlier: again && earlier,
      mayList: !(again && draft.ofUploads),
      counted: showPlan,
    });
    ofJob.replaceChildren(items.element, params.element);
  }

  function keep() {
    if (submitted || !params) return;
    draft.params[draft.job] = params.save();
    keepDraft(draft);
  }

  /** All but the items, as it stands now. */
  function settings() {
    const options = {
      key: key.value.trim() || null,
      group: group.value.trim() || null,
      priority: wholeNumber(priority) ?? 0,
      max_failed: maxFailed.value.trim() || null,
      budget: budget.read(),
      sample: wholeNumber(sample),
      economy: economy.read(),
    };
    const afresh = refresh.value.split(",").flatMap((step) => step.trim() || []);
    return { name: draft.job, typed: params.read(), options, afresh };
  }

  async function submit() {
    if (submitted) return;
    if (!params) throw new Refusal("Choose a job.", "job");
    keep();
    const before = settings();
    params.check((await get("jobs")).find(({ name }) => name === before.name)?.unavailable ?? {});
    const { same, upload, file } = await items.read();
    // An upload may take minutes, and go on through a visit to another view. What was typed meanwhile applies.
    const { name, typed, options, afresh } = latestSettings.get(draft)();
    if (name !== before.name) throw new Refusal("Nothing was submitted, since another job was chosen meanwhile.");
    if (afresh.length && !same) throw new Refusal("This is only for the same items as the earlier task.", "refresh");
    const fileContent = file && [file, file.file.name, file.file.lastModified, draft.items.pasted?.text];
    options.key ??= keyFor(draft, JSON.stringify([name, typed, options, same, upload, fileContent, afresh]));
    const json = (more) => `{"params":${typed},${JSON.stringify({ ...options, ...more }).slice(1)}`;
    const task = await (
      file
        ? sendFile({ ...options, job: name, params: typed, budget: JSON.stringify(options.budget), ...file })
        : send(
            "POST",
            same ? `tasks/${earlier.id}/rerun` : "tasks",
            json(same ? { refresh: afresh } : { job: name, upload }),
          )
    ).catch(withAdvice);
    submitted = true;
    dropDraft(draft);
    if (!life.aborted) location.assign(link(`tasks/${task.id}`));
  }

  // A file goes in one request with the settings. Of those, only a budget can follow it, so the rest are locked.
  async function sendFile(fields) {
    const locked = [...element.elements].filter((each) => each.name && each.name !== "budget" && !each.elements);
    for (const each of locked) each.disabled = true;
    try {
      const task = await send("POST", "tasks/upload", formData(fields)).catch(inFormTerms);
      await withLateBudget(task, fields.budget, budget);
      return task;
    } finally {
      for (const each of locked) each.disabled = false;
    }
  }

  function showPlan(now = number) {
    number = now;
    update(plan, whatWillRun(number, /^\d+$/.test(sample.value.trim()) ? Number(sample.value) : 0));
  }

  latestSettings.set(draft, settings);
  sample.addEventListener("input", () => showPlan());
  job.value = jobs.some(({ name }) => name === draft.job) ? draft.job : "";
  job.oninput = showJob;
  showJob();

  const pairs = (...fields) => h("div", { class: "columns pairs" }, fields);
  const content = [
    field("Job", job, about),
    ofJob,
    pairs(
      field("Sample", sample, "Run this many items and pause, to see their results and what all would cost."),
      budget.element,
    ),
    economy.element,
    h(
      "details",
      { open: RARE.some((name) => draft[name]) },
      h("summary", {}, "More options"),
      pairs(
        field("Task key", key, "Submitting the same work with it again opens the first task."),
        field("Group", group, "A customer or a team. Groups take turns."),
        field("Priority", priority, "A higher one goes first. Blank is 0."),
        field("Max failed", maxFailed, "A count, or a share such as 5%. Past it, the rest is cancelled."),
        earlier && field("Providers and steps to run afresh", refresh, refreshHint),
      ),
    ),
  ];
  const button = h("button", { type: "submit", class: "primary" }, "Submit task");
  const buttons = h(
    "div",
    { class: "row" },
    button,
    plan,
    h("span", { class: "muted while-busy" }, "Sending and checking…"),
  );
  const element = form({ class: "stack sections" }, content, buttons, submit);
  element.oninput = keep;
  // Removing a row changes the params with no input event.
  element.onclick = ({ target }) => void (target.closest("button") && keep());
  return element;
}

function withAdvice(error) {
  if (error.status === 0)
    error.message += ". Submit again: if the task was made, that opens it and makes no second one.";
  throw error;
}

/** A budget that is half typed pauses the task, since someone meant to bound it. */
async function withLateBudget(task, sent, budget) {
  try {
    if (JSON.stringify(budget.read()) !== sent)
      await send("POST", `tasks/${task.id}/resume`, { budget: budget.read() });
  } catch {
    await send("POST", `tasks/${task.id}/pause`).catch(() => {}); // It may have ended.
  }
}

/** `number` is as an item source tells it. */
function whatWillRun(number, sample) {
  if (number && !number.count && !number.more) return null;
  const all = number && `${number.more ? "more than " : ""}${several(number.count, "item")}`;
  const pauses = sample > 0 && (!number || number.more || sample < number.count);
  if (pauses) return `${count(sample)} of ${all ?? "the items that the job lists"} will run, and then the task pauses.`;
  return all
    ? sentence(`${all} will run.`)
    : "All items that the job lists will run. A sample shows their number first.";
}
