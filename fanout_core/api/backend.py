"""An app's way to its database. Nothing is read or opened until it is first needed."""

import atexit
import threading
from contextlib import ExitStack
from functools import cached_property

from fanout_core.api.watching.feeds import Feeds
from fanout_core.model.catalog import Catalog
from fanout_core.model.errors import InvalidInput
from fanout_core.model.settings import Settings, load_settings
from fanout_core.runtime.broker.broker import FanoutBroker
from fanout_core.store.connection import connecting, listener
from fanout_core.store.connection.database import Address, Database
from fanout_core.store.migration import schema
from fanout_core.store.run import steps


class Backend:
    """`unchecked` is the database before its schema is known to be usable; all else goes through `db`."""

    def __init__(self, database_url: str | None, listen_url: str | None) -> None:
        self.catalog = Catalog()
        self.create_embedded = False
        self.is_embedded = False
        self._database_url = database_url
        self._listen_url = listen_url
        self._embedded = ExitStack()
        self.unchecked = Database(self._locate)
        self.listener = listener.Listener(self.unchecked, listener.TASK)
        self.broker = FanoutBroker(self.unchecked, self.catalog, lambda: self.settings)
        self.running = threading.Lock()  # A broker has one worker at a time, so calls of `run` take turns.

    @cached_property
    def settings(self) -> Settings:
        return load_settings()

    @cached_property
    def feeds(self) -> Feeds:
        return Feeds(self.unchecked, self.listener)

    @property
    def db(self) -> Database:
        return schema.checked(self.unchecked)

    def prepare(self) -> None:
        """Start the embedded database if no other is named. Only an empty or an embedded one is migrated unasked."""
        self.create_embedded = True
        if schema.stored_revision(self.unchecked) is None or self.is_embedded:
            schema.migrate(self.unchecked)
        schema.checked(self.unchecked)
        while self.is_embedded and steps.drop_expired(self.unchecked):  # No sweeper runs there.
            pass

    def close(self) -> None:
        """Close the connections, and let go of the embedded database. All of it reopens on demand."""
        if feeds := vars(self).pop("feeds", None):
            feeds.close()
        self.listener.close()
        self.unchecked.close()
        self._embedded.close()
        vars(self.unchecked).pop("address", None)

    def _locate(self) -> Address:
        url, listen_url = self._database_url, self._listen_url
        if not url and self.settings.database_url:
            url = self.settings.database_url.get_secret_value()
        if not listen_url and self.settings.listen_url:
            listen_url = self.settings.listen_url.get_secret_value()
        for given in filter(None, (url, listen_url)):
            connecting.parse_url(given)
        return Address(url, listen_url) if url else Address(self._join_embedded())

    def _join_embedded(self) -> str:
        from fanout_core import embedded

        if not (self.create_embedded or embedded.exists(embedded.DEFAULT_FOLDER)):
            raise InvalidInput(
                "no database: set FANOUT_DATABASE_URL, or make an embedded one here with `fanout dev` or `job.run`"
            )
        atexit.register(self.close)
        self.is_embedded = True
        return self._embedded.enter_context(embedded.embedded_database(embedded.DEFAULT_FOLDER))
