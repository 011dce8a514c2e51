// One task. Counters and log lines come from its event stream, and the rest is polled.

import { get } from "../api.js";
import { comparePanel } from "../checking/comparing.js";
import { h, update } from "../dom.js";
import { link } from "../location.js";
import { empty, loading, notice } from "../parts/table.js";
import { poll } from "../polling.js";
import { actions } from "../task/actions.js";
import { chart } from "../task/chart.js";
import { failedRunsPanel } from "../task/failed_runs.js";
import { failuresPanel } from "../task/failures.js";
import { itemsPanel } from "../task/items.js";
import { logPanel } from "../task/log.js";
import { latestRun } from "../task/rates.js";
import { skippedPanel } from "../task/skipped.js";
import { eventStream } from "../task/stream.js";
import { details, summary, title } from "../task/summary.js";

// Why a task waits changes within seconds. One that is done changes only if someone else retries it.
const [OPEN_MS, DONE_MS] = [2000, 10_000];
const EDITS = ["add", "redo", "retry", "correct"]; // The types of the log lines that tell of them.

export function taskView(life, id) {
  const root = h("div", { class: "stack" }, loading());
  const gone = new AbortController();
  life.addEventListener("abort", () => gone.abort());
  let panels;

  const reload = poll(gone.signal, OPEN_MS, async (signal) => {
    let task;
    try {
      task = await get(`tasks/${id}`, {}, signal);
    } catch (error) {
      if (error.status !== 404) throw error;
      const back = h("a", { href: link("tasks") }, "See all tasks");
      root.replaceChildren(empty(`There is no task ${id}`, "It may have been deleted. ", back));
      return gone.abort();
    }
    panels ??= taskPanels(gone.signal, root, task, reload);
    panels.show(task);
    return isDone(task) ? DONE_MS : OPEN_MS;
  });

  return [root];
}

function isDone(task) {
  return task.closed_at !== null && !task.finishing;
}

function taskPanels(life, root, stored, reload) {
  const { id } = stored;
  let streamed = null; // Newer than any poll, for as long as the stream is open.
  let run = null;
  let phase;

  const heading = h("div", { class: "row spread", tabindex: -1 });
  const overview = h("section", { class: "card stack summary", "aria-label": "Progress" });
  const rate = h("section", { class: "card stack", "aria-label": "Rate" }, chart(run));
  const about = h("section", { class: "card stack", "aria-label": "Details" });
  const log = logPanel(life);
  const task = () => ({ ...stored, ...streamed });
  const failures = failuresPanel(life, task);
  const failedRuns = failedRunsPanel(life, task);
  const items = itemsPanel(life, task, steered);
  const comparison = comparePanel(life, task);
  const told = h("div", { class: "stack", role: "status", "aria-label": "Last edit" });

  const reloadHistory = poll(life, OPEN_MS, async (signal) => {
    const closed = stored.closed_at !== null;
    const { points, working_seconds, last_due_in } = await get(`tasks/${id}/history`, {}, signal);
    run = { ...latestRun(points), seconds: working_seconds, dueIn: last_due_in };
    update(rate, chart(run));
    draw();
    return closed ? Infinity : OPEN_MS;
  });

  const stream = eventStream(life, id, {
    progress(counters) {
      const moved = counters.state !== task().state;
      streamed = counters;
      draw();
      if (moved) reload();
    },
    log(line) {
      log.add(line);
      if (EDITS.includes(line.type)) items.reload();
    },
    reset: log.gap,
    done(status) {
      streamed = null;
      show({ ...status, waiting: null });
      reload(); // Drops a poll under way, whose answer may be older.
    },
    cut() {
      [stored, streamed] = [task(), null];
    },
  });

  /** `words` may say what an edit did. */
  function steered(answer, words) {
    update(told, words && notice("good", words));
    show(answer);
    reload();
  }

  function draw() {
    const now = task();
    update(heading, title(now), actions(life, now, steered, comparison.open));
    update(overview, summary(now, run));
  }

  function show(answer) {
    stored = answer;
    const next = [stored.state, stored.closed_at, stored.finishing, stored.total].join();
    if (next !== phase) {
      if (phase) for (const panel of [{ reload: reloadHistory }, failures, failedRuns, skipped, items]) panel.reload();
      phase = next;
      update(about, details(stored));
      stream.open();
    }
    draw();
  }

  const skipped = skippedPanel(life, task);
  const pair = h("div", { class: "columns pair" }, rate, log.element);
  document.title = `${stored.job} #${id} · Fanout`;
  root.replaceChildren(
    heading,
    told,
    comparison.element,
    overview,
    items.toCheck,
    skipped.element,
    pair,
    failedRuns.element,
    failures.element,
    items.element,
    about,
  );
  return { show };
}
