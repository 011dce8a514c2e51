"""DBOS: an async workflow for each document, with a step for each paid call, on a queue with a rate limit.

Its limiter counts starts and not tokens, so it is given the rate that the mean document allows.
"""

from contextlib import suppress

from dbos import DBOS, DBOSClient

from benchmarks.documents import work
from benchmarks.drivers.protocol import option

client = work.async_client()


@DBOS.step(
    retries_allowed=True,
    max_attempts=work.RETRIES + 1,
    interval_seconds=work.FIRST_DELAY,
    max_interval_seconds=work.LONGEST_DELAY,
)
async def ask(document, question):
    return await work.ask_async(client, document, question)


@DBOS.workflow(name="read")
async def read(n):
    document = work.parse(n)
    return document | {"answers": [await ask(document, question) for question in work.QUESTIONS]}


def launch(worker):
    # A process recovers the workflows of the last one that had its executor id.
    DBOS(config={"name": "documents", "system_database_url": option("url"), "executor_id": worker})
    DBOS.launch()
    limiter = {"limit": int(work.CALLS_A_SECOND / len(work.QUESTIONS)), "period": 1}
    DBOS.register_queue("documents", limiter=limiter, worker_concurrency=work.AT_ONCE, polling_interval_sec=0.1)


def run(numbers):
    client, results = DBOSClient(system_database_url=option("url")), []
    for handle in [client.enqueue({"queue_name": "documents", "workflow_name": "read"}, n) for n in numbers]:
        with suppress(Exception):
            results.append(handle.get_result(polling_interval_sec=0.1))
    return results
