"""A real Postgres in a local folder, for use when no database URL is given."""

from fanout_core.embedded.binaries import bundled_binaries
from fanout_core.embedded.database import DEFAULT_FOLDER, embedded_database, exists
from fanout_core.embedded.server import PostgresServer, StopMode

__all__ = ["DEFAULT_FOLDER", "PostgresServer", "StopMode", "bundled_binaries", "embedded_database", "exists"]
