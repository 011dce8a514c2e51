// One answer, with what speaks for and against it, and the form that accepts or corrects it.

import { send } from "../api.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";
import { field, form } from "../parts/form.js";
import { notice } from "../parts/table.js";
import { quotation, words } from "../task/answers.js";
import { valueInput } from "./value_input.js";

/** Where to look in the document: at the quotation or, with none, for the value itself. */
export function placeOf({ quote, value, page, boxes }) {
  const passage = quote || (typeof value === "boolean" || value === null ? "" : [value].flat()[0]);
  return { passage: words(passage ?? ""), page, boxes };
}

/** `on` has `look(place)`, and `saved()` and `undone()`, which get the item as the server answers with it.
 * `steps` are more buttons. */
export function answerForm(task, key, name, answer, asked, on, steps) {
  const { value, said, corrected, warning, sources } = answer;
  const input = valueInput(asked, value, { joined: answer.joined });
  const path = `tasks/${task.id}`;
  const button = h("button", { type: "submit", class: "primary writes" });
  const showEdited = () => (button.textContent = input.edited() ? "Save the correction" : "Accept");
  const undo = h("button", { type: "submit", class: "quiet writes" }, "Take it back");

  const look = (source) =>
    h("button", { type: "button", class: "link", onclick: () => on.look(placeOf(source)) }, "Show");
  const quoted = sources.filter(({ quote }) => quote || sources.length > 1);
  const content = [
    asked?.description && h("p", { class: "muted" }, words(asked.description)),
    warning && !corrected && notice("warn", sentence(words(warning))),
    quoted.map((source) =>
      quotation(source, { withValue: sources.length > 1, after: quoted.length > 1 && look(source) }),
    ),
    corrected &&
      notice(
        "good",
        answer.accepted ? "A person accepted it." : `A person corrected it from ${words(said) || "nothing"}.`,
      ),
    field("Value", input.element, input.hint),
  ];
  const buttons = h("div", { class: "row" }, button, steps, corrected && undo);
  const element = form({ class: "stack", oninput: showEdited }, content, buttons, async (pressed) => {
    if (pressed === undo) on.undone(await send("POST", `${path}/uncorrect`, { key, columns: [name] }));
    else await on.saved(await send("POST", `${path}/correct`, { key, values: { [name]: input.read() } }));
  });

  input.element.disabled = document.body.classList.contains("read-only");
  input.element.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) element.requestSubmit(button); // A key that is held would accept answers unseen.
  };
  showEdited();
  return { element, control: input.element };
}
