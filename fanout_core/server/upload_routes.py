"""Sending the files that a job takes as its items."""

from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Literal
from uuid import UUID

import anyio
from fastapi import APIRouter, HTTPException, Path, Request, Response
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from fanout_core.api.submission import uploading
from fanout_core.model.parsing import MAX_INTEGER
from fanout_core.model.settings import MOST_UPLOAD_FILES
from fanout_core.server import models
from fanout_core.server.answers import problems
from fanout_core.server.services import FoundTask, Shared
from fanout_core.store.connection.database import Database
from fanout_core.store.task import uploads

_LONGEST_SILENCE = 60  # Seconds. A sender that has stalled must not keep its thread from the others.
_RAW_BODY = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}

router = APIRouter(tags=["uploads"])


class UploadLimits(BaseModel):
    enabled: bool = Field(description="False until FANOUT_UPLOADS is set.")
    max_files: int
    max_file_bytes: int
    max_bytes: int


class ListedFile(BaseModel):
    model_config = models.EXACT

    name: str = Field(description="Relative, with `/` between folders.", examples=["papers/one.pdf"])
    size: int = Field(ge=0, le=2**53, description="In bytes.")


class NewUpload(BaseModel):
    model_config = models.EXACT

    job: models.Name
    files: list[ListedFile] = Field(fail_fast=True, max_length=MOST_UPLOAD_FILES)


class MissingFile(BaseModel):
    number: int = Field(description="Its position in the list that began the upload, from 0.")
    name: str
    size: int


class SkippedFile(BaseModel):
    name: str
    reason: Literal["kind", "hidden"]


class UploadStatus(BaseModel):
    id: str
    job: str
    files: int = Field(description="How many the job takes.")
    bytes: int
    missing: list[MissingFile]
    skipped: list[SkippedFile]


class TaskUploads(BaseModel):
    uploads: list[UploadStatus]


@router.get("/uploads")
def get_upload_limits(shared: Shared) -> UploadLimits:
    """Whether this server takes uploads, and how large one may be."""
    settings = shared.app.backend.settings
    return UploadLimits(
        enabled=uploading.enabled(shared.app.backend),
        max_files=settings.upload_max_files,
        max_file_bytes=settings.upload_max_file_size,
        max_bytes=settings.upload_max_size,
    )


@router.post("/uploads", status_code=201, responses=problems(400, 409, 413))
def begin_upload(shared: Shared, new: NewUpload) -> UploadStatus:
    """List the files to send. The answer says which of them the job takes."""
    upload = uploading.begin(shared.app.backend, new.job, ((file.name, file.size) for file in new.files))
    return _described(shared.app.backend.db, upload)


@router.get("/uploads/{upload}", responses=problems(404))
def get_upload(shared: Shared, upload: UUID) -> UploadStatus:
    """What is still missing."""
    db = shared.app.backend.db
    return _described(db, uploads.find(db, str(upload)))


@router.put(
    "/uploads/{upload}/files/{number}",
    status_code=204,
    responses=problems(400, 404),
    openapi_extra={"requestBody": _RAW_BODY},
)
async def send_file(
    shared: Shared, upload: UUID, number: Annotated[int, Path(ge=0, le=MAX_INTEGER)], request: Request
) -> Response:
    """Send one file as the body. It is safe to send it again."""

    def receive() -> None:
        uploading.receive(shared.app.backend.db, str(upload), number, _chunks(request.stream()))

    await anyio.to_thread.run_sync(receive, limiter=shared.upload_threads)
    return Response(status_code=204)


@router.get("/tasks/{id}/uploads", responses=problems(404))
def list_task_uploads(shared: Shared, task: FoundTask) -> TaskUploads:
    """The uploads that a task's items came from, with the files that were skipped."""
    db = shared.app.backend.db
    return TaskUploads(uploads=[_described(db, upload) for upload in uploads.of_task(db, int(task.id))])


def _chunks(body: AsyncIterator[bytes]) -> Iterator[bytes]:
    """Read a request's body from a thread."""

    async def read() -> bytes | None:
        try:
            with anyio.fail_after(_LONGEST_SILENCE):
                return await anext(body, None)
        except (ClientDisconnect, TimeoutError):
            raise HTTPException(400, "the file stopped arriving") from None

    while (chunk := anyio.from_thread.run(read)) is not None:
        yield chunk


def _described(db: Database, upload: uploads.Upload) -> UploadStatus:
    files = uploads.files(db, upload.id)
    sizes = [file.size for file in files if file.ending]
    return UploadStatus(
        id=upload.id,
        job=upload.job,
        files=len(sizes),
        bytes=sum(sizes),
        missing=[MissingFile(number=f.number, name=f.name, size=f.size) for f in files if f.state == "missing"],
        skipped=[SkippedFile(name=f.name, reason=f.state) for f in files if f.state in ("kind", "hidden")],
    )
