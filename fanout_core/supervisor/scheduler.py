"""The supervisor's thread that runs the app's schedules, by the database's clock."""

import threading

import structlog

from fanout_core.api import Fanout
from fanout_core.api.submission import scheduling
from fanout_core.model.errors import FanoutError
from fanout_core.store.operation import sweeping

_LONGEST_WAIT = 10.0  # Seconds. Well inside the silence after which a schedule counts as not running.
_RETRY = 2.0

log = structlog.get_logger(__name__)


class Scheduler:
    def __init__(self, app: Fanout) -> None:
        self._app = app
        self._stopped = threading.Event()

    def start(self) -> None:
        if self._app.declared_schedules:
            threading.Thread(target=self._keep_running, name="fanout-scheduler", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _keep_running(self) -> None:
        backend, declared = self._app.backend, self._app.declared_schedules
        starting, wait = True, 0.0
        while not self._stopped.wait(wait):
            wait = _RETRY
            try:
                now = sweeping.now(backend.db)
                scheduling.run_due(backend, declared, now, starting=starting)
                starting = False
                soonest = min(filter(None, (schedule.cron.after(now) for schedule in declared.values())), default=None)
                left = (soonest - sweeping.now(backend.db)).total_seconds() if soonest else _LONGEST_WAIT
                wait = min(max(left, 0), _LONGEST_WAIT)
            except FanoutError:
                pass  # The lease reports a database that is away or unusable.
            except Exception:
                log.exception("schedules_failed")
