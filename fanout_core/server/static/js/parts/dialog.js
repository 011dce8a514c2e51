// Modal dialogs. The browser keeps focus inside one, closes it on Escape, and gives focus back.

import { focusArea, h } from "../dom.js";
import { form } from "./form.js";

/**
 * Open a dialog and return it. `buttons` submit it to `act(button)`, and the first is the one that Enter presses.
 * It closes once `act` has succeeded, unless that gives false.
 */
export function ask({ title, content, dismiss = "Close", buttons = [], act }) {
  const dialog = h("dialog", { "aria-label": title });
  // With nothing to fill in, focus starts on the harmless button.
  const close = h("button", { type: "button", onclick: () => dialog.close() }, dismiss);
  const row = h("div", { class: "row buttons" }, buttons, close);
  dialog.append(
    form({ class: "stack" }, [h("h2", {}, title), content], row, async (button) => {
      if ((await act(button)) !== false) dialog.close();
    }),
  );
  close.autofocus = buttons.length > 0 && !dialog.querySelector("input");
  const area = focusArea(document.activeElement);
  dialog.addEventListener("close", () => {
    dialog.remove();
    // What the dialog did may have removed the button that opened it.
    if (document.activeElement === document.body) area?.focus({ preventScroll: true });
  });
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
