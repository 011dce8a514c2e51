// The dialog that adds items to a task. It adds at once only if all are new, and otherwise first says what it found.

import { Refusal, address, send } from "../api.js";
import { h, update } from "../dom.js";
import { count, several } from "../format.js";
import { ask } from "../parts/dialog.js";
import { checkbox, formData } from "../parts/form.js";
import { inFormTerms } from "../submit/item_file.js";
import { itemSource } from "../submit/item_source.js";

// What has been typed or chosen for each task, so that closing the dialog loses nothing.
const additions = new Map();

/** `job` and `options` are the task's, as the server describes them. `added` gets the task, and what was done in words. */
export function askToAdd(task, job, options, added) {
  if (!additions.has(task.id)) additions.set(task.id, {});
  const closed = new AbortController();
  const [replace, byName] = [false, true].map((checked) => h("input", { type: "checkbox", checked }));
  const report = h("div", { class: "stack" });
  const plan = h("p", { role: "status", "aria-label": "What will run" });
  const [replaceField, byNameField] = [
    checkbox("Replace those that have changed", replace, "They run afresh, and lose their results and corrections."),
    checkbox("Match files by name", byName, " "),
  ];
  let number; // What the source says of its items.
  let found = null; // What the server said of them, once that is on screen.

  function draw() {
    const toRun = found && found.new.count + (replace.checked ? found.changed.count : 0);
    const matched = Object.entries(found?.namesakes ?? {}).map((pair) => pair.join(" is "));
    replaceField.hidden = found ? !found.changed.count : number !== null;
    byNameField.hidden = !matched.length;
    update(byNameField.querySelector("small"), matched.slice(0, 5).join(", "), matched.length > 5 && ", and so on");
    update(report, found && lines(found));
    update(plan, h("strong", {}, found ? `${several(toRun, "item")} will run.` : beforehand(number)));
  }

  function counted(now) {
    if (found && JSON.stringify(now) === JSON.stringify(number)) return; // An edit has its own event.
    [number, found] = [now, null];
    draw();
  }

  const items = itemSource(job, additions.get(task.id), { mayList: !options.of_uploads, counted });

  async function act() {
    const seen = JSON.stringify(found);
    const { file, upload } = await items.read(closed.signal);
    const post = (preview) => {
      const changed = replace.checked && !replaceField.hidden ? "replace" : "keep";
      const path = address(`tasks/${task.id}/add${file ? "/upload" : ""}`, { preview });
      const body = file
        ? formData({ ...file, changed })
        : { upload, changed, by_name: Boolean(upload) && byName.checked };
      return send("POST", path, body, closed.signal).catch(inFormTerms);
    };
    if (file || upload) {
      found = await post(true);
      draw();
      const allNew = !found.same.count && !found.changed.count && !Object.keys(found.namesakes).length;
      if (!allNew && seen !== JSON.stringify(found)) {
        (replaceField.hidden ? plan : replace).focus();
        plan.scrollIntoView({ block: "nearest" });
        return false;
      }
      if (!found.new.count && !(replace.checked && found.changed.count)) {
        throw new Refusal(
          found.changed.count
            ? "Nothing is new. Tick the box to replace what has changed."
            : "Nothing was added: the task has all of these items.",
        );
      }
    }
    const answer = await post(null);
    additions.delete(task.id);
    added(answer, found ? done(found, replace.checked) : "The job is listing its items again.");
  }

  const dialog = ask({
    title: `Add items to ${task.job} #${task.id}`,
    content: [items.element, report, byNameField, replaceField, plan],
    buttons: [h("button", { type: "submit", class: "primary" }, "Add the items")],
    act,
  });
  replace.oninput = draw;
  byName.oninput = () => {
    found.stale = true; // So that the answer is shown, and nothing is added.
    byName.form.requestSubmit();
  };
  items.element.addEventListener("input", () => {
    found = null;
    draw();
  });
  dialog.addEventListener("close", () => closed.abort());
}

function beforehand(number) {
  if (number === null) return "Each new item that the job lists will run.";
  if (number.more) return `Each that is new will run, of more than ${several(number.count, "item")}.`;
  return number.count > 0 && `Up to ${several(number.count, "item")} will run: those that the task does not have.`;
}

function lines(found) {
  const line = (title, { count: number, keys }) =>
    number > 0 &&
    h(
      "div",
      { "data-key": title },
      h("strong", {}, `${count(number)} ${title}`),
      h(
        "small",
        {},
        keys.join(", "),
        keys.length > 0 && number > keys.length && ` and ${count(number - keys.length)} more`,
      ),
    );
  return [line("new", found.new), line("the same, and skipped", found.same), line("changed", found.changed)];
}

function done({ new: fresh, same, changed }, replaced) {
  return [
    `Added ${several(fresh.count, "new item")}.`,
    changed.count > 0 && `${replaced ? "Replaced" : "Left out"} ${count(changed.count)} that had changed.`,
    same.count > 0 && `Skipped ${count(same.count)} that the task already had.`,
  ]
    .filter(Boolean)
    .join(" ");
}
