// A job's params: a form made from their schema, or else text. No number is rounded on its way to the server.

import { Refusal, parse } from "../api.js";
import { h } from "../dom.js";
import { field, showRefusal } from "../parts/form.js";
import { fits, objectControl, resolve } from "./schema.js";

const code = (text) => h("code", {}, text);

/** `saved` is `{value}` or `{text}`, as `save()` gives it. `read()` gives JSON text, or throws a Refusal. */
export function paramsEditor(root, saved) {
  const schema = root && resolve(root, root);
  const element = h("div", { class: "stack" });
  const suitsForm = (value) => schema?.properties && value !== null && fits(schema, value, root);
  let fields, text;

  function show({ value = {}, text: typed }) {
    const asForm = typed === undefined && suitsForm(value);
    const other = asForm ? "Edit the params as JSON" : "Edit the params in the form";
    const toggle = h("button", { type: "button", class: "link", onclick: change }, other);
    fields = asForm && objectControl(schema, value, root);
    text = h("textarea", { name: "params", rows: 4, spellcheck: "false" });
    text.value = typed ?? (Object.keys(value).length ? JSON.stringify(value, null, 2) : "");
    const hint = ["One on each line, as ", code("name=text"), " or ", code("name:=JSON"), "; or a JSON object."];
    element.replaceChildren(...(asForm ? fields.element : [field("Params", text, hint)]));
    if (schema?.properties) element.append(h("p", {}, toggle));
  }

  function change() {
    try {
      const value = parse(read());
      if (fields) show({ text: JSON.stringify(value, null, 2) });
      else if (suitsForm(value)) show({ value });
      else throw new Refusal(`The form has only these params: ${Object.keys(schema.properties).join(", ")}.`, "params");
      element.querySelector(".link").focus();
    } catch (error) {
      showRefusal(element.closest("form"), error);
    }
  }

  const read = () => (fields ? JSON.stringify(fields.read("params", true)) : paramsJson(text.value));
  show(saved);
  /** Refuse a param that is set, and that `unavailable` has a reason against. */
  function check(unavailable) {
    const value = parse(read());
    for (const [name, reason] of Object.entries(unavailable)) {
      const unset = [undefined, null, false, "", [], {}, schema?.properties?.[name]?.default].map((each) =>
        JSON.stringify(each),
      );
      if (!unset.includes(JSON.stringify(value[name]))) throw new Refusal("", "params", 422, { [name]: reason });
    }
  }

  return {
    element,
    read,
    check,
    save: () => (fields ? { value: fields.read("params", false) } : { text: text.value }),
  };
}

/** The JSON text of a JSON object, or of lines such as `name=text` and `name:=JSON`. */
function paramsJson(typed) {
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
