"""From a handler's `ctx.log` until each of 500 subscribers on one server has read the line."""

import asyncio
import json
import time
from statistics import quantiles

from benchmarks.harness.bench import Bench
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.figures import Figure, Target
from benchmarks.harness.processes import peak_megabytes
from benchmarks.harness.serving import Api, api_on

SUBSCRIBERS = 500
LINES = 100
RUN_SECONDS = 300


async def _subscribe(port: int, lines: int, joined: asyncio.Barrier) -> list[float]:
    """Return each line's delay in milliseconds. HTTP/1.0 has no chunks, so this client costs the machine little."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET /tasks/1/events HTTP/1.0\r\nHost: localhost\r\n\r\n")
    await reader.readuntil(b"event: progress\n")
    await joined.wait()
    ticks = [(time.time(), line) async for line in reader if b'"sent"' in line]
    writer.close()
    fields = [(seen, json.loads(line.removeprefix(b"data: "))["fields"]) for seen, line in ticks]
    if [each["number"] for _, each in fields] != list(range(lines)):
        raise BenchmarkError(f"a subscriber got {len(fields)} lines, and not each of {lines} once and in order")
    return [(seen - each["sent"]) * 1000 for seen, each in fields]


async def _measure(api: Api, subscribers: int, lines: int) -> list[float]:
    joined = asyncio.Barrier(subscribers + 1)

    async def start_work() -> list[float]:
        await joined.wait()
        await asyncio.to_thread(api.start, "worker", "worker_ready", "--processes", 1)
        return []

    async with asyncio.timeout(RUN_SECONDS):
        delays = await asyncio.gather(start_work(), *(_subscribe(api.port, lines, joined) for _ in range(subscribers)))
    return [delay for each in delays for delay in each]


def run(bench: Bench) -> list[Figure]:
    subscribers, lines = bench.size(SUBSCRIBERS), bench.size(LINES, least=10)
    measure = f"From ctx.log to a subscriber, of {subscribers}"
    median, high = Figure(measure, "median", "ms"), Figure(measure, "95th percentile", "ms", Target("<=", 250))
    memory = Figure(f"Peak resident memory, {subscribers} subscribers", "server", "MB")
    for _ in bench.turns(["fanout"]):
        with api_on(bench) as api:
            server = api.serve()
            with api.request("POST", "/tasks", {"job": "ticker", "items": [{"data": lines}]}):
                pass
            cuts = quantiles(asyncio.run(_measure(api, subscribers, lines)), n=100)
            median.samples.append(cuts[49])
            high.samples.append(cuts[94])
            memory.samples.append(peak_megabytes(server.family()[0]))
    return [median, high, memory]
