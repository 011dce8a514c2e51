// Params as people type them. They stay JSON text all the way to the server, so that no number is rounded.

import { Refusal } from "../api.js";

/** The JSON text of a JSON object, or of lines such as `name=text` and `name:=JSON`. */
export function paramsJson(typed) {
  if (/^\s*[{[]/.test(typed)) return checked(typed, "This");
  const pairs = new Map();
  typed.split("\n").forEach((line, index) => {
    if (!line.trim()) return;
    const [, name, isJson, value] = line.trim().match(/^([^=]*?)\s*(:?)=\s*(.*)$/s) ?? [];
    if (!name) throw new Refusal(`Line ${index + 1} is not like name=value.`, "params");
    if (pairs.has(name)) throw new Refusal(`Line ${index + 1} gives ${name} a second time.`, "params");
    pairs.set(name, isJson ? checked(value, `The value on line ${index + 1}`) : JSON.stringify(value));
  });
  return `{${[...pairs].map(([name, value]) => `${JSON.stringify(name)}:${value}`).join(",")}}`;
}

function checked(text, subject) {
  try {
    JSON.parse(text);
    return text;
  } catch (error) {
    throw new Refusal(`${subject} is not JSON: ${error.message}`, "params");
  }
}
