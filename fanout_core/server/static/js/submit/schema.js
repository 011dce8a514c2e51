// Controls for the values that a JSON Schema describes.
//
// Each is `{element, read}`. `read(path, strict)` names the control after its path, so that a fault can find it, and
// gives its value, or undefined if it is to be left out. Text that is no such value is refused if `strict`, and is
// otherwise wrapped, so that a draft can keep it.

import { Refusal } from "../api.js";
import { h } from "../dom.js";
import { isObject } from "../format.js";
import { checkbox, field, group } from "../parts/form.js";
import { choice, fitsAList, json, list, scalar, tick, yesOrNo } from "./inputs.js";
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
    if (!Array.isArray(value) || !value.every((entry) => entry !== null && fits(each, entry, root))) return false;
    return !isScalar(each) || fitsAList(value);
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
    const cell = (column, held, pasted) =>
      control({ ...column, inRow: true }, pasted ? { [UNREAD]: held } : held, root);
    const inner = nested
      ? objectControl(schema, value, root, depth + 1)
      : rowsControl(schema, properties(each, root), value, cell);
    const content = h("div", { class: nested && "stack nested" }, inner.element);
    const element = group(schema.title, content, schema.description);
    const shown = () => JSON.stringify(inner.read("", false));
    const first = shown();
    function read(path, strict) {
      // As in `control`. Left alone, it is also left out, unless it has to be there or holds a slip from a draft.
      const untouched = shown() === first && !first.includes(JSON.stringify(UNREAD));
      const now = inner.read((element.name = path), strict);
      return untouched && (given !== undefined || !schema.needed) ? given : now;
    }
    return { element, read };
  }
  const { element, read } = control(schema, given, root);
  if (element.type === "checkbox") return { element: checkbox(schema.title, element, schema.description), read };
  element.required = Boolean(schema.needed);
  return { element: field(schema.title, element, schema.description), read };
}

/** One control with no label. What has no control of its own is typed as JSON. */
function control(schema, given, root) {
  const value = given === undefined ? schema.default : given;
  const unread = value?.[UNREAD];
  const input = chooseInput(schema, unread === undefined ? value : undefined, root);
  const { element, set = (text) => (element.value = text), text = () => element.value } = input;
  if (unread !== undefined) set(unread);
  const first = unread === undefined ? text() : null;

  function get() {
    // A control shows null, "" and [] alike, and may not show all of a value. So only an edit changes one.
    if (text() === first && (given !== undefined || !schema.needed)) return first ? value : given;
    const typed = input.get();
    if (typed !== undefined) return typed;
    // Left out, a field that was emptied would get its default back.
    if (schema.nullable) return null;
    return schema.needed ? undefined : { string: "", array: [], object: {} }[schema.enum ? null : schema.type];
  }

  function read(path, strict) {
    element.name = path;
    try {
      return get();
    } catch (error) {
      if (!(error instanceof SyntaxError)) throw error;
      if (strict) throw new Refusal(error.message, path);
      return { [UNREAD]: text() };
    }
  }
  return { element, read };
}

function chooseInput(schema, value, root) {
  const blank = schema.default === undefined || schema.nullable || value === null ? "" : null;
  if (!fits(schema, value, root)) return json(value);
  if (schema.enum) return choice(schema.enum, value, { blank });
  if (schema.type === "boolean") {
    // A box has no third state, for null or for a default that the schema does not tell.
    const twoStates = !schema.nullable && (schema.needed || schema.default !== undefined);
    return twoStates && !schema.inRow ? tick(value === true) : yesOrNo(value, blank);
  }
  if (isScalar(schema)) return scalar(schema, value);
  const each = schema.type === "array" && resolve(schema.items ?? {}, root);
  return each && isScalar(each) && each.type !== "boolean" ? list(each, value) : json(value);
}
