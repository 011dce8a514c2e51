// An item's calls through providers. The list has no bodies: each is read when its call is unfolded.

import { address, get } from "../api.js";
import { h, update } from "../dom.js";
import { bytes, count, moment, plain, roughly, several } from "../format.js";
import { amount } from "../parts/money.js";
import { loading } from "../parts/table.js";
import { valueBlock } from "../parts/value.js";

const PAGE = 25;
const UNFOLDED = 3; // The first calls open by themselves,
const SMALL = 200_000; // unless they have more bytes than this.
const MESSAGES_SHOWN = 50; // The last ones of a long conversation.

/** The providers that a task, or one of its items, called first. They are names that `refresh` takes. */
export async function providersOf(task, key) {
  const { calls } = await get(`tasks/${task.id}/calls`, { key, bodies: "none", limit: 200 }).catch(() => ({ calls: [] }));
  return [...new Set(calls.map((call) => call.provider))];
}

export function callsLink(task, key, text) {
  return h("a", { href: address(`tasks/${task.id}/calls/export`, { key }), download: true }, text);
}

/** It is hidden while there are none. `read(key)` brings it up to date. */
export function callsPanel(task, life) {
  const heading = h("div", { class: "row spread" });
  const list = h("ol", { class: "calls" });
  const more = h("button", { type: "button", hidden: true }, "Show more calls");
  const element = h("section", { class: "field", "aria-label": "Calls", hidden: true }, heading, list, h("p", {}, more));
  const rows = new Map(); // By cursor.
  let wanted = PAGE;

  async function read(key, signal = life) {
    const page = (query) => get(`tasks/${task.id}/calls`, { key, ...query }, signal);
    const one = async (cursor, bodies) => (await get(`tasks/${task.id}/calls`, { key, cursor, bodies, limit: 1 }, life)).calls[0];
    const calls = [];
    let cursor = null;
    do {
      const found = await page({ cursor, bodies: "none", limit: Math.min(1000, wanted - calls.length) });
      calls.push(...found.calls);
      cursor = found.next_cursor;
    } while (cursor !== null && calls.length < wanted);

    calls.forEach((call, index) => {
      if (!rows.has(call.cursor)) rows.set(call.cursor, row(call, index < UNFOLDED && call.bytes < SMALL, one));
      const shown = rows.get(call.cursor);
      update(shown.querySelector("summary"), summary(call, task));
      if (list.children[index] !== shown) list.insertBefore(shown, list.children[index] ?? null);
    });
    while (list.children.length > calls.length) list.lastChild.remove();
    const title = cursor === null ? several(calls.length, "call") : `The first ${count(calls.length)} calls`;
    update(heading, h("h3", {}, title), callsLink(task, key, "Download the calls"));
    element.hidden = !calls.length;
    more.hidden = cursor === null;
    more.onclick = () => {
      wanted = calls.length + 4 * PAGE;
      read(key).catch(() => {}); // The button stays, for another try.
    };
  }

  return { element, read };
}

function summary(call, task) {
  const mark = (tone, text) => h("span", { class: `badge ${tone}` }, text);
  const facts = [
    call.tokens !== null && several(call.tokens, "token"),
    call.usd === null ? call.status < 400 && "price unknown" : `${amount(call.usd)} usd`,
    !call.reused && `${roughly(call.seconds)} s`,
    call.task_id !== task.id && `item ${call.key ?? "–"} of subtask #${call.task_id}`,
  ];
  return [
    h("strong", {}, [call.provider, call.model].filter(Boolean).join(" · ")),
    " ",
    h("span", { class: "muted" }, facts.filter(Boolean).join(", ")),
    call.reused && [" ", mark("good", "reused")],
    call.discarded && [" ", call.status >= 400 ? mark("bad", `refused: ${call.status}`) : mark("warn", "discarded")],
  ];
}

function row(call, open, one) {
  const about = [moment(call.at), call.url, call.request_id].filter(Boolean).join(" · ");
  const raw = async () => {
    const { request, response } = await one(call.cursor, "json");
    return [json("Request", request), json("Response", response)];
  };
  const said = async () => {
    const { asked, answered, request, response } = await one(call.cursor, "text");
    return [
      side("Asked", asked, request),
      side("Answered", answered, response),
      h("small", { class: "muted" }, about),
      (asked.length > 0 || answered.length > 0) && unfolding(`Raw JSON (${bytes(call.bytes)})`, false, raw),
    ];
  };
  return h("li", {}, unfolding("", open, said));
}

function side(title, messages, body) {
  if (!messages.length) return body === null ? h("p", { class: "muted" }, `${title}: not on record`) : valueBlock(title, body);
  const hidden = messages.length - MESSAGES_SHOWN;
  return [
    hidden > 0 && h("p", { class: "muted" }, `The raw JSON has ${several(hidden, "earlier message")}.`),
    messages.slice(-MESSAGES_SHOWN).map(({ role, text }) => valueBlock(`${title} (${role})`, text)),
  ];
}

const json = (title, body) => body !== null && valueBlock(title, JSON.stringify(body, null, 2));

/** `content()` is awaited when it is first unfolded, and again at the next time if that failed. */
function unfolding(title, open, content) {
  const body = h("div", { class: "stack" }, loading());
  let reading = null;
  const failed = (error) => {
    reading = null;
    return h("p", { class: "bad" }, `This call could not be read. ${plain(error.message)}.`);
  };
  function ontoggle({ currentTarget: details }) {
    if (!details.open) return;
    reading ??= content()
      .catch(failed)
      .then((children) => body.replaceChildren(...h("div", {}, children).childNodes));
  }
  return h("details", { open, ontoggle }, h("summary", {}, title), body);
}
