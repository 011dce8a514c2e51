"""What every request passes before a route sees it, or any of its body is read."""

import re
import sys

import structlog
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fanout_core.server.access import Access
from fanout_core.server.answers import problem

# JSON is parsed in memory, where it takes up to 25 times its size. An upload goes to a temporary file.
BODY_LIMITS = {"/tasks": 8 * 1024 * 1024, "/tasks/upload": 256 * 1024 * 1024, "/uploads": 8 * 1024 * 1024}
BODY_LIMITS["/tasks/preview"] = BODY_LIMITS["/tasks/upload"]
_EDIT = re.compile(r"^/tasks/[^/]+/(?:add|redo|rerun|correct)\b")  # An edit may be as large as a submission.
_COMPARE = re.compile(r"/tasks/[^/]+/compare")
_FILE = re.compile(r"/uploads/[^/]+/files/[^/]+")  # Its route streams it, and stops at the size that was listed.
SMALL_BODY = 16 * 1024

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; form-action 'self'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}

log = structlog.get_logger(__name__)


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, path = Request(scope), scope["path"]
        limit = sys.maxsize if _FILE.fullmatch(path) else BODY_LIMITS.get(_kind(path), SMALL_BODY)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise HTTPException(413, _too_large(path, limit))
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("Cache-Control", "no-cache" if path.startswith("/static/") else "no-store")
                # Only the route's pattern is logged: a client may put anything in a URL, its token included.
                if request.method not in ("GET", "HEAD") and "route" in scope:
                    route, task_id = scope["route"].path, scope.get("path_params", {}).get("id", "")
                    subject = {"task_id": task_id} if message["status"] < 400 and task_id else {}
                    log.info("request", method=request.method, route=route, status=message["status"], **subject)
            await send(message)

        refusal = await self._access.refusal(request, path)
        if refusal is None and int(request.headers.get("content-length", 0)) > limit:
            refusal = 413, _too_large(path, limit)
        answer = self._app if refusal is None else problem(*refusal)
        await answer(scope, receive_within_limit, send_with_headers)


def _kind(path: str) -> str:
    return "/tasks/upload" if _COMPARE.fullmatch(path) else _EDIT.sub("/tasks", path)


def _too_large(path: str, limit: int) -> str:
    hint = f"; send more items as a file, to {path:.80}/upload" if path.endswith(("/tasks", "/add")) else ""
    return f"the body is over the limit of {limit:,} bytes{hint}"
