"""A list that is kept on disk."""

import pickle
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

T = TypeVar("T")

_SHOWN = 5


class StoredList(Sequence[T]):
    """It reads like a list of `make(entry)`. Its temporary file goes when it does."""

    def __init__(self, entries: Iterable[Any], make: Callable[[Any], T]) -> None:
        self._make = make
        self._file = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._file.close)
        self._file.executescript("PRAGMA journal_mode = OFF; CREATE TABLE list (entry)")
        self._length = self._file.executemany("INSERT INTO list VALUES (?)", zip(map(pickle.dumps, entries))).rowcount

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        for (entry,) in self._file.execute("SELECT entry FROM list ORDER BY rowid"):
            yield self._make(pickle.loads(entry))

    @overload
    def __getitem__(self, place: int) -> T: ...

    @overload
    def __getitem__(self, place: slice) -> list[T]: ...

    def __getitem__(self, place: int | slice) -> T | list[T]:
        places = range(self._length)[place]
        if isinstance(places, range):
            return [self[each] for each in places]
        [(entry,)] = self._file.execute("SELECT entry FROM list WHERE rowid = ?", (places + 1,))
        return self._make(pickle.loads(entry))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | tuple | StoredList):
            return NotImplemented
        return len(self) == len(other) and all(one == two for one, two in zip(self, other, strict=True))

    def __repr__(self) -> str:
        rest = [f"and {len(self) - _SHOWN:,} more"] if len(self) > _SHOWN else []
        return f"[{', '.join([*map(repr, self[:_SHOWN]), *rest])}]"
