// One control for one value, with no label.
//
// Each is `{element, get}`. `get()` gives undefined if the control is blank, and throws a SyntaxError if it holds no such
// value. One whose text cannot simply be put in `element.value` also has `set(text)` and `text()`.

import { parse } from "../api.js";
import { h } from "../dom.js";
import { select } from "../parts/form.js";
import { meant } from "./pasting.js";

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
// An input would drop the line breaks of a pasted prompt.
const growing = () => h("textarea", { class: "growing", rows: 1 });

export function tick(value) {
  const element = h("input", { type: "checkbox", checked: value });
  return { element, get: () => element.checked, text: () => `${element.checked}` };
}

/** A menu. Text that is none of its choices gets an entry of its own, so that it is seen and refused. */
export function choice(choices, value, { label = String, blank = null } = {}) {
  const labels = choices.map(label);
  const element = select({}, { ...labels });
  const stray = h("option", { value: "?" });
  if (blank !== null) element.prepend(h("option", { value: "" }, blank));
  element.value = choices.includes(value) ? choices.indexOf(value) : "";
  function set(text) {
    const place = meant(text, labels);
    if (place < 0) element.append(Object.assign(stray, { text }));
    element.value = place < 0 ? "?" : place;
  }
  function get() {
    if (stray.selected && stray.parentNode) throw new SyntaxError(`“${stray.text}” is not a choice here. Choose one.`);
    return choices[element.value];
  }
  return { element, get, set, text: () => element.selectedOptions[0]?.text ?? "" };
}

export const yesOrNo = (value, blank) => choice([true, false], value, { label: (on) => (on ? "yes" : "no"), blank });

/** A date is typed as text, since a date control reads 30 February as blank. */
export function scalar(schema, value) {
  const isText = schema.type === "string" && !schema.format?.endsWith("date");
  const element = isText ? growing() : h("input", { autocomplete: "off" });
  element.value = value == null ? "" : asText(value);
  if (schema.format?.endsWith("date")) element.placeholder = "YYYY-MM-DD";
  if (schema.examples?.length) element.placeholder = `Such as ${asText(schema.examples[0])}`;
  return {
    element,
    get: () => (element.value.trim() ? fromText(schema, element.value.replace(/\n+$/, "")) : undefined),
  };
}

/** Whether `list` would read these entries back as they are. */
export function fitsAList(entries) {
  const whole = (entry) => entry !== null && asText(entry) !== "" && !/[\r\n]|^\s|\s$/.test(asText(entry));
  return entries.every(whole) && !(entries.length === 1 && asText(entries[0]).includes(","));
}

/** One line has commas between its entries. Of several lines, each is an entry. */
export function list(each, value) {
  const element = growing();
  const texts = (value ?? []).map(asText);
  element.value = texts.join(texts.some((text) => text.includes(",")) ? "\n" : ", ");
  element.placeholder = each.enum ? each.enum.join(", ") : "a, b, c";
  element.title = "Separate them with commas, or put one on each line.";
  const filled = (parts) => parts.map((part) => part.trim()).filter(Boolean);
  function entries() {
    const lines = filled(element.value.split("\n"));
    if (lines.length !== 1) return lines;
    if (["integer", "number"].includes(each.type)) refuseCommasInNumbers(lines[0], each.type);
    return filled(lines[0].split(","));
  }
  // A second line would otherwise make one entry of all that the first has.
  element.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing || element.value.includes("\n")) return;
    if (!element.value.includes(",") || (each.type !== "string" && /\d,\d/.test(element.value))) return;
    event.preventDefault();
    element.value = `${entries().join("\n")}\n`;
    element.dispatchEvent(new Event("input", { bubbles: true }));
  };
  return { element, get: () => (entries().length ? entries().map((text) => fromText(each, text)) : undefined) };
}

export function json(value) {
  const element = h("textarea", { rows: 3, spellcheck: "false", placeholder: "JSON" });
  element.value = value == null ? "" : JSON.stringify(value, null, 2);
  function get() {
    try {
      return element.value.trim() ? parse(element.value) : undefined;
    } catch (error) {
      throw new SyntaxError(`This is not JSON: ${error.message}`);
    }
  }
  return { element, get };
}

function refuseCommasInNumbers(line, type) {
  const thousands = /(?<![.\d])\d+,\d{3}(?!\d)/.test(line);
  const decimal = (/\d,\d/.test(line) && /,\s/.test(line)) || (type === "number" && /^[-+]?\d+,\d+$/.test(line));
  if (thousands || decimal) throw new SyntaxError("Put no comma inside a number, and a space after each other comma.");
}

function fromText({ type, format, enum: choices }, typed) {
  const text = typed.trim();
  if (choices) return chosen(choices, text);
  if (format?.endsWith("date")) return date(text, format === "partial-date");
  if (type !== "integer" && type !== "number") return typed;
  if (/^[-+]?\d+$/.test(text)) return parse(`${BigInt(text)}`);
  if (type === "integer") throw new SyntaxError("Give a whole number, in digits only.");
  if (/^[-+\d.e]+$/i.test(text) && Number.isFinite(Number(text))) return Number(text);
  throw new SyntaxError("Give a number, such as 1.5.");
}

function chosen(choices, text) {
  const place = choices.map(asText).indexOf(text);
  if (place < 0) throw new SyntaxError(`“${text}” is not one of ${choices.map(asText).join(", ")}.`);
  return choices[place];
}

function date(text, mayBePartial) {
  if (!(mayBePartial ? /^\d{4}(-\d\d){0,2}$/ : /^\d{4}-\d\d-\d\d$/).test(text)) {
    throw new SyntaxError(`Give a date such as 2024-02-29${mayBePartial ? ", 2024-02 or 2024" : ""}.`);
  }
  if (!new Date(text).toJSON()?.startsWith(text)) throw new SyntaxError("There is no such date.");
  return text;
}
