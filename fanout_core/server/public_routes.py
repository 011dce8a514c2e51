"""What needs no token: the page, signing in and out, health and metrics."""

import time
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import FileResponse, PlainTextResponse

from fanout_core.model.errors import DatabaseUnavailable
from fanout_core.server import models
from fanout_core.server.access import SESSION_SECONDS, Access, Token, own_cookie
from fanout_core.server.answers import problems
from fanout_core.server.services import Shared
from fanout_core.store.connection.database import Impatient
from fanout_core.store.migration import schema

STATIC = Path(__file__).with_name("static")
_READY_WITHIN = 2.0  # Seconds.

router = APIRouter(tags=["public"])


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return FileResponse(STATIC / "index.html")


@router.get("/session")
async def get_session(shared: Shared, request: Request) -> models.Session:
    """Whether this server has a token, and whether the request may use the API."""
    return _session(shared.access, await shared.access.token_of(request))


@router.post("/session", responses=problems(400, 401, 413, 422))
async def sign_in(shared: Shared, given: models.SignIn, request: Request, response: Response) -> models.Session:
    """Trade either token for a cookie that lasts 12 hours."""
    token = await shared.access.token_for(request, given.token.strip().encode(errors="replace"))
    if shared.access.token_required:
        if token is None:
            raise HTTPException(401, "that is not the API token")
        # Behind a proxy that ends TLS, only the browser's Origin tells.
        secure = request.headers.get("origin", request.scope["scheme"]).startswith("https")
        session = token.session(int(time.time()) + SESSION_SECONDS)
        # With no path, it is for the prefix that a proxy serves this page under.
        response.set_cookie(
            own_cookie(request), session, SESSION_SECONDS, path=None, httponly=True, samesite="strict", secure=secure
        )
    return _session(shared.access, token)


@router.delete("/session")
async def sign_out(shared: Shared, request: Request, response: Response) -> models.Session:
    """Have the browser forget its cookie."""
    response.set_cookie(own_cookie(request), max_age=0, path=None, httponly=True, samesite="strict")
    return _session(shared.access, None)


@router.get("/healthz")
async def healthz() -> models.Health:
    """The server is alive. It never asks the database."""
    return models.Health()


@router.get("/readyz", responses=problems(503))
def readyz(shared: Shared) -> models.Health:
    """The database answers, with a schema that this server can use."""
    try:
        schema.check(Impatient(shared.app.backend.unchecked, _READY_WITHIN))
    except DatabaseUnavailable:
        raise DatabaseUnavailable("the database is away") from None  # Its address and user are not for the public.
    return models.Health()


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(shared: Shared) -> Response:
    """The whole cluster's figures, for Prometheus."""
    return Response(generate_latest(shared.metrics), media_type=CONTENT_TYPE_LATEST)


def _session(access: Access, token: Token | None) -> models.Session:
    return models.Session(
        token_required=access.token_required,
        signed_in=token is not None or not access.token_required,
        read_only=token is not None and token.read_only,
    )
