"""The HTTP clients that users give to their SDKs. Inside a run, each request becomes a provider's call."""

import asyncio
import os
import threading
from datetime import timedelta
from typing import Any

import httpx2

from fanout_core.model.calls import Answer
from fanout_core.model.errors import InvalidInput, OutsideRun
from fanout_core.providers.call import ProviderCall
from fanout_core.providers.pools import Pools
from fanout_core.providers.provider import CONNECTION, Provider, check_connection
from fanout_core.providers.redirects import guarded
from fanout_core.providers.waits import Awaiting, Blocking
from fanout_core.runtime.claim import current_claim
from fanout_core.runtime.run.run import Run, current_run
from fanout_core.runtime.run.timeout import any_run_under_way

_forked_in: Run | None = None  # Its threads, which would store a call, are not in this process.


def _note_fork() -> None:
    global _forked_in
    _forked_in = current_run.get()


os.register_at_fork(after_in_child=_note_fork)


class Client(httpx2.Client):
    def __init__(self, provider: Provider, options: dict[str, Any]) -> None:
        self._provider = provider
        self._pools = _pools_for(provider, options)
        super().__init__(**guarded(self._pools.options, awaits=False))

    def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        if (run := _run_of_caller(self._provider)) is None:
            return super().send(request, stream=stream, **options)
        request.read()
        call = ProviderCall(run, self._provider, request, self._pools, options, Blocking(run))
        return _response(call.take(), call.seconds, request)

    def close(self) -> None:
        super().close()
        for client in self._pools.idle(None) if self._pools is not self._provider.pools else ():
            client.close()


class AsyncClient(httpx2.AsyncClient):
    def __init__(self, provider: Provider, options: dict[str, Any]) -> None:
        self._provider = provider
        self._pools = _pools_for(provider, options)
        super().__init__(**guarded(self._pools.options, awaits=True))

    async def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        if (run := _run_of_caller(self._provider)) is None:
            return await super().send(request, stream=stream, **options)
        await request.aread()
        call = ProviderCall(run, self._provider, request, self._pools, options, Awaiting())
        return _response(await call.take_async(), call.seconds, request)

    async def aclose(self) -> None:
        await super().aclose()
        for client in self._pools.idle(asyncio.get_running_loop()) if self._pools is not self._provider.pools else ():
            await client.aclose()


def _pools_for(provider: Provider, options: dict[str, Any]) -> Pools:
    connection = check_connection({name: options[name] for name in CONNECTION if name in options})
    if provider.url and provider.api_key and (name := next(iter(connection), None)):
        raise InvalidInput(
            f"Fanout sends requests of its own to the provider {provider.name!r}, and they need `{name}` too; "
            f"give it as app.provider(..., connection={{{name!r}: ...}}), and not to a client",
            name,
        )
    return Pools({**provider.connection, **options}) if options else provider.pools


def _run_of_caller(provider: Provider) -> Run | None:
    """None for code outside any handler: the program's main thread, or an ordinary actor."""
    if (run := current_run.get()) and _forked_in is run:
        raise OutsideRun(f"a forked process called the provider {provider.name!r}; make the call in the handler's own")
    if run or current_claim.get() or threading.current_thread() is threading.main_thread():
        return run
    if any_run_under_way():
        raise OutsideRun(
            f"a call to the provider {provider.name!r} came from a thread that knows no item, so it could be neither "
            "stored nor counted; pass the handler's context on, as in pool.submit(contextvars.copy_context().run, fn)"
        )
    return None


def _response(answer: Answer, seconds: float, request: httpx2.Request) -> httpx2.Response:
    headers = [(name.encode(), value.encode()) for name, value in answer.headers.items()]
    response = httpx2.Response(answer.status, headers=headers, content=answer.body, request=request)
    response.elapsed = timedelta(seconds=seconds)
    return response
