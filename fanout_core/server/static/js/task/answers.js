// Results that have `fields`, as values beside their quotations. docs/web-page.md#checking-answers has the shape.

import { h } from "../dom.js";
import { isObject, sentence, shorten } from "../format.js";
import { adjusting } from "../location.js";
import { table } from "../parts/table.js";

const IN_A_LIST = { answers: 3, characters: 240 };
const IN_FULL = { answers: Infinity, characters: Infinity };

const has = (part, name) => isObject(part) && Object.hasOwn(part, name);
const own = (part, name, otherwise = null) => (has(part, name) ? part[name] : otherwise);

/**
 * Of an item, only what is shown of each field; null if it has none. `said` is the handler's value, as its column has it,
 * and `value` a person's if there is one. An item with no result has blanks for the fields that were `asked`.
 */
export function answersOf({ result, correction }, asked = []) {
  const names = isObject(result?.fields) ? Object.keys(result.fields) : result === null ? [...asked] : [];
  const answer = (name) => {
    const [field, sources] = [own(result?.fields, name), own(result?.answers, name)];
    const said = own(result?._columns, name, field);
    const [value, corrected] = [own(correction, name, said), has(correction, name)];
    return {
      said,
      value,
      corrected,
      accepted: corrected && result !== null && JSON.stringify(value) === JSON.stringify(said),
      joined: !Array.isArray(said) && (result === null || has(result._columns, name)),
      isList: Array.isArray(field),
      sources: Array.isArray(sources) ? sources.filter(isObject) : [],
      warning: own(result?.warnings, name),
    };
  };
  return names.length ? new Map(names.map((name) => [name, answer(name)])) : null;
}

export const isToCheck = ({ warning, corrected }) => Boolean(warning) && !corrected;

/** `change` is how it differs from the first task of a rerun, if it does. */
export function answerCell(position, name, answer, change) {
  const was = change && shorten(words(change.expected), IN_A_LIST.characters);
  return (
    answer && [
      valueOf(position, name, answer, IN_A_LIST),
      change &&
        h("small", { class: "changed" }, h("span", { class: "badge accent" }, "changed"), ` from ${was || "nothing"}`),
      sourcesOf(answer, IN_A_LIST),
    ]
  );
}

export function answersTable(position, answers) {
  const columns = [
    { title: "Field", width: "22%", narrow: "whole", cell: ([name]) => name },
    { title: "Value", width: "26%", narrow: "whole", cell: (pair) => valueOf(position, ...pair, IN_FULL) },
    { title: "Quotation", narrow: "whole", cell: ([, answer]) => [sourcesOf(answer, IN_FULL), warningOf(answer)] },
  ];
  return h(
    "div",
    { class: "answers" },
    table("Answers", columns, [...answers], ([name]) => name),
  );
}

export function words(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (Array.isArray(value)) return value.map(words).join("; ");
  return typeof value === "string" ? value : value == null ? "" : JSON.stringify(value);
}

export function quotation({ value, quote, page, verified }, { withValue, characters = Infinity, after }) {
  return h(
    "blockquote",
    { class: verified === false && "unverified" },
    withValue && h("strong", {}, `${shorten(words(value), characters)} `),
    quote && `“${shorten(words(quote), characters)}”`,
    page != null && h("cite", {}, ` page ${words(page)}`),
    verified === false && h("cite", { class: "warn" }, " not in the document"),
    after && [" ", after],
  );
}

const disagree = ({ isList, sources }) => !isList && new Set(sources.map((each) => words(each.value))).size > 1;

function marksOf(answer) {
  const { corrected, accepted, sources, warning } = answer;
  if (corrected) return [accepted ? "accepted" : "corrected"];
  const marks = [disagree(answer) && "parts disagree", sources.some((each) => each.verified === false) && "unverified"];
  return (marks.some(Boolean) ? marks : [warning && "check"]).filter(Boolean);
}

function valueOf(position, name, answer, { characters }) {
  const { value, warning, corrected } = answer;
  const text = shorten(words(value), characters);
  const link = { ...adjusting({ check: position, field: name }), title: "See it in its document, or correct it" };
  const badge = { class: `badge ${corrected ? "good" : "warn"}`, title: warning && words(warning) };
  return h(
    "div",
    { class: "value" },
    h("a", link, text.trim() ? h("strong", {}, text) : h("span", { class: "muted" }, "not found")),
    marksOf(answer).map((mark) => [" ", h("span", badge, mark)]),
  );
}

function sourcesOf(answer, { answers, characters }) {
  // Beside a person's value, a quotation says which value it was given for.
  const withValue = disagree(answer) || (answer.corrected && !answer.accepted);
  const shown = answer.sources.filter(({ quote }) => quote || withValue);
  return [
    shown.slice(0, answers).map((source) => quotation(source, { withValue, characters })),
    shown.length > answers && h("small", {}, `and ${shown.length - answers} more`),
  ];
}

function warningOf(answer) {
  return isToCheck(answer) && h("small", { class: "warn" }, sentence(words(answer.warning)));
}
