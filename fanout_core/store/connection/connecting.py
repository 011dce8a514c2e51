"""Opening psycopg2 connections, and telling what their errors mean, without ever showing a password."""

import inspect
import re
import time
from typing import Any

import psycopg2
import structlog
from psycopg2 import errors
from psycopg2.extensions import connection
from psycopg2.extras import register_default_json

from fanout_core.model.encoding import describe, loads, storable
from fanout_core.model.errors import DatabaseUnavailable, FanoutError, SchemaError
from fanout_core.model.stall import Stall, StallCause
from fanout_core.store.connection import urls

MISSING_SCHEMA = "the database has no Fanout schema; run `fanout migrate`"

# A URL may override any of these. Keepalives notice a host that has vanished.
_DEFAULTS = {
    "application_name": "fanout",
    "connect_timeout": 3,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 2,
}
# What libpq, a server or a pooler says of a mistake that no waiting mends. Errors from connecting have no codes.
_LASTING = re.compile(
    "authentication|password|does not exist|no such database|user not found|pg_hba|permission denied|not permitted"
    "|certificate|does not support SSL|channel binding|invalid |unrecognized|unsupported|could not match"
    "|could not translate host name(?!.*Temporary)",
    re.I,
)
_WAKE_RETRY = 0.5
_UNREACHABLE = "cannot reach the database"
_DISK_FULL = "the database's disk is full"
_EXHAUSTED = re.compile("too many (clients|connections)|remaining connection slots|no more connections allowed")

log = structlog.get_logger(__name__)


def parse_url(url: str) -> dict[str, Any]:
    """Return libpq's parameters for a URL, or raise InvalidInput."""
    return _DEFAULTS | urls.libpq_parameters(url) | {"client_encoding": "utf8"}


def connect(url: str, patience: float = 0) -> connection:
    """Open a connection in autocommit mode, or raise DatabaseUnavailable.

    A database that may be starting or waking is tried again for `patience` seconds.
    """
    parameters = parse_url(url)
    give_up_at, said = time.monotonic() + patience, None
    while True:
        try:
            # Tracing libraries wrap it, and would make a trace of each poll and heartbeat.
            opened: connection = inspect.unwrap(psycopg2.connect)(**parameters)
        except psycopg2.Error as error:
            # libpq has a line for each host that it tried, and indents its hints.
            causes = dict.fromkeys(line for line in str(error).splitlines() if line[:1].strip())
            message = f"{_UNREACHABLE}: {'; '.join(causes)}"
            if time.monotonic() >= give_up_at or all(_LASTING.search(re.sub('".*?"', "", each)) for each in causes):
                raise DatabaseUnavailable(message) from None
            if message != said:
                log.warning("waiting_for_database", error=(said := message))
            time.sleep(_WAKE_RETRY)
        else:
            opened.autocommit = True
            register_default_json(opened, loads=loads)
            return opened


def explain(error: psycopg2.Error) -> Exception:
    """Return the FanoutError that a driver's error stands for, or the error itself if the statement is at fault."""
    code = error.pgcode or ""
    if isinstance(error, errors.InvalidSchemaName | errors.UndefinedTable):
        return SchemaError(MISSING_SCHEMA)
    if isinstance(error, errors.InsufficientPrivilege):
        return FanoutError(f"the database refused: {_first_line(error)}")
    if isinstance(error, errors.DiskFull):
        return DatabaseUnavailable(f"{_DISK_FULL}: {_first_line(error)}")
    # No code: the connection broke. 25006: a standby, during a failover. Class 54: a statement that is too large.
    if not code or code == "25006" or (isinstance(error, psycopg2.OperationalError) and not code.startswith("54")):
        return DatabaseUnavailable(f"the database did not answer: {_first_line(error)}")
    return error


def stall_from(error: Exception) -> Stall:
    """What to report of an error that keeps coming."""
    text = str(error) if isinstance(error, FanoutError) else describe(error)
    cause: StallCause = "database_error" if isinstance(error, FanoutError | psycopg2.Error) else "internal_error"
    if text.startswith(_UNREACHABLE):
        cause = "too_many_connections" if _EXHAUSTED.search(text) else "no_connection"
    elif text.startswith(_DISK_FULL):
        cause = "disk_full"
    return Stall(cause, storable(text.partition("\n")[0], 500))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
