// Items that are pasted or in a file, with a preview of how the server reads them.

import { Refusal, address, send } from "../api.js";
import { h, update } from "../dom.js";
import { count, isObject, plain, several, shorten } from "../format.js";
import { bound, checkbox, field, formData, select } from "../parts/form.js";
import { notice } from "../parts/table.js";

const UPLOAD_MIB = 256; // The server's limit. It hangs up on a larger body, and a browser then hides its answer.
const PREVIEW_BYTES = 4 * 2 ** 20; // Of a text file. A workbook can only be read whole.
const FEWEST_ROWS = 5; // All that is asked of such a start, whose last row is cut off.
const MOST_ITEMS = 10_000_000;
const TYPING_MS = 300;
const [COLUMNS_SHOWN, CELL] = [12, 80];
const FORMATS = {
  "": "Automatic",
  lines: "One item on each line",
  cells: "Cells from a spreadsheet",
  csv: "CSV",
  tsv: "TSV",
  json: "JSON array",
  jsonl: "JSON Lines",
  xlsx: "Excel workbook",
  references: "References, such as RIS or BibTeX",
};

/** Rethrow an upload's error with the command line's options named as this form names them. */
export function inFormTerms(error) {
  error.message = error.message
    .replace(/^pasted items[,:] /, "")
    .replace(/--format (\w+)/g, (option, format) =>
      Object.hasOwn(FORMATS, format) ? `the format “${FORMATS[format]}”` : option,
    )
    .replace(/--rows ([\d,-]*[\d-])/g, "the rows “$1”")
    .replace(/--(format|sheet|rows|encoding|key-column)\b/g, (_, name) => `the ${name.replace("-", " ")}`);
  throw error;
}

/** A browser will not read a file that has changed since it was chosen, and reports that as a network error. */
export function isReadable(file) {
  // A slice with no bytes is never read from the disk.
  return (file.size ? file.slice(0, 1) : file).arrayBuffer().then(
    () => true,
    () => false,
  );
}

