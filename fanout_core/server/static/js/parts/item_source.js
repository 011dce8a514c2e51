// Where a new task's items come from: the job's own listing, pasted text or a file.

import { Refusal } from "../api.js";
import { h } from "../dom.js";
import { field, select } from "./form.js";

const UPLOAD_MIB = 256; // The server's limit. It hangs up on a larger body, and a browser then hides its answer.
const SOURCES = { job: "Listed by the job", pasted: "Pasted", file: "From a file" };
const FORMATS = {
  "": "Automatic",
  lines: "One item on each line",
  csv: "CSV",
  tsv: "TSV, or spreadsheet cells",
  json: "JSON array",
  jsonl: "JSON Lines",
  xlsx: "Excel workbook",
};

/** Rethrow an upload's error with the command line's options named as this form names them. */
export function inFormTerms(error) {
  error.message = error.message
    .replace(/--format (\w+)/g, (option, format) =>
      Object.hasOwn(FORMATS, format) ? `the format “${FORMATS[format]}”` : option,
    )
    .replace(/--(format|sheet|encoding|key-column)\b/g, (_, name) => `the ${name.replace("-", " ")}`);
  throw error;
}

export function itemSource() {
  const radios = Object.fromEntries(
    Object.keys(SOURCES).map((value) => [value, h("input", { type: "radio", name: "source", value, onchange: show })]),
  );
  const pasted = h("textarea", { rows: 7, spellcheck: "false", wrap: "off" });
  const file = h("input", { type: "file" });
  const format = select({ name: "format" }, FORMATS);
  const [keyColumn, sheet, encoding] = ["key_column", "sheet", "encoding"].map((name) => h("input", { name }));
  const fields = {
    pasted: field("Pasted items", pasted, "One on each line, JSON, or a table with a header row."),
    file: field("File of items", file, `CSV, TSV, xlsx, JSON, JSON Lines or plain lines, up to ${UPLOAD_MIB} MiB.`),
    sheet: field("Sheet", sheet, "Of a workbook; else the first."),
    encoding: field("Encoding", encoding, "If not UTF-8, such as cp1252."),
  };
  const options = h(
    "div",
    { class: "columns halves" },
    field("Format", format),
    field("Key column", keyColumn, "Names each item; else its position does."),
    fields.sheet,
    fields.encoding,
  );
  const chosen = () => Object.keys(radios).find((value) => radios[value].checked);
  let preferred = "job";

  function show(event) {
    if (event) preferred = chosen();
    const source = chosen();
    fields.pasted.hidden = source !== "pasted";
    fields.file.hidden = fields.sheet.hidden = fields.encoding.hidden = source !== "file";
    options.hidden = source === "job";
    // The server blames "items", whichever way they came.
    pasted.name = source === "pasted" ? "items" : "";
    file.name = source === "file" ? "items" : "";
  }

  /** Offer the job's own listing only if it has one. */
  function suit(job) {
    radios.job.parentElement.hidden = radios.job.disabled = !job.has_items;
    radios[preferred === "job" && !job.has_items ? "pasted" : preferred].checked = true;
    show();
  }

  /** The upload's fields, or null if the job lists its items. */
  function upload() {
    const reading = { format: format.value, key_column: keyColumn.value };
    if (chosen() === "job") return null;
    if (chosen() === "pasted") {
      if (!pasted.value.trim()) throw new Refusal("Paste at least one item.", "items");
      return { ...reading, file: new File([pasted.value], "pasted items") };
    }
    const [picked] = file.files;
    if (!picked) throw new Refusal("Choose a file.", "items");
    if (picked.size >= UPLOAD_MIB * 2 ** 20) {
      throw new Refusal(`The file is over ${UPLOAD_MIB} MiB. Submit it with fanout submit --items.`, "items");
    }
    return { ...reading, file: picked, sheet: sheet.value, encoding: encoding.value.trim() };
  }

  const choices = Object.entries(SOURCES).map(([value, label]) => h("label", {}, radios[value], label));
  const group = h("fieldset", {}, h("legend", {}, "Items"), h("div", { class: "row" }, choices));
  return { element: h("div", { class: "stack" }, group, fields.pasted, fields.file, options), suit, upload };
}
