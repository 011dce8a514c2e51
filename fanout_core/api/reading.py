"""Reading a document as a part of one run: under its guards, its timeout, a limit and the cache."""

import asyncio
import hashlib
import json
import reprlib
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fanout_core.documents import reading
from fanout_core.documents.folders import open_document
from fanout_core.documents.values import READER_VERSION, Document
from fanout_core.model.encoding import RESULT_LIMIT
from fanout_core.model.errors import Interrupted, PermanentError
from fanout_core.model.values import Item
from fanout_core.runtime.run.timeout import raise_if_late

if TYPE_CHECKING:
    from fanout_core.api.context import Context


@dataclass
class Reading:
    """See Context.read_document."""

    ctx: "Context"
    source: object
    encoding: str | None
    max_characters: int | None
    cache: float | None
    limit: str | None
    _given_up: bool = False

    def take(self) -> Document:
        with open_document(_place_of(self.source), self.ctx.file, remote=self.ctx.remote) as (path, kind):
            return self._parse(path, kind) if self.cache is None else self._cached(path, kind)

    async def take_async(self) -> Document:
        try:
            return await asyncio.to_thread(self.take)
        finally:
            self._given_up = True

    def _cached(self, path: Path, kind: str) -> Document:
        """A text that is too long for a step is parsed each time."""
        parsed: list[Document] = []

        def parse() -> Document | None:
            parsed.append(self._parse(path, kind))
            return parsed[0] if len(json.dumps(asdict(parsed[0]))) < RESULT_LIMIT else None

        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        key = [READER_VERSION, content, kind, self.encoding, self.max_characters]
        stored: Document | None = self.ctx.step("parse", parse, key=key, cache=self.cache, returns=Document | None)
        return stored or (parsed[0] if parsed else self._parse(path, kind))

    def _parse(self, path: Path, kind: str) -> Document:
        with self.ctx.limit(self.limit) if self.limit else nullcontext():
            return reading.read(
                path, kind, encoding=self.encoding, max_characters=self.max_characters, check=self._check
            )

    def _check(self) -> None:
        raise_if_late()
        if self._given_up or self.ctx.cancelled:
            raise Interrupted


def _place_of(source: object) -> str:
    data = source.data if isinstance(source, Item) else source
    place = data.get("path") if isinstance(data, Mapping) else data
    if not isinstance(place, str | Path) or not place:
        raise PermanentError(f'an item must be a path or {{"path": ...}}, not {reprlib.repr(data)}')
    return str(place)
