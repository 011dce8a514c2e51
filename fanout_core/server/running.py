"""Listening, and stopping cleanly."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import structlog
import uvicorn
from pydantic import SecretStr

from fanout_core.api import Fanout
from fanout_core.api.watching.feeds import Feeds
from fanout_core.files import uploads
from fanout_core.model.errors import FanoutError, InvalidInput
from fanout_core.server.access import is_loopback
from fanout_core.server.application import create_api

_SHUTDOWN_GRACE = 10  # Seconds for requests under way, well inside the 30 that Kubernetes allows.
_STREAM_GRACE = 0.5  # Seconds for an event stream to end. One that takes longer has a client that does not read.
_IDLE_CONNECTION = 75  # Seconds. Longer than a proxy's usual 60, or it would reuse a connection as it is closed.

log = structlog.get_logger(__name__)


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, feeds: Feeds) -> None:
        super().__init__(config)
        self.settled = threading.Event()  # It has started, or failed to.
        self._feeds = feeds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.settled.set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._feeds.stop()
        loop = asyncio.get_running_loop()
        loop.call_later(_STREAM_GRACE, self._hang_up, "/events")
        loop.call_later(_SHUTDOWN_GRACE, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self, path_ending: str = "") -> None:
        """A request then ends as if its client had left. uvicorn would cancel it, and log a traceback."""
        for connection in list(self.server_state.connections):
            if (getattr(connection, "scope", None) or {}).get("path", "").endswith(path_ending):
                connection.transport.abort()


class Server:
    """It takes its port at once, so that a wrong address is reported before anything else is started."""

    def __init__(self, app: Fanout, host: str, port: int, keepalive: float) -> None:
        token = _token(app.backend.settings.api_token, "FANOUT_API_TOKEN")
        read_token = _token(app.backend.settings.read_token, "FANOUT_READ_TOKEN")
        if read_token is not None and token in (None, read_token):
            raise InvalidInput("FANOUT_READ_TOKEN needs a different FANOUT_API_TOKEN, or its holders could write")
        uploads.root(app.backend.settings)
        self._socket = _listen(host, port, anywhere=token is not None)
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        api = create_api(app, token, keepalive, read_token)
        config = uvicorn.Config(
            api,
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=_IDLE_CONNECTION,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE + 1,
        )
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
        self._uvicorn = _Uvicorn(config, api.state.services.feeds)

    @contextmanager
    def running(self) -> Iterator[Future[None]]:
        """Serve on another thread for the length of the block. The future ends when the server does."""
        with self._socket, ThreadPoolExecutor(1, "fanout-server") as background:
            serving = background.submit(self._uvicorn.run, [self._socket])
            serving.add_done_callback(lambda _: self._uvicorn.settled.set())
            try:
                self._uvicorn.settled.wait()
                if self._uvicorn.started:
                    log.info("server_ready", url=self.url)
                yield serving
            finally:
                self.stop()
                serving.result()

    def stop(self) -> None:
        """End the event streams, and give other requests a few seconds. Safe in a signal handler."""
        self._uvicorn.should_exit = True


def _token(secret: SecretStr | None, variable: str) -> str | None:
    # A secret made from a file often ends in a newline, which no header can carry.
    token = None if secret is None else secret.get_secret_value().strip()
    if token == "":
        raise InvalidInput(f"{variable} is blank")
    return token


def _listen(host: str, port: int, *, anywhere: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (anywhere or is_loopback(str(address[0]))):
            raise InvalidInput(f"set FANOUT_API_TOKEN to listen on {address[0]}: without it, only loopback is allowed")
        listening = socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        if isinstance(error, InvalidInput):
            raise
        reason = getattr(error, "strerror", None) or str(error)
        raise FanoutError(f"cannot listen on {host}:{port}: {reason.partition(' (while')[0]}") from None
    # Connections inherit it. Without it, the second part of an answer waits 40 ms for the client's acknowledgement.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening
