// An item's document, a page at a time, with a passage marked. The server sends pictures and text, never markup.

import { Refusal, address, get } from "../api.js";
import { h, update } from "../dom.js";
import { count, sentence } from "../format.js";
import { empty, loading } from "../parts/table.js";

const LONGEST_PASSAGE = 1000; // The server's limit.

/** `show(key, {passage, page, boxes})` opens a document at a passage. A scan's `boxes` say where on the page it is. */
export function sourceViewer(life, task) {
  const path = `tasks/${task.id}/document`;
  const find = h("input", {
    enterkeyhint: "search",
    placeholder: "Find in the document",
    "aria-label": "Find in the document",
  });
  const paging = h("div", { class: "row" });
  const status = h("small", { role: "status" });
  const sheet = h("div", { class: "sheet", tabindex: 0, role: "group", "aria-label": "Page" }, loading());
  const save = h("a", { download: true, hidden: true }, "Download the file");
  let key, known, shown, reading;

  async function read(page, onward) {
    reading?.abort();
    const signal = AbortSignal.any([life, (reading = new AbortController()).signal]);
    const passage = find.value.trim();
    const placed = passage === known.passage && known.boxes;
    const encoding = typeof task.params.encoding === "string" ? task.params.encoding : null;
    sheet.ariaBusy = "true";
    try {
      const query = { key, page, find: passage.slice(0, LONGEST_PASSAGE), onward: onward && !placed, encoding };
      shown = await get(path, query, signal);
      if (placed && !shown.text && shown.page === known.page) Object.assign(shown, { boxes: placed, found: "whole" });
      draw(passage, onward);
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      if (signal.aborted) return;
      const again = h("button", { type: "button", class: "link", onclick: () => read(page, onward) }, "Try again");
      sheet.replaceChildren(empty("This document cannot be shown", `${sentence(error.message)}. `, again));
      save.hidden = error.status !== 409;
      for (const part of [paging, status]) update(part);
    }
    sheet.ariaBusy = null;
  }

  function draw(passage, onward) {
    const { page, page_count, text, note } = shown;
    const turn = (label, to) => {
      const off = to < 1 || to > page_count;
      const onclick = off ? null : () => read(to, false);
      return h(
        "button",
        { type: "button", class: "repeats", "aria-label": label, "aria-disabled": `${off}`, onclick },
        to < page ? "‹" : "›",
      );
    };
    const place = h("span", {}, `${text ? "Part" : "Page"} ${count(page)} of ${count(page_count)}`);
    update(paging, page_count > 1 && [turn("Previous page", page - 1), place, turn("Next page", page + 1)]);
    update(status, passage && outcome(shown, onward), note && ` This is the text that was read, since ${note}.`);
    save.hidden = Boolean(note);
    sheet.replaceChildren(text ? asText(text) : asPicture(shown));
    if (text) goToMark();
  }

  function asPicture({ page, boxes }) {
    const picture = h("img", { src: address(`${path}/picture`, { key, page }), alt: `Page ${page} of ${key}` });
    const element = h("div", { class: "picture" }, picture);
    const share = (part) => `${100 * part}%`;
    const mark = ([left, top, right, bottom]) =>
      h("mark", {
        style: { left: share(left), top: share(top), width: share(right - left), height: share(bottom - top) },
      });
    picture.onload = () => {
      element.append(...boxes.map(mark));
      goToMark();
    };
    picture.onerror = () => element.replaceWith(empty("This page could not be drawn"));
    return element;
  }

  // scrollIntoView would move the dialog too, and on a phone take the value off the screen.
  function goToMark() {
    sheet.scrollTo(0, 0);
    const [mark, frame] = [sheet.querySelector("mark")?.getBoundingClientRect(), sheet.getBoundingClientRect()];
    const left = mark?.right > frame.right ? mark.left - frame.left - 16 : 0;
    if (mark) sheet.scrollTo(left, mark.top - frame.top - frame.height / 3);
  }

  function show(itemKey, { passage = "", page, boxes }) {
    if (key !== itemKey) sheet.replaceChildren(loading());
    key = itemKey;
    known = { passage: passage.replace(/\s+/g, " ").trim(), page, boxes: isBoxes(boxes) && boxes };
    find.value = known.passage;
    save.href = address(`${path}/file`, { key });
    shown = null;
    read(Number.isInteger(page) && page > 0 ? page : 1, true);
  }

  // A second Enter goes on to the next page that has it.
  let sought;
  find.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    read((shown?.page ?? 1) + Number(sought === find.value && Boolean(shown?.found)), true);
    sought = find.value;
  };
  const tools = h("div", { class: "row tools" }, find, paging);
  const foot = h("div", { class: "row spread" }, status, h("small", {}, save));
  return { element: h("section", { class: "source-viewer", "aria-label": "Document" }, tools, sheet, foot), show };
}

const isBoxes = (boxes) => Array.isArray(boxes) && boxes.length > 0 && boxes.every((box) => box?.length === 4);

function asText(pieces) {
  return h(
    "p",
    { class: "lines", dir: "auto" },
    pieces.map((piece, at) => (at % 2 ? h("mark", {}, piece) : piece)),
  );
}

function outcome({ found, scanned }, onward) {
  if (found)
    return found === "whole" ? "The passage is marked." : "Only pieces of the passage are here. They are marked.";
  return `It was not found ${onward ? "in the document" : "on this page"}.${scanned ? " A scan cannot be searched." : ""}`;
}
