"""The record of a task's calls through providers."""

import base64
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field, TypeAdapter
from starlette.responses import Response, StreamingResponse

from fanout_core import files
from fanout_core.api.results import calls
from fanout_core.api.submission import editing
from fanout_core.model import messages
from fanout_core.model.encoding import dumps
from fanout_core.model.errors import InvalidInput
from fanout_core.server import models
from fanout_core.server.answers import Json, problems
from fanout_core.server.services import FoundTask, Shared
from fanout_core.store.run.calls import Cursor

router = APIRouter(prefix="/tasks/{id}/calls", tags=["tasks"], responses=problems(404))

Key = Annotated[str | None, Query(description="Only the calls of the item with this key, and of its subtasks.")]
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_PLACE: TypeAdapter[tuple[tuple[int, ...], tuple[int, str, str]]] = TypeAdapter(
    tuple[
        tuple[Annotated[int, Field(gt=0, lt=2**63)], ...],
        tuple[Annotated[int, Field(ge=-(2**31), lt=2**31)], _Text, _Text],
    ]
)


class Message(BaseModel):
    role: str
    text: str


class Call(BaseModel):
    provider: str
    model: str | None
    request: Any = Field(description="Its JSON body. Null if it is not on record, or `bodies` left it out.")
    response: Any = Field(description="The same for the answer. A stream's is the list of its events.")
    asked: list[Message] = Field([], description="With `bodies=text`, the messages of the request.")
    answered: list[Message] = Field([], description="With `bodies=text`, those of the answer.")
    tokens: int | None
    usd: str | None = Field(description="Null if the price is unknown.")
    seconds: float
    at: datetime
    request_id: str | None
    reused: bool
    discarded: bool
    url: str
    status: int
    task_id: str
    key: str | None
    bytes: int = Field(description="The stored size of its two bodies.")
    cursor: str = Field(description="A page that is read from here begins with this call.")


class CallPage(BaseModel):
    calls: list[Call]
    next_cursor: models.Cursor


@router.get("", response_model=CallPage)
def list_calls(
    shared: Shared,
    task: FoundTask,
    key: Key = None,
    cursor: Annotated[str | None, Query(max_length=2000)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    bodies: Annotated[
        Literal["json", "text", "none"], Query(description="`text` gives an LLM's messages in place of its JSON.")
    ] = "json",
) -> Json:
    """Calls item by item, and then the subtasks'. A page ends after 4 MiB, and may be empty and not the last."""
    backend, number, start = shared.app.backend, int(task.id), _place(cursor) if cursor else calls.Place()
    position = None if key is None else editing.position_of(backend, number, key)
    found, rest = calls.page(backend, number, position, start, limit, bodies=bodies != "none")
    return Json({"calls": [_described(each, bodies) for each in found], "next_cursor": rest and _cursor(rest)})


@router.get(
    "/export",
    response_class=Response,
    responses={200: {"description": "The file.", "content": {files.MEDIA_TYPES["jsonl"]: {}}}},
)
def download_calls(task: FoundTask, key: Key = None) -> Response:
    """Stream every call as JSON Lines. If the database goes away meanwhile, the transfer is broken off."""
    name = f"{task.status().job}-{task.id}-calls.jsonl"
    return StreamingResponse(
        files.stream_lines(call.as_dict() for call in task.calls(key)),
        media_type=files.MEDIA_TYPES["jsonl"],
        headers={"Content-Disposition": f'attachment; filename="{name}"', "X-Accel-Buffering": "no"},
    )


def _described(found: calls.Found, bodies: str) -> dict[str, Any]:
    call = found.call.as_dict() | {"bytes": found.size, "cursor": _cursor(found.place)}
    if bodies == "text":
        for name, body, read in (("asked", "request", messages.asked), ("answered", "response", messages.answered)):
            call[name] = [message._asdict() for message in read(call[body])]
            call[body] = None if call[name] else call[body]
    return call


def _cursor(place: calls.Place) -> str:
    return base64.urlsafe_b64encode(dumps([list(place.subtasks), list(place.cursor)]).encode()).decode()


def _place(cursor: str) -> calls.Place:
    try:
        subtasks, within = _PLACE.validate_json(base64.urlsafe_b64decode(cursor))
    except ValueError:
        raise InvalidInput("cursor must be one that an earlier page gave", "cursor") from None
    return calls.Place(subtasks, Cursor(*within))
