"""A careful script in one process: a semaphore, two limiters, retries, and a journal from which a restart resumes.

The journal is not synced to disk.
"""

import asyncio
import json

from aiolimiter import AsyncLimiter
from openai import APIError
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from benchmarks.documents import work

client = work.async_client()
places = asyncio.Semaphore(work.WORKERS * work.AT_ONCE)
requests = AsyncLimiter(work.REQUESTS_AT_ONCE, work.BURST_SECONDS)
tokens = AsyncLimiter(work.TOKENS_AT_ONCE, work.BURST_SECONDS)


@retry(
    retry=retry_if_exception_type(APIError),
    stop=stop_after_attempt(work.RETRIES + 1),
    wait=wait_random_exponential(work.FIRST_DELAY, work.LONGEST_DELAY),
)
async def ask(document, question):
    await requests.acquire()
    await tokens.acquire(document["tokens"])
    return await work.ask_async(client, document, question)


async def read(n, known, journal):
    async with places:
        document = known.get(n) or work.parse(n) | {"answers": []}
        for question in work.QUESTIONS[len(document["answers"]) :]:
            document["answers"].append(await ask(document, question))
            journal.write(json.dumps(document) + "\n")
        return document


async def run(numbers, path):
    with path.open("a+", buffering=1) as journal:
        journal.seek(0)
        known = {document["n"]: document for document in map(json.loads, journal)}
        results = await asyncio.gather(*(read(n, known, journal) for n in numbers), return_exceptions=True)
    return [result for result in results if not isinstance(result, Exception)]
