// Where a task's items come from: an earlier task, uploaded documents, the job's own listing, pasted text or a file.

import { h } from "../dom.js";
import { several } from "../format.js";
import { clearFaults } from "../parts/form.js";
import { documents } from "./documents.js";
import { chosenFile, pastedItems } from "./item_file.js";

/**
 * `state` keeps what is typed and chosen, and `earlier` is a task whose items are on offer. `counted` is told
 * `{count, more}` whenever the items change, or null if the job is to list them.
 *
 * `read(signal)` resolves to `{same: true}`, `{upload: ID}`, `{file: FIELDS}`, or `{}` for the job's list. It stops if the
 * signal is aborted, or another source is chosen.
 */
export function itemSource(job, state, { earlier = null, mayList = true, counted }) {
  const fixed = (text, given, number) => (_own, tell) => {
    tell(number);
    return { element: h("small", {}, text), read: async () => given };
  };
  const sources = {
    same: earlier?.total > 0 && [
      `The same ${several(earlier.total, "item")} as task #${earlier.id}`,
      fixed(
        "That task stays as it is. The items are not listed again, whatever the params say.",
        { same: true },
        { count: earlier.total },
      ),
    ],
    documents: job.files && ["Upload documents", (own, tell) => documents(job, own, tell)],
    job: job.has_items && mayList && ["Listed by the job", fixed("A worker finds them from the params.", {}, null)],
    pasted: ["Pasted", pastedItems],
    file: ["From a file", chosenFile],
  };
  // A job that takes documents has no use for rows of text.
  const offered = Object.keys(sources).filter(
    (name) => sources[name] && !(job.files && ["pasted", "file"].includes(name)),
  );
  const body = h("div", { class: "stack" });
  let current, shown;

  function show(name) {
    shown?.abort();
    const { signal } = (shown = new AbortController());
    current = sources[name][1]((state[name] ??= {}), (number) => signal.aborted || counted(number));
    body.replaceChildren(current.element);
  }

  const first = offered.includes(state.source) ? state.source : offered[0];
  const choices = offered.map((value) => {
    const oninput = () => show((state.source = value));
    return h(
      "label",
      {},
      h("input", { type: "radio", name: "source", value, checked: value === first, oninput }),
      sources[value][0],
    );
  });
  show(first);
  body.oninput = () => clearFaults(body);
  const choice = h("fieldset", {}, h("legend", {}, "Items"), h("div", { class: "row" }, choices));
  async function read(wanted = shown.signal) {
    const signal = AbortSignal.any([wanted, shown.signal]);
    const items = await current.read(signal);
    if (signal.aborted) throw new Refusal("Nothing was sent, since other items were chosen meanwhile.");
    return items;
  }
  return { element: h("div", { class: "stack source" }, choice, body), read, stop: () => shown.abort() };
}
