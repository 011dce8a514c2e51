// A task's event stream. A hidden tab gives its stream up, or six open tabs would use all of the browser's connections.

import { address, parse } from "../api.js";

const RECONNECT_MS = 1000;

/** `on` has a handler for each kind of event, and `cut` for a stream that stops early. It resumes with no repeat. */
export function eventStream(life, id, on) {
  let source = null;
  let [after, timer, wanted] = [null, null, false];

  function connect() {
    if (source || !wanted || life.aborted || document.hidden) return;
    source = new EventSource(address(`tasks/${id}/events`, { after }));
    for (const kind of ["progress", "log", "reset", "done"]) {
      source.addEventListener(kind, (event) => {
        after = event.lastEventId;
        if (kind === "done") {
          wanted = false;
          disconnect();
        }
        on[kind](parse(event.data));
      });
    }
    // An EventSource reconnects by itself only after a cut, and gives up for good on a 502 or a 503.
    source.onerror = () => {
      disconnect();
      timer = setTimeout(connect, RECONNECT_MS);
    };
  }

  function disconnect() {
    clearTimeout(timer);
    source?.close();
    source = null;
    on.cut();
  }

  document.addEventListener("visibilitychange", () => (document.hidden ? disconnect() : connect()), { signal: life });
  life.addEventListener("abort", disconnect);

  return {
    /** Follow the task until it is done. Call it again when a retry has reopened the task. */
    open() {
      wanted = true;
      connect();
    },
  };
}
