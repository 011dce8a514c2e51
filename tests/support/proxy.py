"""A TCP proxy in front of Postgres that fails as a network does."""

import asyncio
import re
import threading
from contextlib import suppress

from psycopg2.extensions import parse_dsn

from tests.support.addresses import relayed_url

CHUNK_BYTES = 65536
# The six bytes with which Postgres ends its reply to a request.
READY_FOR_QUERY = re.compile(rb"Z\x00\x00\x00\x05[ITE]")


class Proxy:
    """`with Proxy(database_url) as proxy:` relays connections made to `proxy.url`.

    It runs on a thread of its own. Each method has taken effect by the time it returns.
    """

    def __init__(self, url):
        self._target_url = url
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._refusing = False
        self._marker = None
        self._reply_lost = None
        self._links = set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._listener = self._loop.run_until_complete(asyncio.start_server(self._accept, "127.0.0.1", 0))
        self.url = relayed_url(self._target_url, self._listener.sockets[0].getsockname()[1])
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.refuse()
        self._call(self._listener.close)
        self.drop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def stall(self):
        """Hold back all traffic, on old and new connections. Neither end learns if the other closes."""
        self._call(self._flowing.clear)

    def refuse(self):
        """Close each new connection at once. Open ones carry on."""
        self._call(setattr, self, "_refusing", True)

    def resume(self):
        """Undo `stall` and `refuse`, and deliver what was held back."""
        self._call(setattr, self, "_refusing", False)
        self._call(self._flowing.set)

    def drop(self):
        """Close every open connection, at both ends."""
        asyncio.run_coroutine_threadsafe(self._drop(), self._loop).result()

    def lose_reply_to(self, marker):
        """Let the server finish the next request that contains these bytes, then close its connection unanswered.

        Returns a threading.Event that is set when that has happened.
        """
        self._reply_lost = threading.Event()
        self._call(setattr, self, "_marker", marker)
        return self._reply_lost

    def _call(self, function, *arguments):
        async def call():
            function(*arguments)

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    async def _drop(self):
        links = list(self._links)
        for link in links:
            link.cancel()
        await asyncio.gather(*links, return_exceptions=True)

    def _accept(self, reader, writer):
        if self._refusing:
            writer.transport.abort()
            return
        link = asyncio.create_task(self._link(reader, writer))
        self._links.add(link)
        link.add_done_callback(self._links.discard)
        link.add_done_callback(lambda _: writer.close())

    async def _link(self, from_client, to_client):
        with suppress(OSError):
            await self._flowing.wait()
            from_server, to_server = await self._connect()
            doomed = self._loop.create_future()
            directions = [
                asyncio.create_task(self._relay_requests(from_client, to_server, doomed)),
                asyncio.create_task(self._relay_replies(from_server, to_client, doomed)),
            ]
            try:
                await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
            finally:
                to_server.close()
                for direction in directions:
                    direction.cancel()
                await asyncio.gather(*directions, return_exceptions=True)

    async def _connect(self):
        target = parse_dsn(self._target_url)
        host, port = target["host"], int(target.get("port", 5432))
        if host.startswith("/"):
            return await asyncio.open_unix_connection(f"{host}/.s.PGSQL.{port}")
        return await asyncio.open_connection(host, port)

    async def _read(self, reader):
        try:
            chunk = await reader.read(CHUNK_BYTES)
        except OSError:
            chunk = b""
        await self._flowing.wait()
        return chunk

    async def _relay_requests(self, reader, writer, doomed):
        recent = b""
        while chunk := await self._read(reader):
            # The marker may straddle two chunks.
            recent = recent[-len(self._marker) :] + chunk if self._marker else b""
            if self._marker and self._marker in recent:
                self._marker = None
                doomed.set_result(self._reply_lost)
            writer.write(chunk)
            await writer.drain()

    async def _relay_replies(self, reader, writer, doomed):
        ending = b""
        while chunk := await self._read(reader):
            if not doomed.done():
                writer.write(chunk)
                await writer.drain()
            elif READY_FOR_QUERY.fullmatch(ending := (ending + chunk)[-6:]):
                doomed.result().set()
                return
