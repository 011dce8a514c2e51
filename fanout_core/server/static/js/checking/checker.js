// Answers beside their documents, in a dialog. The URL names one as `?check=POSITION&field=NAME`, and `?check=all` works
// through those that have warnings.

import { Refusal, address, get } from "../api.js";
import { h, update } from "../dom.js";
import { count, sentence, several } from "../format.js";
import { adjust, here, watch } from "../location.js";
import { select } from "../parts/form.js";
import { empty, loading, notice } from "../parts/table.js";
import { answersOf, isToCheck } from "../task/answers.js";
import { answerForm, placeOf } from "./answer_form.js";
import { sourceViewer } from "./source.js";
import { askedFields } from "./value_input.js";

/** Keep the dialog open while the URL asks for it. `changed` is called after each correction. */
export function showLinkedCheck(life, task, changed) {
  let dialog;
  watch(life, ["check", "field"], ({ check, field }) => {
    dialog?.close();
    if (!/^(all|\d{1,9})$/.test(check)) return;
    const own = (dialog = checker(
      life,
      task(),
      check === "all" ? null : { position: Number(check), name: field },
      changed,
    ));
    own.addEventListener("close", () => {
      if (!life.aborted && own === dialog && here().query.check === check) adjust({ check: null, field: null });
    });
  });
}

/** With no `only`, it goes through all that are to check. */
function checker(viewLife, task, only, changed) {
  const closed = new AbortController();
  const life = AbortSignal.any([viewLife, closed.signal]);
  const path = `tasks/${task.id}`;
  const asked = askedFields(task);
  const viewer = sourceViewer(life, task);
  const [title, left] = [h("h2"), h("span", { class: "muted", role: "status", "aria-label": "Left to check" })];
  const side = h("div", { class: "stack side", tabindex: -1, autofocus: true }, loading());
  const close = h("button", { type: "button", onclick: () => dialog.close() }, "Close");
  const top = h("div", { class: "row top-row" }, title, left, close);
  const dialog = h("dialog", { class: "checker", "aria-label": "Check answers" }, top, side, viewer.element);
  const trail = []; // The answers that have been passed, for Back.
  let item, name, moving, counting;

  const answers = (of) => answersOf(of, asked.keys()) ?? new Map();
  const open = (of) => [...answers(of)].flatMap(([each, answer]) => (isToCheck(answer) ? each : []));
  const itemAt = async (query) => get(`${path}/items`, { ...query, limit: 1 }, life);

  /** One move at a time, so that a second press skips nothing unseen. */
  function move(step) {
    const failed = (error) => {
      if (!(error instanceof Refusal)) throw error;
      const again = h("button", { type: "button", class: "link", onclick: () => move(step) }, "Try again");
      side.replaceChildren(notice("bad", `${sentence(error.message)}. `, again));
      again.focus();
    };
    return (moving ??= step()
      .catch(failed)
      .finally(() => (moving = null)));
  }

  async function goTo({ position, name: wanted }) {
    const [found] = (await itemAt({ cursor: position > 0 ? position - 1 : null })).items;
    if (found) show(found, answers(found).has(wanted) ? wanted : [...open(found), ...answers(found).keys()][0]);
    else end(empty("This task has no such item"));
  }

  async function onward() {
    const names = item ? [...answers(item).keys()] : [];
    let [next, found] = [item && open(item).find((each) => names.indexOf(each) > names.indexOf(name)), item];
    for (let cursor = item?.position; next == null && cursor !== null;) {
      const page = await itemAt({ to_check: true, cursor });
      [found, cursor] = [page.items[0], page.next_cursor];
      next = found && open(found)[0];
    }
    const passed = item && { position: item.position, name };
    const remaining = next == null && (await recount());
    if (passed) trail.push(passed);
    if (next == null) end(remaining ? skipped(remaining) : allDone());
    else show(found, next);
  }

  async function back() {
    const last = trail.pop();
    await goTo(last).catch((error) => {
      trail.push(last);
      throw error;
    });
  }

  function recount() {
    const mine = (counting = get(`${path}/to-check`, {}, life).then(({ answers: number }) => {
      if (mine === counting) update(left, `${count(number)} left to check`);
      return number;
    }));
    mine.catch(() => {}); // The next correction counts again.
    return mine;
  }

  function show(found, wanted) {
    [item, name] = [found, wanted];
    const answer = answers(item).get(name);
    const hasDocument = typeof (item.data?.path ?? item.data) === "string";
    const steps = !only && [h("button", { type: "button", onclick: () => move(onward) }, "Skip"), backButton()];
    const parts = answer && answerForm(task, item.key, name, answer, asked.get(name), { look, saved, undone }, steps);
    update(title, item.key);
    side.replaceChildren(
      ...[
        answer && fieldMenu(),
        item.state === "failed" && notice("bad", item.error),
        parts?.element,
        !only && h("small", { class: "keys" }, "Enter saves and goes on. Page Down skips, and Page Up goes back."),
      ].filter(Boolean),
    );
    viewer.element.hidden = !hasDocument;
    if (hasDocument) look(placeOf(answer?.sources[0] ?? { value: answer?.said ?? null }));
    // On a phone, the keyboard would cover the document.
    const control = matchMedia("(pointer: coarse)").matches || parts?.control.disabled ? null : parts?.control;
    (control ?? side).focus({ preventScroll: true });
    control?.select?.();
    dialog.scrollTo(0, 0);
  }

  const look = (place) => viewer.element.hidden || viewer.show(item.key, place);

  function fieldMenu() {
    const names = [...answers(item).keys()];
    const menu = select({ class: "field-menu", "aria-label": "Field" }, { ...names });
    menu.value = names.indexOf(name);
    menu.onchange = () => {
      show(item, names[menu.value]);
      side.querySelector(".field-menu").focus();
    };
    return menu;
  }

  const backButton = () => trail.length > 0 && h("button", { type: "button", onclick: () => move(back) }, "Back");

  function saved(answer) {
    changed();
    if (only) return dialog.close();
    if (answer.key === item?.key) item = answer;
    recount();
    return move(onward);
  }

  function undone(answer) {
    changed();
    if (!only) recount();
    show(answer, name);
  }

  function end(content) {
    item = null;
    update(title, "Check answers");
    viewer.element.hidden = true;
    side.replaceChildren(content, h("div", { class: "row" }, backButton()));
    side.focus();
  }

  function skipped(number) {
    const again = h("button", { type: "button", class: "link", onclick: () => move(onward) }, "Go through them");
    return empty(`${several(number, "answer")} still to check`, again);
  }

  function allDone() {
    const href = address(`${path}/results`, { format: "xlsx" });
    return empty("No answer is left to check", h("a", { href, download: true }, "Download the spreadsheet"));
  }

  side.onkeydown = (event) => {
    const step = !only && { PageDown: item && onward, PageUp: trail.length && back }[event.key];
    if (!step) return;
    event.preventDefault();
    move(step);
  };
  dialog.addEventListener("close", () => {
    closed.abort();
    dialog.remove();
    // The link that opened it goes with the last answer to check.
    if (document.activeElement === document.body) document.getElementById("view").focus({ preventScroll: true });
  });
  viewer.element.hidden = true;
  document.body.append(dialog);
  dialog.showModal();
  if (!only) recount();
  move(only ? () => goTo(only) : onward);
  return dialog;
}
