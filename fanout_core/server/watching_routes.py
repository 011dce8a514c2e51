"""Looking into one task: its items, failures, history, results and events."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, suppress
from dataclasses import asdict
from typing import Annotated, Literal

from anyio import from_thread
from fastapi import APIRouter, Header, Query, Request
from sse_starlette import EventSourceResponse
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from fanout_core import files
from fanout_core.api.results import exporting
from fanout_core.api.watching.following import MAX_EVENT_ID, Follower
from fanout_core.model.encoding import check_key
from fanout_core.model.states import ItemState
from fanout_core.model.values import Event, ItemRecord
from fanout_core.server import editing_models, models
from fanout_core.server.answers import Json, problems
from fanout_core.server.services import FoundTask, Shared
from fanout_core.store.task import browsing, events

router = APIRouter(prefix="/tasks/{id}", tags=["tasks"], responses=problems(404))

# Asks a proxy neither to compress nor to hold back what is streamed.
_UNBUFFERED = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}
_ITEMS_BETWEEN_CHECKS = 1000  # A few milliseconds of reading.


@router.get("/items", response_model=models.ItemPage)
def list_items(
    shared: Shared,
    task: FoundTask,
    state: ItemState | None = None,
    q: Annotated[
        str | None, Query(max_length=200, description="Text in the key, data, result or error, in any case.")
    ] = None,
    error: Annotated[str | None, Query(max_length=300, description="A group's `error`, from /failures.")] = None,
    key: Annotated[str | None, Query(description="Only the item with this key.")] = None,
    to_check: Annotated[bool, Query(description="Only the items that have answers to check.")] = False,
    cursor: Annotated[str | None, Query(pattern="^[0-9]{1,9}$")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    brief: Annotated[bool, Query(description="Give `data` as the first 1,000 characters of its JSON.")] = False,
) -> Json:
    """Items in submission order. Each request does bounded work, so a page may be short or empty and not the last."""
    wanted = browsing.ItemFilter(state, error, q or None, key and check_key(key), to_check)
    after = int(cursor) if cursor else -1
    records, resume = browsing.item_page(
        shared.app.backend.db, int(task.id), wanted, after=after, limit=limit, brief=brief
    )
    items = [record.as_dict() | {"position": record.position} for record in records]
    return Json({"items": items, "next_cursor": None if resume is None else str(resume)})


@router.get("/item", response_model=editing_models.ItemDetails)
def get_item(task: FoundTask, key: str) -> Json:
    """One item, with its failed runs and its stored steps."""
    return Json(task.item(key).as_dict())


@router.get("/failed-runs", response_model=editing_models.FailedRuns)
def list_failed_runs(task: FoundTask) -> Json:
    """The failed runs of its listing and its `on_finish`, with their tracebacks."""
    return Json({"runs": [run.as_dict() for run in task.failed_runs()]})


@router.get("/failures", response_model=models.Failures)
def group_failures(shared: Shared, task: FoundTask) -> Json:
    """Failed items grouped by their error, commonest first."""
    groups, counted = browsing.failures(shared.app.backend.db, int(task.id))
    return Json({"groups": [asdict(group) for group in groups], "counted": counted, "failed": task.status().failed})


@router.get("/history", response_model=models.History)
def get_history(shared: Shared, task: FoundTask) -> Json:
    """Its counters over time, in about 500 points at most. They fall where a retry reopened the task."""
    db, number = shared.app.backend.db, int(task.id)
    worked = browsing.working_seconds(db, [number]).get(number)
    due = browsing.last_due_in(db, number)
    return Json({"points": events.history(db, number), "working_seconds": worked, "last_due_in": due})


@router.get(
    "/results",
    response_class=Response,
    responses={200: {"description": "The file.", "content": {kind: {} for kind in files.MEDIA_TYPES.values()}}},
)
def download_results(
    request: Request,
    shared: Shared,
    task: FoundTask,
    format: Literal["jsonl", "csv", "xlsx"] = "jsonl",
    state: ItemState | None = None,
) -> Response:
    """Stream every item with its outcome so far. If the database goes away meanwhile, the transfer is broken off."""
    status = task.status()
    name = f"{status.job}-{task.id}{f'-{state}' if state else ''}.{format}"

    def records() -> Iterator[ItemRecord]:
        # A table sends nothing until all is read, so no failed send would tell that its client has given up.
        for number, record in enumerate(task.items(state), 1):
            if number % _ITEMS_BETWEEN_CHECKS == 0 and from_thread.run(request.is_disconnected):
                raise ClientDisconnect
            yield record

    file = files.stream_results(records, format, layout=exporting.layout_of(shared.app.backend, status, state))

    def chunks() -> Iterator[bytes]:
        with closing(file), suppress(ClientDisconnect):
            yield from file

    return StreamingResponse(
        chunks(),
        media_type=files.MEDIA_TYPES[format],
        headers={"Content-Disposition": f'attachment; filename="{name}"', "X-Accel-Buffering": "no"},
    )


@router.get(
    "/events",
    response_class=Response,
    responses={200: {"description": "Server-sent events.", "content": {"text/event-stream": {}}}},
)
async def stream_events(
    shared: Shared,
    task: FoundTask,
    after: Annotated[int | None, Query(ge=0, le=MAX_EVENT_ID, description="Like Last-Event-ID, which wins.")] = None,
    last_event_id: Annotated[int | None, Header(ge=0, le=MAX_EVENT_ID)] = None,
) -> Response:
    """`progress` first, then `log` and `progress`, `reset` if events were missed, and `done` after `on_finish`."""
    follower = Follower(after if last_event_id is None else last_event_id)

    async def chunks() -> AsyncIterator[bytes]:
        async with aclosing(shared.feeds.follow(int(task.id), follower)) as batches:
            async for batch in batches:
                yield "".join(map(_frame, batch)).encode()

    return EventSourceResponse(chunks(), headers=_UNBUFFERED, ping=shared.keepalive, sep="\n")


def _frame(event: Event) -> str:
    # JSON has no raw line feed, but some clients split lines wherever Python's splitlines does.
    data = event.json.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    return f"id: {event.id}\nevent: {'progress' if event.kind == 'state' else event.kind}\ndata: {data}\n\n"
