// A page of items as a table. Only a preview of each is kept; the dialog reads one in full.

import { h } from "../dom.js";
import { count, shorten, some } from "../format.js";
import { adjusting } from "../location.js";
import { amounts } from "../parts/money.js";
import { badge } from "../parts/progress.js";
import { table } from "../parts/table.js";
import { answerCell, answersOf } from "./answers.js";
import { isOpen } from "./item.js";

const PREVIEW = 200; // Characters; more than the widest cell shows.
const FIELD_REM = 14;

export function toRow(item) {
  const brief = (value) => (value === null ? null : shorten(JSON.stringify(value), PREVIEW));
  const error = item.state === "succeeded" || item.error === null ? null : shorten(item.error, PREVIEW);
  const on_item_error = item.on_item_error && `on_item: ${shorten(item.on_item_error, PREVIEW)}`;
  const note = typeof item.result?.note === "string" && shorten(item.result.note, PREVIEW);
  const answers = answersOf(item, Object.keys(item.correction ?? {}));
  const data = item.data === "null" ? null : shorten(item.data, PREVIEW); // The start of its JSON.
  return { ...item, data, result: brief(item.result), error, on_item_error, answers, note };
}

/** `selected` is the set of keys that are ticked, or null if none may be. `changed` is called when it has changed. */
export function itemTable(rows, selected, changed) {
  function key(row) {
    const name = row.key.trim() ? shorten(row.key, PREVIEW) : JSON.stringify(row.key);
    function onclick() {
      if (!selected.delete(row.key)) selected.add(row.key);
      changed();
    }
    const box = { type: "checkbox", class: "writes", "aria-label": `Select ${name}`, onclick };
    const tick =
      selected &&
      h("input", {
        ...box,
        checked: selected.has(row.key),
        disabled: isOpen(row) && !selected.has(row.key),
      });
    return h("div", { class: "key" }, tick, h("a", adjusting({ item: row.position }), name));
  }

  const fields = [...new Set(rows.flatMap((row) => (row.result && row.answers ? [...row.answers.keys()] : [])))];
  const columns = fields.length
    ? answerColumns(key, fields)
    : plainColumns(
        key,
        rows.some((row) => row.spent),
      );
  const shown = table("Items", columns, rows, (row) => row.position);
  if (!fields.length) return shown;
  shown.style.setProperty("--least", `${FIELD_REM * (fields.length + 1)}rem`);
  return h("div", { class: "answers scrolls", tabindex: 0, role: "group", "aria-label": "Answers by item" }, shown);
}

const preview = (text, tone = "") => text && h("code", { class: `clipped ${tone}`, title: text }, text);

function plainColumns(key, spends) {
  const width = spends ? "17%" : "24%";
  const outcome = (row) => [
    preview(row.error ?? row.result, row.error ? "bad" : ""),
    preview(row.on_item_error, "warn"),
    row.changes?.size > 0 && h("small", { class: "changed accent" }, `Changed: ${some([...row.changes.keys()])}`),
    row.correction && h("small", { class: "good" }, `Corrected: ${some(Object.keys(row.correction))}`),
  ];
  return [
    { title: "Key", width, cell: key },
    { title: "State", width: "7.5rem", narrow: "corner", cell: badge },
    { title: "Data", width, narrow: "whole", cell: (row) => preview(row.data, "muted") },
    { title: "Result or error", narrow: "whole", cell: outcome },
    { title: "Attempts", width: "4.5rem", narrow: "minor", cell: (row) => count(row.attempts) },
    spends && { title: "Spent", width: "15%", narrow: "whole labelled", cell: (row) => amounts(row.spent) },
  ].filter(Boolean);
}

function answerColumns(key, fields) {
  const about = (row) => [
    key(row),
    row.state !== "succeeded" && badge(row),
    row.error && h("small", { class: "bad" }, row.error),
    [row.on_item_error, row.note].map((text) => text && h("small", { class: "warn" }, text)),
    row.spent && h("small", {}, amounts(row.spent)),
  ];
  return [
    { title: "Key", width: `${FIELD_REM}rem`, narrow: "whole", cell: about },
    ...fields.map((name) => ({
      title: name,
      narrow: "whole labelled",
      cell: (row) => answerCell(row.position, name, row.answers?.get(name), row.changes?.get(name)),
    })),
  ];
}
