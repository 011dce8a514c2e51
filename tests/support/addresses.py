"""Loopback ports, and libpq URLs that point at them."""

import socket
import sys
from contextlib import contextmanager
from urllib.parse import quote, urlencode

from psycopg2.extensions import parse_dsn


@contextmanager
def reserved_port():
    """A loopback port for a server that sets SO_REUSEADDR. On Linux nothing else gets it, even during a restart."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port


def changed_url(url, **changes):
    """The URL with some libpq parameters, such as `dbname`, `user` or `port`, replaced."""
    parts = parse_dsn(url) | changes
    login = ":".join(quote(parts.pop(name), safe="") for name in ("user", "password") if name in parts)
    database = quote(parts.pop("dbname", ""), safe="")
    address = ""
    # A socket folder or an IPv6 address stays in the query, where it needs no special form.
    if parts.get("host") and not set("/:") & set(parts["host"]):
        address = f"{parts.pop('host')}:{parts.pop('port', 5432)}"
    query = urlencode(parts, quote_via=quote)
    return f"postgresql://{login}{'@' if login else ''}{address}/{database}{'?' if query else ''}{query}"


def relayed_url(url, port):
    """The same database through a relay on a loopback port, unencrypted so that the relay can read the traffic."""
    return changed_url(url, host="127.0.0.1", port=port, sslmode="disable")
