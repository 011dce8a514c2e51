"""The document behind an item. The browser gets text and pictures that were made here, and the file only to save."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any
from urllib.parse import quote

from anyio import to_thread
from fastapi import APIRouter, Query
from starlette.responses import Response, StreamingResponse

from fanout_core.api.results import checking, sources
from fanout_core.documents import viewing
from fanout_core.model.errors import Conflict, NotFound
from fanout_core.server.answers import Json, problems
from fanout_core.server.services import FoundTask, Shared

router = APIRouter(prefix="/tasks/{id}/document", tags=["tasks"], responses=problems(404, 409))

Key = Annotated[str, Query(description="The item's key.")]
PageNumber = Annotated[int, Query(ge=1, le=10**6)]
_CHUNK = 256 * 1024


@dataclass
class Document(viewing.View):
    note: str | None = None


def _gives(kind: str) -> dict[str, Any]:
    return {"response_class": Response, "responses": {200: {"description": "The file.", "content": {kind: {}}}}}


@router.get("", response_model=Document)
async def view_document(
    shared: Shared,
    task: FoundTask,
    key: Key,
    page: PageNumber = 1,
    find: Annotated[str, Query(max_length=viewing.LONGEST_PASSAGE, description="A passage to mark.")] = "",
    onward: Annotated[bool, Query(description="Go on to the next page that has the passage.")] = True,
    encoding: Annotated[str | None, Query(max_length=40, description="Of a text file that names none.")] = None,
) -> Response:
    """One page, with a passage marked. If the file cannot be shown, the result's `text` is, and `note` says why."""

    def look() -> Response:
        record = checking.record(shared.app.backend, int(task.id), key)
        try:
            with sources.opened(shared.app.backend, task.status(), record) as (path, kind):
                shown = viewing.view(path, kind, page, find, onward=onward, encoding=encoding)
            return Json(vars(shown) | {"note": None})
        except (NotFound, Conflict) as error:
            if not (isinstance(record.result, dict) and isinstance(text := record.result.get("text"), str)):
                raise
            return Json(vars(viewing.view_text(text, page, find, onward=onward)) | {"note": str(error)})

    return await to_thread.run_sync(look, limiter=shared.document_threads)


@router.get("/picture", **_gives("image/jpeg"))
async def draw_page(shared: Shared, task: FoundTask, key: Key, page: PageNumber = 1) -> Response:
    """A page of a PDF or a scan, as it looks."""

    def draw() -> bytes:
        record = checking.record(shared.app.backend, int(task.id), key)
        with sources.opened(shared.app.backend, task.status(), record) as (path, kind):
            return viewing.picture(path, kind, page)

    return Response(await to_thread.run_sync(draw, limiter=shared.document_threads), media_type="image/jpeg")


@router.get("/file", **_gives("application/octet-stream"))
def download_document(shared: Shared, task: FoundTask, key: Key) -> Response:
    """The file itself, as an attachment."""
    record = checking.record(shared.app.backend, int(task.id), key)
    with sources.opened(shared.app.backend, task.status(), record) as (path, kind):
        file = path.open("rb")  # It outlasts the name of a copy from an object store.

    def chunks() -> Iterator[bytes]:
        with file:
            yield from iter(partial(file.read, _CHUNK), b"")

    name = key.rpartition("/")[2]
    name = quote(name if name.lower().endswith(kind) else name + kind, safe="")
    size = os.fstat(file.fileno()).st_size
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}", "Content-Length": str(size)}
    return StreamingResponse(chunks(), media_type="application/octet-stream", headers=headers)
