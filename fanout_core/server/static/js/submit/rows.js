// A list of objects as a small table of controls.

import { h, update } from "../dom.js";
import { some } from "../format.js";
import { clearFaults, withFault } from "../parts/form.js";
import { notice } from "../parts/table.js";
import { pastedRows } from "./pasting.js";

/** `columns` describe the properties, and `controlFor(column, value, pasted)` makes a control as in schema.js. */
export function rowsControl(schema, columns, value, controlFor) {
  const body = h("tbody", { oninput: ({ target }) => target !== body && clearFaults(target.parentNode) });
  const note = h("div", { class: "stack", role: "status" });
  const rows = new Map(); // From each row's element to its controls.
  const more = h("button", { type: "button", class: "repeats", onclick: () => focus(addRow({})) }, "Add a row");
  const focus = (row) => row.querySelector("input, select, textarea").focus();

  function addRow(values, pasted = false) {
    const controls = columns.map((column) => controlFor(column, values[column.name], pasted && column.name in values));
    const cell = ({ element }, index) =>
      h("td", { class: "whole labelled", "data-label": columns[index].title }, withFault(element));
    const remove = h("button", { type: "button", class: "quiet", onclick: () => removeRow(row) }, "Remove");
    const row = h("tr", {}, controls.map(cell), h("td", { class: "whole" }, remove));
    controls[0].element.onpaste = (event) => pasteRows(event, row);
    rows.set(row, controls);
    body.append(row);
    number();
    return row;
  }

  function removeRow(row) {
    const next = row.nextElementSibling;
    rows.delete(row);
    row.remove();
    number();
    if (next) focus(next);
    else more.focus();
  }

  function number() {
    [...rows].forEach(([row, controls], index) => {
      controls.forEach(({ element }, at) => (element.ariaLabel = `${columns[at].title}, row ${index + 1}`));
      row.querySelector("button").ariaLabel = `Remove row ${index + 1}`;
    });
  }

  // Cells that are pasted into an empty row become rows.
  function pasteRows(event, row) {
    const text = event.clipboardData.getData("text");
    if (!/[\n\t]/.test(text.trim()) || !isBlank(rows.get(row))) return;
    event.preventDefault();
    removeRow(row);
    const pasted = pastedRows(text, columns);
    for (const { element, read } of pasted.rows.flatMap((cells) => rows.get(addRow(cells, true)))) {
      try {
        read("", true);
      } catch (error) {
        element.ariaInvalid = "true";
        element.nextElementSibling.textContent = error.message;
      }
    }
    update(
      note,
      pasted.headed && h("small", {}, "The first line was taken for headings."),
      pasted.leftOut.length > 0 && notice("warn", `There is no column here for ${some(pasted.leftOut)}.`),
    );
    body.dispatchEvent(new Event("input", { bubbles: true }));
  }

  const valuesOf = (controls, path, strict) =>
    controls.map((each, at) => each.read(`${path}.${columns[at].name}`, strict));
  const blank = JSON.stringify(
    valuesOf(
      columns.map((column) => controlFor(column)),
      "",
      false,
    ),
  );
  const isBlank = (controls) => JSON.stringify(valuesOf(controls, "", false)) === blank;

  function read(path, strict) {
    const filled = [...rows.values()].filter((controls) => !isBlank(controls));
    if (!filled.length) return [];
    return filled.map((controls, index) =>
      Object.fromEntries(valuesOf(controls, `${path}.${index}`, strict).map((each, at) => [columns[at].name, each])),
    );
  }

  for (const values of value?.length ? value : [{}]) addRow(values);
  const head = ({ title, description, enum: choices }) =>
    h("th", { scope: "col", class: choices && "short" }, title, h("small", {}, description));
  const last = h("th", { scope: "col" }, h("span", { class: "unseen" }, "Remove"));
  const top = h("thead", {}, h("tr", {}, columns.map(head), last));
  return { element: [h("table", { class: "rows", "aria-label": schema.title }, top, body), note, more], read };
}
