"""Checking a stream of items and cutting it into batches, in memory that does not grow with its length."""

import pickle
import sqlite3
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import IO

from fanout_core.model.encoding import DATA_LIMIT, MAX_ITEMS, check_key, encode
from fanout_core.model.errors import InvalidInput
from fanout_core.model.frames import EncodedItem, keyed
from fanout_core.model.values import Item
from fanout_core.store.connection import arrays
from fanout_core.store.task.tasks import ItemBatch

_BATCH_ITEMS = 5000
_BATCH_CHARACTERS = 1_000_000
_KEYS_IN_MEMORY = 20_000
_SPOOL_IN_MEMORY = 4 * 1024 * 1024


@dataclass(frozen=True)
class Spool:
    """The batches of `total` checked items. They can be read several times."""

    total: int
    first: ItemBatch
    _rest: IO[bytes]

    def __iter__(self) -> Iterator[ItemBatch]:
        self._rest.seek(0)
        yield (batch := self.first)
        while not batch.last:
            yield (batch := pickle.load(self._rest))


@contextmanager
def spooled(items: Iterable[object], *, numbered: bool = True) -> Iterator[Spool]:
    """Read and check all the items first, so that no transaction waits for a slow source."""
    with tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY) as file:
        source = batches(items, numbered=numbered)
        first = last = next(source)
        for last in source:
            pickle.dump(last, file)
        yield Spool(last.end, first, file)


def batches(items: Iterable[object], *, numbered: bool = True) -> Generator[ItemBatch, None, None]:
    """Yield at least one batch. Every item has been checked by the time the one marked `last` comes."""
    start, size = 0, 0
    keys: list[str | None] = []
    texts: list[str] = []
    with closing(encoded(items, numbered=numbered)) as source:
        for key, text in source:
            if len(keys) == _BATCH_ITEMS or size > _BATCH_CHARACTERS:
                yield ItemBatch(start, start + len(keys), False, arrays.texts(keys), arrays.texts(texts))
                start, size, keys, texts = start + len(keys), 0, [], []
            keys.append(key)
            texts.append(text)
            size += len(key or "") + len(text)
    yield ItemBatch(start, start + len(keys), True, arrays.texts(keys), arrays.texts(texts))


def encoded(items: Iterable[object], *, numbered: bool = True) -> Generator[tuple[str | None, str], None, None]:
    """Check each item, and yield its key and its data as JSON. A repeated key may be found only at the end.

    An item with no key gets its position if they are `numbered`, and otherwise is left without.
    """
    items = keyed(items)
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InvalidInput(f"items must be a list or a generator of items, not {type(items).__name__}", "items")
    with closing(_Keys()) as seen:
        for position, item in enumerate(items):
            if position == MAX_ITEMS:
                raise InvalidInput(f"a task can have at most {MAX_ITEMS:,} items", "items")
            key, origin = str(position) if numbered else None, None
            try:
                if isinstance(item, Item):
                    origin = getattr(item, "origin", None)  # An item from a file knows its line.
                    key = key if item.key is None else check_key(item.key)
                    item = item.data
                if type(item) is EncodedItem:
                    key, text = item.key or key, item.data
                else:
                    text = encode(item, DATA_LIMIT, "its data")
            except InvalidInput as error:
                raise InvalidInput(
                    f"{origin or f'item {position if key is None else key!r}'}: {error}", "items"
                ) from None
            if key is not None:
                seen.add(key, origin)
            yield key, text
        seen.finish()


class _Keys:
    """Finds a repeated key. Past a few thousand, keys move to a temporary SQLite file."""

    def __init__(self) -> None:
        self._recent: dict[str, str | None] = {}
        self._older: sqlite3.Connection | None = None

    def add(self, key: str, origin: str | None) -> None:
        if key in self._recent:
            raise _repeated(key, origin)
        self._recent[key] = origin
        if len(self._recent) == _KEYS_IN_MEMORY:
            self._spill()

    def finish(self) -> None:
        if self._older is not None:
            self._spill()

    def close(self) -> None:
        if self._older is not None:
            self._older.close()

    def _spill(self) -> None:
        if self._older is None:
            self._older = sqlite3.connect("", check_same_thread=False)
            self._older.executescript("PRAGMA journal_mode = OFF; CREATE TABLE seen (key PRIMARY KEY) WITHOUT ROWID")
        keys, stored = list(self._recent), self._older.total_changes
        try:
            self._older.executemany("INSERT INTO seen VALUES (?)", zip(keys))
        except sqlite3.IntegrityError:
            key = keys[self._older.total_changes - stored]
            raise _repeated(key, self._recent[key]) from None
        self._recent.clear()


def _repeated(key: str, origin: str | None) -> InvalidInput:
    return InvalidInput(f"{f'{origin}: ' if origin else ''}the key {key!r} occurs twice in this task", "items")