export function pastedItems(state, counted) {
  const text = bound(h("textarea", { name: "items", rows: 7, spellcheck: "false", wrap: "off" }), state, "text");
  const header = bound(h("input", { type: "checkbox" }), state, "header");
  const oneColumn = checkbox("The first line is a heading", header);
  const content = [
    field("Pasted items", text, "One on each line, JSON, or cells from a spreadsheet with their headings."),
    oneColumn,
  ];

  return withPreview(
    state,
    content,
    [],
    async () => {
      const isJson = /^\s*(\{|\[\s*([[\]{"\d-]|$))/.test(text.value);
      const hasTabs = text.value.trim().includes("\t");
      oneColumn.hidden = isJson || hasTabs || Boolean(state.format);
      if (!text.value.trim()) return null;
      const cells = !isJson && (hasTabs || header.checked);
      return {
        file: new File([text.value], "pasted items", { lastModified: 0 }),
        format: state.format || (cells ? "cells" : ""),
      };
    },
    { lacking: "Paste at least one item.", counted },
  );
}

/** `choose(file)` is as if it had been chosen. `guessKey(rows)` may resolve to a key column, while none is chosen. */
export function chosenFile(state, counted, { label = "File of items", guessKey } = {}) {
  const input = h("input", { name: "items", type: "file" });
  const [sheet, encoding] = ["sheet", "encoding"].map((name) => bound(h("input", { name }), state, name));
  const options = [field("Sheet", sheet, "Blank is the first."), field("Encoding", encoding, "Blank detects it.")];
  function show(file) {
    const chosen = new DataTransfer();
    chosen.items.add(file);
    input.files = chosen.files;
  }
  if (state.file) show(state.file);
  // Choosing the same file again, once it is corrected, may count as cancelling.
  input.oncancel = () => input.files[0] !== state.file && input.dispatchEvent(new Event("input", { bubbles: true }));
  input.oninput = () => {
    const [file] = input.files;
    if (file && state.name !== file.name) {
      for (const name of ["format", "sheet", "encoding", "rows"]) input.form.elements[name].value = state[name] = "";
    }
    Object.assign(state, { file, name: file?.name ?? state.name });
  };
  const hint = `CSV, TSV, xlsx, JSON, JSON Lines, references or plain lines, up to ${UPLOAD_MIB} MiB.`;

  function choose(file) {
    show(file);
    input.dispatchEvent(new Event("input", { bubbles: true }));
  }

  const source = withPreview(
    state,
    field(label, input, hint),
    options,
    async () => {
      const { file, format } = state;
      const book = isWorkbook(state);
      [options[0].hidden, options[1].hidden] = [!book, book];
      if (!file) return null;
      if (file.size >= UPLOAD_MIB * 2 ** 20) {
        throw new Refusal(`The file is over ${UPLOAD_MIB} MiB. Submit it with fanout submit --items.`, "items");
      }
      if (!(await isReadable(file))) {
        input.value = "";
        state.file = undefined;
        throw new Refusal(`${file.name} has changed since you chose it. Choose it again.`, "items");
      }
      return { file, format, ...(book ? { sheet: sheet.value } : { encoding: encoding.value.trim() }) };
    },
    { lacking: "Choose a file.", counted, guessKey },
  );
  return { ...source, choose };
}

const isWorkbook = ({ file, format }) => (format ? format === "xlsx" : /\.xls[xm]$/i.test(file?.name));

/** `gather()` resolves to an upload's fields, or to null while there is nothing to send, which `lacking` then says. */
function withPreview(state, content, options, gather, { lacking, counted, guessKey }) {
  const format = bound(select({ name: "format" }, FORMATS), state, "format");
  const keyColumn = h("select", { name: "key_column", oninput: () => (state.key_column = keyColumn.value) });
  const keyField = field("Key column", keyColumn, "It names each item in the results.");
  const lines = bound(h("input", { name: "rows" }), state, "rows");
  const linesField = field("Rows", lines, "A table's lines to read, header first, such as 3,5-. Blank finds them.");
  const shown = h("div", { class: "stack preview" });
  let [timer, latest] = [null, 0];

  async function preview(whole = false) {
    clearTimeout(timer);
    const mine = ++latest;
    const gathered = await gather();
    const fields = gathered && { ...gathered, rows: lines.value.trim() };
    const found = fields && (await readStart(fields, whole));
    const guess = found && !state.key_column && (await guessKey?.(found.rows));
    if (mine !== latest) return [fields, found];
    if (guess) state.key_column = guess;
    const columns = [...new Set(found?.rows.filter(isObject).flatMap(Object.keys))];
    keyColumn.replaceChildren(
      new Option("None: number the items", ""),
      ...columns.map((name) => new Option(name, name)),
    );
    // A key column that this file seems to lack stays chosen, and the server then refuses it by name.
    const kept = state.key_column && !columns.includes(state.key_column);
    if (kept) keyColumn.append(new Option(`${state.key_column}${found ? " (not found)" : ""}`, state.key_column));
    keyColumn.value = state.key_column ?? "";
    keyField.hidden = !(fields && (columns.length || kept));
    const number = found ?? { count: 0, more: Boolean(fields) };
    const countAll = h(
      "button",
      { type: "button", class: "link", onclick: () => previewQuietly(true) },
      "Count them all",
    );
    update(shown, found && rowsTable(found, columns), number.more && h("p", {}, countAll));
    counted(number);
    return [fields, found];
  }

  function previewQuietly(whole = false) {
    const mine = latest + 1;
    preview(whole).catch((error) => {
      if (!(error instanceof Refusal)) throw error;
      if (mine !== latest) return;
      update(shown, notice("warn", plain(error.message)));
      counted({ count: 0 });
    });
  }

  async function read() {
    update(shown);
    const [fields, found] = await preview();
    if (!fields) throw new Refusal(lacking, "items");
    if (found?.count === 0) throw new Refusal("There are no items in this. Headings alone are not an item.", "items");
    return { file: { ...fields, key_column: state.key_column ?? "" } };
  }

  keyField.hidden = true;
  const settings = h("div", { class: "columns halves" }, field("Format", format), keyField, options, linesField);
  const element = h("div", { class: "stack" }, content, shown, settings);
  element.oninput = ({ target }) => {
    if (target === keyColumn) return;
    clearTimeout(timer);
    timer = setTimeout(previewQuietly, TYPING_MS);
  };
  // Enter shows how the file now reads. Submitting would run items that nobody has seen.
  element.onkeydown = (event) => {
    if (event.key !== "Enter" || event.target.type !== "text") return;
    event.preventDefault();
    previewQuietly();
  };
  previewQuietly();
  return { element, read };
}

/** Null if only the start of a large file was sent, and that could not be read by itself. */
async function readStart(fields, whole) {
  const cut = !whole && fields.file.size > PREVIEW_BYTES && !isWorkbook(fields);
  const file = cut ? new File([fields.file.slice(0, PREVIEW_BYTES)], fields.file.name) : fields.file;
  try {
    const path = address("tasks/preview", { limit: cut ? FEWEST_ROWS : MOST_ITEMS });
    return await send("POST", path, formData({ ...fields, file })).catch(inFormTerms);
  } catch (error) {
    if (cut && error.status === 422) return null;
    throw error;
  }
}

function rowsTable({ rows, count: read, more }, allColumns) {
  if (!read) return notice("warn", "There are no items in this.");
  const columns = allColumns.slice(0, COLUMNS_SHOWN);
  const text = (value) => shorten(typeof value === "string" ? value : (JSON.stringify(value) ?? ""), CELL);
  const cells = (row) => (columns.length && isObject(row) ? columns.map((name) => row[name]) : [row]);
  const head = h(
    "tr",
    {},
    (columns.length ? columns : ["Item"]).map((name) => h("th", { scope: "col" }, name)),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      {},
      cells(row).map((value) => h("td", {}, text(value))),
    ),
  );
  const grid = h("table", { class: "grid", "aria-label": "Preview" }, h("thead", {}, head), h("tbody", {}, body));
  const total = more ? `More than ${count(read)} items` : several(read, "item");
  const hidden = allColumns.length > columns.length && `, in ${count(allColumns.length)} columns`;
  return [
    h("div", { class: "scrolls", tabindex: 0, role: "group", "aria-label": "First rows" }, grid),
    h("small", { role: "status" }, total, hidden, read > rows.length ? `. These are the first ${rows.length}.` : "."),
  ];
}
