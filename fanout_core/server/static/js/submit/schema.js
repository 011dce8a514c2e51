// Controls for the values that a JSON Schema describes.
//
// Each is `{element, read}`. `read(path, strict)` names the control after its path, so that a fault can find it, and
// gives its value, or undefined if it is to be left out. Text that is no such value is refused if `strict`, and is
// otherwise wrapped, so that a draft can keep it.

import { Refusal, parse } from "../api.js";
import { h } from "../dom.js";
import { isObject } from "../format.js";
import { checkbox, field, group, select } from "../parts/form.js";
import { rowsControl } from "./rows.js";

const UNREAD = "\0unread";
const DEEPEST = 4; // A model may hold itself.

const isScalar = ({ type, enum: choices }) => choices || ["string", "integer", "number", "boolean"].includes(type);

/** Follow a reference, and take a union's first member. */
export function resolve(schema, root) {
  const { $ref, anyOf, oneOf, ...own } = schema;
  if ($ref) return resolve({ ...root.$defs?.[$ref.split("/").at(-1)], title: undefined, ...own }, root);
  const members = anyOf ?? oneOf;
  if (!members) return "const" in own ? { enum: [own.const], ...own } : own;
  const real = members.filter(({ type }) => type !== "null").map((member) => resolve(member, root));
  // A form for the first of several models would hide the others.
  const first = real.filter((member) => member.properties).length > 1 ? {} : real[0];
  return { ...first, ...own, nullable: real.length < members.length };
}

/** An object's properties, each with its `name`, its `title` and whether it is `needed`. */
function properties(schema, root) {
  return Object.entries(schema.properties ?? {}).map(([name, each]) => {
    const found = resolve(each, root);
    const title = found.title ?? name.replaceAll("_", " ").replace(/^./, (letter) => letter.toUpperCase());
    return { ...found, name, title, needed: schema.required?.includes(name) };
  });
}

/** Whether the controls for a schema can show a value without losing any of it. */
export function fits(schema, value, root) {
  if (value == null || value[UNREAD] !== undefined) return true;
  if (schema.enum) return schema.enum.includes(value);
  if (schema.properties) {
    const known = new Set(Object.keys(schema.properties));
    return isObject(value) && Object.keys(value).every((name) => known.has(name));
  }
  if (schema.type === "array") {
    const each = resolve(schema.items ?? {}, root);
    const whole = (entry) => entry !== null && entry !== "" && !(typeof entry === "string" && /\n|^\s|\s$/.test(entry));
    return Array.isArray(value) && value.every((entry) => whole(entry) && fits(each, entry, root));
  }
  if (["integer", "number"].includes(schema.type)) return typeof value === "number" || JSON.isRawJSON?.(value);
  return typeof value === schema.type;
}

/** A labelled control for each property. */
export function objectControl(schema, value, root, depth = 0) {
  const parts = properties(schema, root).map((each) => [each.name, labelled(each, value?.[each.name], root, depth)]);
  const read = (path, strict) =>
    Object.fromEntries(parts.map(([name, part]) => [name, part.read(`${path}.${name}`, strict)]));
  return { element: parts.map(([, part]) => part.element), read };
}

function labelled(schema, given, root, depth) {
  const value = given === undefined ? schema.default : given;
  const each = schema.type === "array" && resolve(schema.items ?? {}, root);
  const nested = schema.properties && !schema.nullable;
  if ((nested || each?.properties) && depth < DEEPEST && fits(schema, value, root) && !value?.[UNREAD]) {
    const inner = nested
      ? objectControl(schema, value, root, depth + 1)
      : rowsControl(schema, properties(each, root), value, (column, cell) => control(column, cell, root));
    const content = h("div", { class: nested && "stack nested" }, inner.element);
    const element = group(schema.title, content, schema.description);
    return { element, read: (path, strict) => inner.read((element.name = path), strict) };
  }
  const { element, read } = control(schema, given, root);
  if (element.type === "checkbox") return { element: checkbox(schema.title, element, schema.description), read };
  element.required = Boolean(schema.needed);
  return { element: field(schema.title, element, schema.description), read };
}

