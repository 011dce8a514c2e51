"""A worker that a test drives one statement at a time."""

import zlib
from collections import Counter
from itertools import count

from fanout_core.model.states import Outcome
from fanout_core.runtime.broker.lease import new_id
from fanout_core.runtime.limits.lesson import learn
from fanout_core.runtime.limits.report import End, Mark
from fanout_core.store.operation import workers
from fanout_core.store.run import claims, permits, steps
from fanout_core.store.run.claims import ClaimRequest, Owner, Settlement


class HandWorker:
    """Registered like a real one, for the jobs that `app` declares, with a lease that outlasts the test."""

    def __init__(self, app, threads=8):
        self.db = app.backend.unchecked.with_pool(1)
        self.owner = Owner(new_id(), new_id(), 1)
        self.queues = sorted(app.broker.queues)
        self.control = [f"{job}.{role}" for job in app.jobs for role in ("manager", "on_finish")]
        self.work = [f"{job}.child" for job in app.jobs]
        info = app.broker.worker_info(self.queues, 1, threads)
        workers.register(self.db, self.owner.worker, workers.WorkerInfo(**vars(info) | {"lease": 3600}))
        self._syncs = count(1)
        assert claims.attach(self.db, self.owner, [])

    def settle_and_claim(self, outcomes=(), free_threads=0, children=True, avoid=()):
        """Settle, and return the new claims, each as the outcome that would make it succeed."""
        asks = [ClaimRequest(queue, 0, 0) for queue in self.queues] if free_threads else []
        reply = claims.settle_and_claim(
            self.db,
            self.owner,
            outcomes,
            asks,
            claims.Actors(self.control, self.work if children else []),
            free_threads,
            avoid,
        )
        return [Settlement(row[0], row[1], row[4], row[5], Outcome.SUCCEEDED, "null") for row in reply.claims]

    def dispatch(self):
        """Play the manager, for one batch, of a task that has its items and was not dispatched at its submit."""
        self.settle_and_claim(self.settle_and_claim(free_threads=1, children=False))

    def save_step(self, run, name, value):
        return steps.save(self.db, [steps.Saved(run.message_id, run.token, name, value)]).get(run.token)

    def tell_limit(self, key, **news):
        """Pass on news of a limit's key, and store what there is to learn from it."""
        _, heard, _ = self.sync_limits({key: permits.News(**news)})
        if unread := heard[key].unread:
            self.sync_limits({key: permits.News(lesson=learn(unread).to_store)})

    def ask_limit(self, key, *runs, cost=1, burst=0, in_use=0, probing=0, **news):
        """Make these runs the line for a limit's key, after any news of it. Returns how many are granted."""
        if news:
            self.tell_limit(key, **news)
        ids, tokens = [run.message_id for run in runs], [run.token for run in runs]
        tasks = Counter(run.task_id for run in runs)
        line = permits.Request(
            zlib.crc32(key.encode()), [key], 0, ["Infinity"], [3600], [burst], in_use, probing, len(runs), tasks,
            False, ids, tokens, [cost] * len(runs),
        )  # fmt: skip
        _, _, [reply] = self.sync_limits({key: permits.News()}, line)
        return sum(answer is not None for answer in reply.answers)

    def meet_outage(self, key, runs, error="HTTP 503"):
        """Fail a call of each of five or more runs, and leave them all waiting for a probe in ten minutes."""
        assert self.ask_limit(key, *runs) == len(runs)
        [(last,)] = self.db.rows("SELECT grants FROM fanout.limit_state WHERE limit_key = %(key)s", {"key": key})
        ends = [
            End("failed", Mark(last - back), item=run.message_id, backoff=600, patience=3600)
            for back, run in enumerate(runs)
        ]
        assert self.ask_limit(key, *runs, ends=ends, error=error, item=runs[0].message_id) == 0

    def sync_limits(self, news, *lines):
        return permits.sync(self.db, self.owner.process, next(self._syncs), news, lines)
