// The control with which a person gives a field its value.

import { Refusal } from "../api.js";
import { isObject } from "../format.js";
import { choice, json, scalar, yesOrNo } from "../submit/inputs.js";

const NOTHING = "not found";
const SCHEMAS = {
  number: { type: "number" },
  date: { type: "string", format: "partial-date" },
  text: { type: "string" },
};

/** The fields that a task's params describe, by name. */
export function askedFields({ params }) {
  const rows = Array.isArray(params.fields) ? params.fields.filter((row) => typeof row?.name === "string") : [];
  return new Map(rows.map((row) => [row.name, row]));
}

/** `read()` gives null for a blank, and the very value that it began with unless that was edited. */
export function valueInput(asked, value, { joined }) {
  const { element, get, hint } = inputFor(asked?.type ?? typeOf(value), asked?.choices, value, joined);
  const first = element.value;
  element.name = "values";
  function read() {
    try {
      return element.value === first ? value : (get() ?? null);
    } catch (error) {
      throw error instanceof SyntaxError ? new Refusal(error.message, element.name) : error;
    }
  }
  return { element, read, hint, edited: () => element.value !== first };
}

function typeOf(value) {
  if (Array.isArray(value)) return value.every((entry) => typeof entry === "string") ? "list" : "json";
  if (isObject(value)) return "json";
  return { number: "number", boolean: "yes_no", object: value && "number" }[typeof value] ?? "text";
}

function inputFor(type, choices, value, joined) {
  const blank = "Leave it blank if the document does not say.";
  if (type === "yes_no" && (value === null || typeof value === "boolean")) return yesOrNo(value, NOTHING);
  if (type === "choice" && Array.isArray(choices)) {
    return choice(
      [...new Set([...choices, value])].filter((each) => each !== null),
      value,
      { blank: NOTHING },
    );
  }
  if (type === "list") return { ...lines(value, joined), hint: "One on each line. Shift+Enter starts a line." };
  const schema = SCHEMAS[type] ?? (typeof value === "string" || value === null ? SCHEMAS.text : null);
  return schema && !isObject(value) && !Array.isArray(value) ? { ...scalar(schema, value), hint: blank } : json(value);
}

/** If its column has a list `joined` into one text, a correction is written so too. */
function lines(value, joined) {
  const entries = typeof value === "string" ? value.split("; ") : [value ?? []].flat();
  const { element } = scalar(SCHEMAS.text, entries.join("\n"));
  function get() {
    const typed = element.value.split("\n").flatMap((line) => line.trim() || []);
    return joined ? typed.join("; ") : typed;
  }
  return { element, get };
}
