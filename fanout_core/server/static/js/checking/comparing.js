// A task beside its first task or a file of known answers: the agreement for each column, and the differences.

import { address, get, send } from "../api.js";
import { h, update } from "../dom.js";
import { count, isObject, several, shorten } from "../format.js";
import { adjusting } from "../location.js";
import { form, formData } from "../parts/form.js";
import { meter } from "../parts/progress.js";
import { notice, table } from "../parts/table.js";
import { chosenFile, inFormTerms } from "../submit/item_file.js";
import { words } from "../task/answers.js";

const PAGE = 100;
const CELL = 240; // Characters.
const COLUMNS_TRIED = 12;
const TABLE = /\.(csv|tsv|xls[xm]|jsonl?)$/i;
const NO_VALUE = { missing: "no such item", failed: "failed", unfinished: "not run" };

/** It is hidden until `open()`, or until a file is dropped anywhere on the page. `task()` gives the task as it is now. */
export function comparePanel(life, task) {
  const element = h("section", {
    class: "card stack comparison",
    "aria-label": "Comparison",
    tabindex: -1,
    hidden: true,
  });
  const outcome = h("div", { class: "stack" });
  let file, known;

  function build() {
    const { rerun_of } = task();
    file = chosenFile({}, () => {}, { label: "Known answers", guessKey: (rows) => keyColumn(task(), rows) });
    const withFirst = rerun_of && h("button", { type: "submit" }, `Compare with task #${rerun_of}`);
    const withFile = h("button", { type: "submit", class: "primary" }, "Compare with the file");
    const busy = h("span", { class: "muted while-busy" }, "Comparing…");
    const about =
      "Choose or drop a spreadsheet with a row for each item, and columns that are named as the answers are.";
    const settings = h(
      "details",
      { open: true },
      h("summary", {}, "A file of known answers"),
      h("p", { class: "muted" }, about),
      file.element,
    );
    known = form(
      { class: "stack" },
      settings,
      h("div", { class: "row" }, withFile, withFirst, busy),
      async (button) => {
        update(outcome);
        const fields = button === withFirst ? null : (await file.read()).file;
        await compare(fields, [], 0);
        settings.open = false;
      },
    );
    const close = h("button", { class: "quiet", onclick: () => (element.hidden = true) }, "Close");
    element.append(h("div", { class: "row spread" }, h("h2", {}, "Compare"), close), known, outcome);
  }

  /** With no `fields` of a file, the other side is the first task. It may take long, and so has no time limit. */
  async function compare(fields, earlier, offset) {
    const { id, rerun_of } = task();
    const path = address(`tasks/${id}/compare`, {
      other: (!fields && rerun_of) || null,
      only_fields: true,
      offset,
      limit: PAGE,
    });
    const found = await send(fields ? "POST" : "GET", path, fields ? formData(fields) : undefined, life).catch(
      inFormTerms,
    );
    const differences = [...earlier, ...found.differences];
    const more = () => compare(fields, differences, differences.length);
    const other = fields ? fields.file.name : `task #${rerun_of}`;
    outcome.replaceChildren(
      ...report(found, differences, other, fields ? "Known" : `In ${other}`, more).filter(Boolean),
    );
  }

  function open() {
    if (!file) build();
    element.hidden = false;
    element.focus();
    element.scrollIntoView();
  }

  // A drop that is meant for a dialog or a file control is theirs.
  const isOurs = (event) =>
    event.dataTransfer.types.includes("Files") && task().total > 0 && !document.querySelector("dialog[open]");
  addEventListener("dragover", (event) => isOurs(event) && event.preventDefault(), { signal: life });
  function drop(event) {
    if (!isOurs(event)) return;
    event.preventDefault();
    open();
    const [dropped] = event.dataTransfer.files;
    const other = `${dropped.name} is not a table of known answers. To add documents to the task, use Add items.`;
    if (!TABLE.test(dropped.name)) return outcome.replaceChildren(notice("warn", other));
    file.choose(dropped);
    known.requestSubmit();
  }
  addEventListener("drop", drop, { signal: life });
  return { element, open };
}

/** The first column whose first values are among the task's keys, or else the first with names of files. */
async function keyColumn(task, rows) {
  const filled = rows.filter(isObject);
  const columns = Object.keys(filled[0] ?? {}).slice(0, COLUMNS_TRIED);
  const [{ key = "" } = {}] = (await get(`tasks/${task.id}/items`, { limit: 1, brief: true })).items;
  if (columns.includes("key") || key === "0") return columns.find((name) => name === "key"); // The items are numbered.
  const isKey = async (value) => {
    const query = { key: words(value), brief: true };
    const found = query.key && (await get(`tasks/${task.id}/items`, query).catch(() => null));
    return found?.items?.length > 0;
  };
  for (const name of columns)
    if ((await Promise.all(filled.map((row) => isKey(row[name])))).includes(true)) return name;
  return columns.find((name) => filled.every((row) => /.\.[a-z]{2,8}$/i.test(row[name])));
}

function report(found, differences, other, theirs, more) {
  const share = ({ same, total }) => `${Math.floor((1000 * same) / total) / 10}%`;
  const scores = [
    { title: "Column", width: "25%", narrow: "whole", cell: ([name]) => name },
    { title: "Agreement", width: "7rem", narrow: "labelled", cell: ([, score]) => h("strong", {}, share(score)) },
    {
      title: "The same",
      narrow: "labelled",
      cell: ([name, { same, total }]) => meter(`Agreement of ${name}`, same, total),
    },
    { title: "Remarks", untitled: true, narrow: "whole", cell: ([, score]) => h("small", {}, remarks(score)) },
  ];
  const value = (each) => shorten(words(each), CELL) || h("span", { class: "muted" }, "nothing");
  const gap = (text) => h("span", { class: "muted" }, text);
  const ours = (miss) => [
    NO_VALUE[miss.reason] ? gap(NO_VALUE[miss.reason]) : value(miss.value),
    miss.corrected && h("small", {}, "corrected"),
  ];
  const key = (miss) =>
    miss.reason === "missing" ? miss.key : h("a", adjusting({ key: miss.key, item: null }), miss.key);
  const misses = [
    { title: "Key", width: "25%", narrow: "whole", cell: key },
    { title: "Column", width: "20%", narrow: "whole", cell: (miss) => miss.column },
    { title: "This task", narrow: "labelled", cell: ours },
    {
      title: theirs,
      narrow: "labelled",
      cell: (miss) => (miss.reason === "unknown" ? gap("no answer") : value(miss.expected)),
    },
  ];
  const listed = (text, names, number = names.length) =>
    number > 0 &&
    h("small", {}, `${text}: ${names.slice(0, 5).join(", ")}${number > 5 ? ` and ${count(number - 5)} more` : ""}`);
  return [
    h("h3", {}, `Compared with ${other}`),
    table("Agreement", scores, Object.entries(found.columns), ([name]) => name),
    listed("Not in this task, and counted as misses", found.missing, found.missing_count),
    listed("Only in this task, and not counted", found.extra, found.extra_count),
    listed("Columns that no answer has", found.ignored),
    h("h3", {}, found.difference_count ? several(found.difference_count, "difference") : "No differences"),
    differences.length > 0 && table("Differences", misses, differences, () => null),
    differences.length < found.difference_count && form({}, [], h("button", { type: "submit" }, "Show more"), more),
  ];
}

function remarks({ unanswered, corrected }) {
  return [unanswered && `${count(unanswered)} with no answer`, corrected && `${count(corrected)} from a person`]
    .filter(Boolean)
    .join(", ");
}
