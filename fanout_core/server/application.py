"""Putting the routes together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Depends, FastAPI
from fastapi.security import APIKeyCookie, HTTPBearer
from prometheus_client import CollectorRegistry
from starlette.staticfiles import StaticFiles

from fanout_core.api import Fanout
from fanout_core.api.watching.feeds import Feeds
from fanout_core.model.version import VERSION
from fanout_core.server import (
    call_routes,
    checking_routes,
    cluster_routes,
    document_routes,
    editing_routes,
    form_routes,
    public_routes,
    task_routes,
    upload_routes,
    watching_routes,
)
from fanout_core.server.access import COOKIE, Access
from fanout_core.server.answers import answer_errors, problems
from fanout_core.server.guard import Guard
from fanout_core.server.services import Services
from fanout_core.telemetry.cluster import ClusterCollector

_POOL_SIZE = 8


def create_api(app: Fanout, token: str | None, keepalive: float, read_token: str | None = None) -> FastAPI:
    """The ASGI application. `keepalive` is the seconds between comments on an event stream."""
    app.backend.unchecked.resize(_POOL_SIZE)
    collector = ClusterCollector(app.backend.unchecked)
    feeds = Feeds(app.backend.unchecked, app.backend.listener)
    services = Services(app, Access(token, read_token), feeds, CollectorRegistry(), keepalive)
    services.metrics.register(collector)

    @asynccontextmanager
    async def lifespan(_api: FastAPI) -> AsyncIterator[None]:
        yield
        services.feeds.close()
        collector.close()

    api = FastAPI(
        title="Fanout",
        summary="Submit tasks, watch them and collect their results.",
        version=VERSION,
        docs_url=None,  # FastAPI's two viewers load their scripts from other sites.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        responses=problems(403),
        lifespan=lifespan,
    )
    api.state.services = services
    api.add_middleware(Guard, access=services.access)
    answer_errors(api)
    # These only describe the schemes. The guard enforces them, so that no body is read first and no route is missed.
    schemes = [Depends(HTTPBearer(auto_error=False)), Depends(APIKeyCookie(name=COOKIE, auto_error=False))]
    for routes in (
        task_routes,
        editing_routes,
        form_routes,
        watching_routes,
        call_routes,
        checking_routes,
        document_routes,
        upload_routes,
        cluster_routes,
    ):
        api.include_router(routes.router, dependencies=schemes if token else [], responses=problems(401, 422, 503))
    api.include_router(public_routes.router)
    api.mount("/static", StaticFiles(directory=public_routes.STATIC, check_dir=False))
    return api
