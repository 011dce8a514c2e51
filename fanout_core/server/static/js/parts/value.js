// A user's JSON value, in full.

import { h } from "../dom.js";
import { count } from "../format.js";

const LONGEST = 100_000; // Characters. A result may be 4 MiB, and laying that out freezes the tab for seconds.

/** A heading over a text, or over any other value as indented JSON. */
export function valueBlock(title, value) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  const cut = `The first ${count(LONGEST)} of ${count(text.length)} characters.`;
  return h(
    "div",
    { class: "field", "data-key": title },
    h("h3", {}, title),
    h("pre", { tabindex: 0, role: "group", "aria-label": title }, text.slice(0, LONGEST)),
    text.length > LONGEST && h("small", {}, cut),
  );
}
