// Amounts, such as `usd` and `tokens`. They come and go as text, so that none is rounded on its way.

import { Refusal } from "../api.js";
import { checkbox, field } from "./form.js";

export const UNPRICED = "unpriced_calls"; // What a provider's call spends in place of `usd`, if its price is unknown.

/** Rounded to two decimal places, or to four significant digits if that keeps more. */
export function amount(text) {
  const small = Number(text) > 0 ? 3 - Math.floor(Math.log10(text)) : 0;
  const digits = { minimumFractionDigits: 2, maximumFractionDigits: Math.min(20, Math.max(2, small)) };
  return new Intl.NumberFormat(undefined, { ...digits, trailingZeroDisplay: "stripIfInteger" }).format(text);
}

/** In order, with the calls that `usd` leaves out after it. */
export function namesIn(named) {
  return Object.keys(named ?? {})
    .sort()
    .sort((a, b) => (a === UNPRICED) - (b === UNPRICED));
}

/** A name as it reads after an amount. */
function unit(name, text) {
  return name === UNPRICED ? `${Number(text) === 1 ? "call" : "calls"} of unknown price` : name;
}

/** Such as "1,250 tokens, 0.30 usd, 2 calls of unknown price". */
export function amounts(named) {
  return namesIn(named)
    .map((name) => `${amount(named[name])} ${unit(name, named[name])}`)
    .join(", ");
}

/** A budget as it is typed. */
export function budgetText(budget) {
  return Object.entries(budget ?? {})
    .map((pair) => pair.join("="))
    .join(" ");
}

/** A box that starts from a task's `economy`. `read` keeps that if it is a number of seconds, and the box stays ticked. */
export function economyField(box, first) {
  const hint = "Calls to models wait for their provider's batches, which cost half and may take a day each.";
  return { element: checkbox("Economy", box, hint), read: () => box.checked && (first || true) };
}

/** A field around an input for a budget. `read()` gives an object, which is empty if the field is. */
export function budgetField(input, hint) {
  function read() {
    const typed = input.value.replace(/\s*=\s*/g, "=").split(/,?\s+|,(?=[a-z])/i);
    const pairs = typed.filter(Boolean).map((pair) => pair.split("="));
    if (pairs.some((pair) => pair.length !== 2)) throw new Refusal("Give it like usd=50 tokens=2000000.", "budget");
    const named = Object.fromEntries(pairs);
    if (Object.keys(named).length < pairs.length) throw new Refusal("Give each name once.", "budget");
    return named;
  }

  return { element: field("Budget", input, hint), read };
}
