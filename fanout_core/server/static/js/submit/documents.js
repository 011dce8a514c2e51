// Documents that are dropped or chosen, and sending those that the server does not have yet.

import { Refusal, find, get, putFile, send } from "../api.js";
import { h, update } from "../dom.js";
import { bytes, count, several, some } from "../format.js";
import { withFault } from "../parts/form.js";
import { meter } from "../parts/progress.js";
import { notice } from "../parts/table.js";
import { isReadable } from "./item_file.js";

const AT_ONCE = 3; // Of the six connections that a browser allows.
const DRAW_MS = 100;
const ENDS = 2 ** 14; // Bytes at each end of two files that are compared, if their names, sizes and times are the same.
const HIDDEN = /(^|\/)(\.|~\$|__MACOSX\/)/;

/** `state` keeps the `files` by name, and the `upload` that was begun for them. `read(wanted)` sends them. */
export function documents(job, state, counted) {
  const files = (state.files ??= new Map());
  const [chosen, progress, limits] = [h("div", { class: "stack" }), h("div", { class: "sent" }), h("small")];
  const kinds = job.files.join(" ");
  const taken = (name) => !HIDDEN.test(name) && job.files.some((ending) => name.toLowerCase().endsWith(ending));
  let sending = null; // Aborting it stops the upload.
  let adding = Promise.resolve();
  let renamed = [];

  function change(alter) {
    sending?.abort();
    alter();
    draw();
    zone.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function add(pairs) {
    adding = adding.then(async () => {
      const named = await withOwnNames(pairs, files);
      renamed = [...named.keys()].filter((name, at) => name !== pairs[at][0]);
      change(() => named.forEach((file, name) => files.set(name, file)));
    });
  }

  function picker(label, attributes) {
    const input = h("input", { type: "file", hidden: true, "aria-label": label, ...attributes });
    input.onchange = () => {
      add([...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
      input.value = "";
    };
    return [h("button", { type: "button", onclick: () => input.click() }, label), input];
  }

  function draw() {
    const names = [...files.keys()];
    const [good, other] = [names.filter(taken), names.filter((name) => !taken(name) && !HIDDEN.test(name))];
    const size = good.reduce((sum, name) => sum + files.get(name).size, 0);
    const clear = h(
      "button",
      { type: "button", class: "link", onclick: () => change(() => files.clear()) },
      "Remove all",
    );
    const total = h("strong", {}, `${several(good.length, "document")}, ${bytes(size)}`);
    counted({ count: good.length });
    update(progress);
    update(
      chosen,
      files.size > 0 && h("div", {}, h("div", { class: "row spread" }, total, clear), h("small", {}, some(good))),
      files.size > 0 &&
        renamed.length > 0 &&
        notice("accent", `Some files have the same name, so a number tells them apart: ${some(renamed)}`),
      other.length > 0 &&
        notice("warn", `${several(other.length, "file")} of another kind will not be read: ${some(other)}`),
    );
  }

  async function read(wanted) {
    await adding;
    if (![...files.keys()].some(taken)) {
      throw new Refusal(
        files.size ? `None of these files can be read. The job takes ${kinds}.` : "Choose some documents.",
        "items",
      );
    }
    const hold = (event) => event.preventDefault();
    addEventListener("beforeunload", hold);
    const signal = AbortSignal.any([(sending = new AbortController()).signal, wanted]);
    try {
      const listed = [...files].sort(([one], [other]) => one.localeCompare(other, undefined, { numeric: true }));
      const upload = await begin(job, state, listed);
      zone.dispatchEvent(new Event("input", { bubbles: true })); // The draft keeps the upload's id.
      await sendMissing(upload, listed, progress, signal);
      return { upload: upload.id };
    } catch (error) {
      throw Object.assign(error, { field: "items" });
    } finally {
      removeEventListener("beforeunload", hold);
    }
  }

  const buttons = h(
    "div",
    { class: "row" },
    picker("Choose files", { multiple: true }),
    picker("Choose a folder", { webkitdirectory: true }),
  );
  const attributes = { name: "items", class: "drop", tabindex: -1, "aria-label": "Documents" };
  const zone = h(
    "fieldset",
    attributes,
    h("strong", {}, "Drop files or a folder here"),
    buttons,
    h("small", {}, kinds),
    limits,
  );
  zone.ondragover = (event) => {
    event.preventDefault();
    zone.classList.add("over");
  };
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = async (event) => {
    event.preventDefault();
    zone.classList.remove("over");
    const dropped = [...event.dataTransfer.items].filter(({ kind }) => kind === "file");
    const named = (file) => [[file.name, file]];
    const found = dropped.map((item) =>
      item.webkitGetAsEntry() ? filesIn(item.webkitGetAsEntry()) : named(item.getAsFile()),
    );
    try {
      add((await Promise.all(found)).flat());
    } catch (error) {
      update(progress, notice("bad", `What was dropped could not be read: ${error.message}`));
    }
  };
  get("uploads").then(
    (allowed) => update(limits, limitsText(allowed)),
    () => {},
  );
  draw();
  return {
    element: h("div", { class: "stack" }, h("div", { class: "field" }, withFault(zone)), chosen, progress),
    read,
  };
}

function limitsText({ enabled, max_files, max_file_bytes, max_bytes }) {
  if (!enabled) return h("span", { class: "warn" }, "Uploads are off, since this server has no FANOUT_UPLOADS.");
  return `Up to ${count(max_files)} files of ${bytes(max_file_bytes)} each, and ${bytes(max_bytes)} in all`;
}

/** Pairs of a relative name and a file. */
async function filesIn(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((got, failed) => entry.file(got, failed))]];
  const [reader, found] = [entry.createReader(), []];
  for (;;) {
    const batch = await new Promise((got, failed) => reader.readEntries(got, failed));
    if (!batch.length) return found.flat();
    found.push(...(await Promise.all(batch.map(filesIn))));
  }
}

/** A file whose name is taken gets one such as "a (2).pdf", unless it is the file that has the name, chosen again. */
async function withOwnNames(pairs, held) {
  const named = new Map();
  for (const [given, file] of pairs) {
    let name = given;
    for (let n = 2; named.has(name) || (held.has(name) && !(await replaces(file, held.get(name)))); n++) {
      name = given.replace(/(\.[^./]*)?$/, ` (${n})$1`);
    }
    named.set(name, file);
  }
  return named;
}

async function replaces(file, old) {
  if (!(await isReadable(old))) return true; // It has changed on the disk.
  if (file.size !== old.size || file.lastModified !== old.lastModified) return false;
  const ends = (each) => new Blob([each.slice(0, ENDS), each.slice(-ENDS)]).text().catch(() => null);
  return (await ends(file)) === (await ends(old));
}

/** The upload that was begun for these very files, or a new one. */
async function begin(job, state, listed) {
  const content = JSON.stringify([job.name, listed.map(([name, file]) => [name, file.size, file.lastModified])]);
  const begun = state.upload?.content === content && (await find(`uploads/${state.upload.id}`));
  const files = listed.map(([name, { size }]) => ({ name, size }));
  const upload = begun || (await send("POST", "uploads", { job: job.name, files }));
  state.upload = { content, id: upload.id };
  return upload;
}

async function sendMissing(upload, listed, progress, signal) {
  const waiting = [...upload.missing];
  const underWay = new Map();
  let [done, doneBytes] = [upload.files - waiting.length, waiting.reduce((sum, { size }) => sum - size, upload.bytes)];
  let fault;

  function draw() {
    const sent = [...underWay.values()].reduce((sum, part) => sum + part, doneBytes);
    const total = `${bytes(upload.bytes)} sent, ${count(done)} of ${several(upload.files, "document")}`;
    update(progress, meter("Upload", sent, upload.bytes, total, bytes(sent)));
  }

  async function sendInTurn() {
    while (waiting.length && !fault && !signal.aborted) {
      const { number, name, size } = waiting.shift();
      const file = listed[number][1];
      try {
        await putFile(`uploads/${upload.id}/files/${number}`, file, (part) => underWay.set(number, part), signal);
        [done, doneBytes] = [done + 1, doneBytes + size];
      } catch (error) {
        const stopped = `The upload stopped at ${name}: ${error.message}. Try again, and only what is missing is sent.`;
        const changed = `${name} has changed since you chose it. Choose it again.`;
        fault ??= new Refusal((await isReadable(file)) ? stopped : changed);
      }
      underWay.delete(number);
    }
  }

  draw();
  progress.scrollIntoView({ block: "center" });
  const timer = setInterval(draw, DRAW_MS);
  await Promise.all(Array.from({ length: AT_ONCE }, sendInTurn));
  clearInterval(timer);
  if (signal.aborted) {
    update(progress);
    throw new Refusal("The upload was stopped, since the documents were changed.");
  }
  draw();
  if (fault) throw fault;
}
