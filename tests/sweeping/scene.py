"""A database whose workers a test plays by hand, and whose past it can lengthen."""

import json

from fanout_core.upkeep import sweep
from tests.support.by_hand import HandWorker
from tests.support.postgres import query

HOUR = 3600
_TIMES = {
    "task": ["created_at", "started_at", "progress_at", "waited_at", "closed_at"],
    "item": ["due_at"],
    "queue": ["mtime", "due_at", "claimed_at", "result_ttl"],
    "clock": ["moved_at"],
    "worker": ["started_at"],
    "limit_line": ["since", "seen_at"],
    "limit_state": ["granted_at", "shut_until", "outage_since", "patient_until", "probe_at"],
    "limit_window": ["at"],
    "sweep": ["finished_at"],
}


class Scene:
    """`quick` (with an on_finish), `plain` and `slow` (a timeout of 8 hours) share `main`. `elsewhere` is on `side`."""

    def __init__(self, app, url):
        self.app, self.url, self.db = app, url, app.backend.db
        self.ran = []
        self._workers = []
        app.queue("main", concurrency=2)
        app.limit("outer", concurrency=1)
        app.limit("api", concurrency=1)
        self.quick = app.job("quick", queue="main")(self._handle)
        self.quick.items(lambda params: range(params["count"]))
        self.quick.on_finish(lambda task: str(task.status().state))
        self.plain = app.job("plain", queue="main")(self._handle)
        self.slow = app.job("slow", queue="main", timeout=8 * HOUR)(self._handle)
        self.elsewhere = app.job("elsewhere", queue="side", timeout=8 * HOUR)(self._handle)

    def _handle(self, item, ctx):
        self.ran.append(item.key)
        return item.data

    def sql(self, statement, *parameters):
        return query(self.url, statement, parameters or None)

    def sweep(self, **options):
        return sweep(self.db, **options)

    def worker(self):
        """It stays live until `lose` or the end of the test. Its lease counts as 1 s, which is what a sweep waits."""
        self._workers.append(worker := HandWorker(self.app))
        self.sql("UPDATE fanout.worker SET lease = '1 s' WHERE id = %s", worker.owner.worker)
        return worker

    def forget_job(self, worker, job):
        names = [f"{job}.{role}" for role in ("manager", "child", "on_finish")]
        self.sql("UPDATE fanout.worker SET actors = actors - %s WHERE id = %s", names, worker.owner.worker)
        worker.work = [name for name in worker.work if name not in names]
        worker.control = [name for name in worker.control if name not in names]

    def lose(self, worker, seconds_ago=1):
        sql = "UPDATE fanout.worker SET expires_at = now() - fanout.seconds(%s) WHERE id = %s"
        self.sql(sql, seconds_ago, worker.owner.worker)

    def dispatched(self, worker, job, items):
        """Submit a task and play its manager, leaving other tasks' messages alone."""
        task = job.submit(range(items))
        while self.sql("SELECT 1 FROM fanout.queue WHERE task_id = %s AND position = -1", task.id):
            [manager] = worker.settle_and_claim(free_threads=1)
            assert manager.position == -1
            worker.settle_and_claim([manager])
        return task

    def ask_limit(self, worker, limit, *runs, hold=None):
        """Ask for a limit on behalf of these runs, in order. Returns how many hold it."""
        return worker.ask_limit(limit, *runs, hold=hold)

    def pass_time(self, seconds):
        """Move everything that has happened that far into the past. Live workers stay live."""
        for table, columns in _TIMES.items():
            moves = ", ".join(f"{column} = {column} - fanout.seconds({seconds})" for column in columns)
            self.sql(f"UPDATE fanout.{table} SET {moves}")

    def snapshot(self):
        """All that is stored of tasks, but for the sweeper's own note of a wait."""
        return {
            table: sorted(
                json.dumps(row) for row in self.sql(f"SELECT to_jsonb(t) - 'waited_at' FROM fanout.{table} t")
            )
            for table in ("task", "item", "queue", "event", "step")
        }

    def closes(self, task):
        """The states that the task has closed in."""
        events = self.sql(
            "SELECT data FROM fanout.event WHERE task_id = %s AND kind = 'state' ORDER BY number", task.id
        )
        return [data["state"] for (data,) in events if data["state"] in ("completed", "failed", "cancelled")]

    def close(self):
        for worker in self._workers:
            worker.db.close()
