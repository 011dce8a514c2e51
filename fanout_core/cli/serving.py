"""`fanout serve` and `fanout dev`."""

import signal
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from fanout_core.api import Fanout
from fanout_core.cli import options
from fanout_core.vocabulary.errors import FanoutError
from fanout_core.vocabulary.settings import DEFAULT_APP

if TYPE_CHECKING:
    from fanout_core.server import Server

_KEEPALIVE = 10.0  # Seconds. Proxies and load balancers give up on a silent stream after 30 to 60.

Host = Annotated[str, typer.Option(help="The address to listen on. Beyond loopback it needs FANOUT_API_TOKEN.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")]


def serve(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    keepalive: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="How often an event stream shows it is alive.")
    ] = _KEEPALIVE,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Serve the HTTP API and the web page, until SIGTERM or Ctrl-C."""
    with options.open_app(app_spec) as app:
        server = _server(app, host, port, keepalive)
        _ = app.backend.unchecked.address  # A database that is away may come back, but a missing URL will not.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.stop())
        with server.running() as serving:
            serving.result()


def _server(app: Fanout, host: str, port: int, keepalive: float) -> "Server":
    if not all(map(find_spec, ("fastapi", "python_multipart", "sse_starlette", "uvicorn"))):
        raise FanoutError("the server needs its extra: pip install 'fanout-core[server]'")
    from fanout_core.server import Server

    return Server(app, host, port, keepalive)
