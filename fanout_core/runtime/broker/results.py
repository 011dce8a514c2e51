"""Results of ordinary actors with `store_results=True`, kept in the columns that dramatiq-pg has for them."""

from typing import Any

from dramatiq import Message
from dramatiq.results.backend import Missing, ResultBackend
from dramatiq.results.result import wrap_exception

from fanout_core.model.masking import mask
from fanout_core.runtime.broker import storable
from fanout_core.runtime.claim import current_claim
from fanout_core.store.connection.database import Database, patiently
from fanout_core.store.run import messages


class RowResults(ResultBackend):
    """dramatiq-pg's own backend leaves a LISTEN on a pooled connection, which a pooler cannot serve."""

    def __init__(self, db: Database) -> None:
        super().__init__()
        self._db = db

    def build_message_key(self, message: Message[Any]) -> str:
        return message.message_id

    def store_exception(self, message: Message[Any], exception: Exception, ttl: int) -> None:
        self._store(self.build_message_key(message), mask(wrap_exception(exception)), ttl)

    def _get(self, message_key: str) -> Any:
        stored = messages.load_result(self._db, message_key)
        return Missing if stored is None else self.encoder.decode(stored.encode())

    def _store(self, message_key: str, result: Any, ttl: int) -> None:
        if claim := current_claim.get():
            encoded = storable.json_text(self.encoder.encode(result), "the result")
            patiently(lambda: messages.store_result(self._db, message_key, claim.token, encoded, ttl / 1000))
