"""Running statements in a caller's SQLAlchemy transaction, whatever its driver."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from fanout_core.model.errors import InvalidInput
from fanout_core.store.connection.database import Executor, Row, Values

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.orm import Session, scoped_session

CallerConnection: TypeAlias = "Connection | Session | scoped_session[Session]"


class CallerTransaction:
    """A connection or session that its owner commits."""

    def __init__(self, connection: CallerConnection) -> None:
        # Slow to import, and a caller who gets here has done so already.
        from sqlalchemy import Connection, text
        from sqlalchemy.orm import Session, scoped_session

        if not isinstance(connection, Connection | Session | scoped_session):
            raise InvalidInput(
                f"connection must be a SQLAlchemy Connection or Session, not {type(connection).__name__}; "
                "an async one goes to `job.aio` or `app.aio`",
                "connection",
            )
        self._connection = connection
        self._text = text

    def rows(self, sql: str, values: Values = None) -> list[Row]:
        statement = self._text(re.sub(r"%\((\w+)\)s", r"(:\1)", sql).replace("%%", "%"))
        return [tuple(row) for row in self._connection.execute(statement, values or {})]

    def write(self, sql: str, values: Values = None, *, deadline: float = 0) -> list[Row]:
        return self.rows(sql, values)

    @contextmanager
    def transaction(self, *, deadline: float = 0) -> Iterator[Executor]:
        """A savepoint, so that a caller who catches an error and commits stores no part of the work.

        The connection's owner decides how long a statement may take.
        """
        with self._connection.begin_nested():
            yield self