/** One control with no label. What has no control of its own is typed as JSON. */
function control(schema, given, root) {
  const value = given === undefined ? schema.default : given;
  const { element, get } = chooseControl(schema, value, root);
  if (value?.[UNREAD] !== undefined) element.value = value[UNREAD];
  function read(path, strict) {
    element.name = path;
    try {
      const typed = get();
      if (typed !== undefined) return typed;
    } catch (error) {
      if (!(error instanceof SyntaxError)) throw error;
      if (strict) throw new Refusal(error.message, path);
      return { [UNREAD]: element.value };
    }
    // Left out, a field that was emptied would get its default back.
    if (schema.nullable && (schema.needed || schema.default != null)) return null;
    return schema.default == null ? undefined : { string: "", array: [] }[schema.type];
  }
  return { element, read };
}

function chooseControl(schema, value, root) {
  if (!fits(schema, value, root)) return json(value);
  if (schema.enum) return choice(schema, schema.enum, value, String);
  if (schema.type === "boolean" && schema.nullable)
    return choice(schema, [true, false], value, (on) => (on ? "yes" : "no"));
  if (schema.type === "boolean") {
    const element = h("input", { type: "checkbox", checked: value === true });
    return { element, get: () => element.checked || (schema.needed || value != null ? false : undefined) };
  }
  if (isScalar(schema)) return scalar(schema, value);
  const each = schema.type === "array" && resolve(schema.items ?? {}, root);
  return each && isScalar(each) && each.type !== "boolean" ? list(each, value) : json(value);
}

function choice(schema, choices, value, label) {
  const element = select({}, Object.fromEntries(choices.map((each, index) => [index, label(each)])));
  if (schema.default === undefined || schema.nullable) element.prepend(h("option", { value: "" }));
  element.value = choices.includes(value) ? choices.indexOf(value) : "";
  return { element, get: () => choices[element.value] };
}

function scalar(schema, value) {
  const element =
    schema.type !== "string" || schema.format === "date"
      ? h("input", { type: schema.format === "date" ? "date" : "text", autocomplete: "off" })
      : growing();
  element.value = value == null ? "" : asText(value);
  if (schema.examples?.length) element.placeholder = `Such as ${asText(schema.examples[0])}`;
  const first = element.value;
  function get() {
    if (element.value === first && value != null && !value[UNREAD]) return value;
    return element.value.trim() ? fromText(schema, element.value.replace(/\n+$/, "")) : undefined;
  }
  return { element, get };
}

function list(each, value) {
  const element = growing();
  const texts = Array.isArray(value) ? value.map(asText) : [];
  element.value = texts.some((text) => text.includes(",")) ? `${texts.join("\n")}\n` : texts.join(", ");
  element.placeholder = each.enum ? each.enum.join(", ") : "a, b, c";
  element.title = "Separate them with commas, or put one on each line.";
  function get() {
    const parts = element.value.split(element.value.includes("\n") ? "\n" : ",").map((part) => part.trim());
    return parts.some(Boolean) ? parts.filter(Boolean).map((part) => fromText(each, part)) : undefined;
  }
  return { element, get };
}

function json(value) {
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

// An input would drop the line breaks of a pasted prompt.
const growing = () => h("textarea", { class: "growing", rows: 1 });
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function fromText({ type }, typed) {
  if (type !== "integer" && type !== "number") return typed;
  const text = typed.trim();
  if (/^[-+]?\d+$/.test(text)) return parse(`${BigInt(text)}`);
  if (type === "integer") throw new SyntaxError("Give a whole number, in digits only.");
  if (/^[-+\d.e]+$/i.test(text) && Number.isFinite(Number(text))) return Number(text);
  throw new SyntaxError("Give a number, such as 1.5.");
}
