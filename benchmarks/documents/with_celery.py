"""Celery on Redis, with a pool of threads: a chain of two tasks, so that a retry repeats only its own call.

It departs from Celery's docs in two ways. They suggest the gevent pool for such work, but with that pool an idle worker
does not take a dead one's messages back from Redis. They also suggest `rate_limit`, but with a pool of threads and a
long queue that let through only about two calls a second.
"""

import threading
import time
from contextlib import suppress

from celery import Celery, chain
from openai import APIError

from benchmarks.documents import work
from benchmarks.drivers.protocol import option

# A little more than one worker's share of the rate keeps busy. More would only wait, and waiting costs Celery CPU.
THREADS = 250

app = Celery("documents", broker=option("url"), backend=option("url"))
app.conf.update(
    worker_pool="threads",
    worker_concurrency=THREADS,
    broker_pool_limit=THREADS,
    redis_max_connections=2 * THREADS,
    worker_prefetch_multiplier=2,
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    # A dead worker's messages come back after this time, which is an hour by default.
    broker_transport_options={
        "visibility_timeout": 30,
        "unacked_restore_interval": 2,
        "unacked_restore_throttle": 1,
        "max_connections": 2 * THREADS,
    },
)

client, lock, free_at = work.client(), threading.Lock(), 0.0


def wait_for_turn(tokens):
    """Keep to this worker's share of the limit."""
    global free_at
    with lock:
        turn = max(free_at, time.monotonic())
        free_at = turn + 60 * tokens * work.WORKERS / work.TOKENS_A_MINUTE
    time.sleep(max(0, turn - time.monotonic()))


@app.task(
    autoretry_for=(APIError,),
    max_retries=work.RETRIES,
    retry_backoff=work.FIRST_DELAY,
    retry_backoff_max=work.LONGEST_DELAY,
)
def ask(document, question):
    if question == 0:
        document = work.parse(document) | {"answers": []}
    wait_for_turn(document["tokens"])
    return document | {"answers": [*document["answers"], work.ask(client, document, question)]}


def run(numbers):
    chains = [chain(ask.s(n, 0), ask.s(1)).delay() for n in numbers]
    for each in chains:
        # A message that a dying worker has taken from Redis, and not yet noted as its own, never comes back.
        with suppress(Exception):
            each.get(timeout=45, follow_parents=False)
    return [each.result for each in chains if each.successful()]
