"""Jobs that call a local service. This module sets OpenTelemetry up only if SET_UP_IN_CODE is set."""

import os

import httpx

from fanout_core import Fanout

if "SET_UP_IN_CODE" in os.environ:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # With no flush at exit, only Fanout's own can deliver the spans.
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    HTTPXClientInstrumentor().instrument()

SERVICE = os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"]
client = httpx.Client(trust_env=False, verify=False)
async_client = httpx.AsyncClient(trust_env=False, verify=False)

app = Fanout()
app.queue("threads", concurrency=None)
app.queue("loop", concurrency=None, per_process=10)
app.limit("api")


@app.job("plain", queue="threads", backoff=0.01)
def plain(item, ctx):
    def ask():
        with ctx.limit("api", 3):
            return client.get(SERVICE).text

    answer = ctx.step("ask", ask)
    if item.data == "flaky" and ctx.attempt == 1:
        raise RuntimeError("not yet")
    return answer


async def call(item, ctx):
    async def ask():
        async with ctx.limit("api"):
            return (await async_client.get(SERVICE)).text

    return await ctx.astep("ask", ask)


@app.job("leaky", queue="threads", retries=0)
def leaky(item, ctx):
    url = client.get(SERVICE, params={"key": item.data}).url
    raise RuntimeError(f"bad answer from {url}")


app.job("on_a_thread", queue="threads")(call)
app.job("on_the_loop", queue="loop")(call)
app.job("instant", queue="threads")(lambda item, ctx: None)
app.job("batched", queue="threads", batch=4)(lambda items, ctx: [client.get(SERVICE).text for _ in items])
kept = app.job("kept", queue="threads")(lambda item, ctx: None)


@kept.on_item
def keep(record, connection):
    if record.key == "0":
        client.get(SERVICE)


@app.job("parent", queue="threads")
def parent(item, ctx):
    return ctx.map("parts", item.data[0], range(item.data[1])).status().succeeded


@parent.on_finish
def finish(task):
    return None
