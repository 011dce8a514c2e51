"""The HTTP API and the web page. It needs the `server` extra."""

from fanout_core.server.application import create_api
from fanout_core.server.running import Server

__all__ = ["Server", "create_api"]
