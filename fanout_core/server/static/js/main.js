// Signing in and out, and showing the view that the URL names.
//
// The page's files are served as they are, with no build step, and formatted by Prettier with `--print-width 120`.
// Every element is made by `h` in dom.js, and the content security policy forbids inline scripts and styles.
// `pytest -m slow tests/page` drives the page with Playwright, in the `chromium` on PATH.

import { get, send, session } from "./api.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";
import { here } from "./location.js";
import { ask } from "./parts/dialog.js";
import { empty } from "./parts/table.js";
import { poll } from "./polling.js";
import { changeEntry, returnTo } from "./returning.js";
import { forgetDrafts } from "./submit/drafts.js";
import { capacityView } from "./views/capacity.js";
import { schedulesView } from "./views/schedules.js";
import { signInView } from "./views/sign_in.js";
import { submitView } from "./views/submit.js";
import { taskView } from "./views/task.js";
import { tasksView } from "./views/tasks.js";

const [main, navigation, signOut] = ["view", "navigation", "sign-out"].map((id) => document.getElementById(id));

let access; // The server's answer about the session.
let shown; // The path of the view on screen, and the controller whose abort ends all that view's work.

function viewFor(path, life) {
  if (!access.signed_in) return ["Sign in", signInView(setAccess)];
  if (path === "tasks") return ["Tasks", tasksView(life)];
  if (path === "capacity") return ["Capacity", capacityView(life)];
  if (path === "schedules") return ["Schedules", schedulesView(life)];
  if (path === "submit" && access.read_only) {
    return ["Submit", [empty("This token may only read", "To submit a task, sign out and use the API token.")]];
  }
  if (path === "submit") return ["Submit", submitView(life)];
  const id = path.match(/^tasks\/(\d+)$/)?.[1];
  if (id) return [`Task ${id}`, taskView(life, id)];
  return ["Not found", [empty("There is no such page", h("a", { href: "#/tasks" }, "See all tasks"))]];
}

function show(place) {
  const { path } = here();
  const first = !shown;
  shown?.controller.abort();
  shown = { path, controller: new AbortController() };
  for (const dialog of document.querySelectorAll("dialog")) dialog.remove();
  document.body.classList.toggle("read-only", Boolean(access.read_only));
  navigation.hidden = !access.signed_in;
  signOut.hidden = !(access.signed_in && access.token_required);
  for (const tab of navigation.children) tab.ariaCurrent = `#/${path}`.startsWith(tab.hash) ? "page" : null;
  const [title, content] = viewFor(path, shown.controller.signal);
  document.title = `${title} · Fanout`;
  main.replaceChildren(...content);
  scrollTo(0, 0);
  (main.querySelector("[autofocus]") ?? (first ? null : main))?.focus({ preventScroll: true });
  if (place) returnTo(main, place, shown.controller.signal);
}

function setAccess(answer) {
  access = answer;
  show();
}

// This listener comes before the views' own, so a view that is left never sees the next one's query.
addEventListener("hashchange", () => {
  const place = changeEntry();
  if (access && here().path !== shown.path) show(place);
});
changeEntry();

// The second click of a double click, or a key that is held, would press whatever has taken the button's place.
function pressOnce(event) {
  const again = event.type === "click" ? event.detail > 1 : event.repeat && event.key === "Enter";
  if (!again || !event.target.closest("button:not(.repeats), a")) return;
  event.preventDefault();
  event.stopPropagation();
}
for (const kind of ["click", "keydown"]) addEventListener(kind, pressOnce, { capture: true });

session.addEventListener("signed-out", () => {
  if (access.signed_in) setAccess({ token_required: true, signed_in: false });
});

signOut.onclick = async () => {
  try {
    setAccess(await send("DELETE", "session"));
    forgetDrafts();
  } catch (error) {
    ask({ title: "You are still signed in", content: h("p", {}, sentence(error.message)) });
  }
};

const starting = new AbortController();
poll(starting.signal, Infinity, async (signal) => {
  setAccess(await get("session", {}, signal));
  starting.abort();
});
