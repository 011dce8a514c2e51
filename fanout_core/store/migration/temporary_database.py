"""Databases for users' tests, on a throwaway server."""

import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager

from fanout_core.store.connection.database import Address, Database


@contextmanager
def temporary_database(server_url: str) -> Iterator[str]:
    """Create an empty database on an embedded server, yield its URL, and drop it."""
    name = f"test_{uuid.uuid4().hex}"
    with closing(Database(lambda: Address(server_url))) as server:
        server.rows(f"CREATE DATABASE {name}")
        try:
            yield server_url.replace("/postgres?", f"/{name}?", 1)
        finally:
            server.rows(f"DROP DATABASE {name} WITH (FORCE)")
