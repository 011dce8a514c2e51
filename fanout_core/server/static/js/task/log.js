// The newest lines of a task's log.

import { h } from "../dom.js";
import { clock, count, moment } from "../format.js";
import { select } from "../parts/form.js";

const LINES_KEPT = 500; // A line is some 14 KB at most.
const DRAW_MS = 100; // A burst of lines is laid out once, and only those of it that are kept.
const END_PIXELS = 8; // A zoomed page scrolls by fractions, and may stop just short of the end.
const TONES = { warning: "warn", error: "bad", critical: "bad" };

export function logPanel(life) {
  const box = h("div", { class: "log", role: "log", "aria-live": "off", "aria-label": "Log lines", tabindex: 0 });
  const level = select(
    { "aria-label": "Log level", onchange: redraw },
    { all: "All lines", problems: "Problems only" },
  );
  const note = h("small");
  // Problems are also kept apart, so that chatter does not push them out.
  const kept = { all: [], problems: [] };
  let undrawn = [];
  let timer = null;
  let followedTo = 0;

  function add(line) {
    const lists = line.level in TONES ? ["all", "problems"] : ["all"];
    for (const name of lists) keep(kept[name], line);
    if (lists.includes(level.value)) keep(undrawn, line);
    timer ??= setTimeout(draw, DRAW_MS);
  }

  function gap({ missed, at }) {
    const message = `${missed === null ? "Some" : count(missed)} earlier events are no longer kept.`;
    add({ at, level: "warning", type: "log", message });
  }

  // The lines stand still for someone who has scrolled up to read, until they scroll back to the end.
  function draw() {
    clearTimeout(timer);
    timer = null;
    const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < END_PIXELS;
    if (!atEnd && box.scrollTop < followedTo) {
      note.textContent = undrawn.length ? "Scroll down for new lines" : "";
      return;
    }
    box.append(...undrawn.splice(0).map(render));
    while (box.childElementCount > LINES_KEPT) box.firstChild.remove();
    box.scrollTop = box.scrollHeight;
    followedTo = box.scrollTop;
    box.dataset.empty = level.value === "all" ? "Nothing has been logged yet." : "No warnings or errors.";
    note.textContent = box.childElementCount === LINES_KEPT ? `The newest ${count(LINES_KEPT)}` : "";
  }

  function redraw() {
    box.replaceChildren();
    undrawn = [...kept[level.value]];
    draw();
  }

  box.onscroll = () => void (undrawn.length && draw());
  life.addEventListener("abort", () => clearTimeout(timer));
  draw();
  const heading = h("div", { class: "row spread" }, h("h2", {}, "Log"), h("div", { class: "row" }, note, level));
  return { element: h("section", { class: "card stack", "aria-label": "Log" }, heading, box), add, gap };
}

function keep(lines, line) {
  if (lines.push(line) > LINES_KEPT) lines.shift();
}

function render({ at, level, type, key, attempt, message, fields }) {
  const values = { ...(attempt > 1 && { attempt }), ...fields };
  const pairs = Object.entries(values).map(([name, value]) => ` ${name}=${JSON.stringify(value)}`);
  return h(
    "p",
    {},
    h("time", { class: "muted", datetime: at, title: moment(at) }, `${clock(at)} `),
    key != null && [h("bdi", { class: "accent" }, key), " "],
    h("span", { class: TONES[level] }, type !== "log" && `${type}: `, message),
    h("span", { class: "muted" }, pairs.join("")),
  );
}
