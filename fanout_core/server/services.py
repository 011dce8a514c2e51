"""What the routes share."""

from dataclasses import dataclass, field
from typing import Annotated

from anyio import CapacityLimiter
from fastapi import Depends, Path, Request
from prometheus_client import CollectorRegistry

from fanout_core.api import Fanout, Task
from fanout_core.api.watching.feeds import Feeds
from fanout_core.server.access import Access


@dataclass(frozen=True)
class Services:
    """`keepalive` is the seconds between comments on an event stream."""

    app: Fanout
    access: Access
    feeds: Feeds
    metrics: CollectorRegistry
    keepalive: float
    # Files are received on threads apart from the other routes'. For an object store, each holds up to 16 MB.
    upload_threads: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(8))
    # Each has a parser's process, of up to 700 MiB, and perhaps a copy of the file.
    document_threads: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(2))


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Shared = Annotated[Services, Depends(_services)]


def _task(shared: Shared, id: Annotated[str, Path(description="The task's id.")]) -> Task:
    return shared.app.task(id)


FoundTask = Annotated[Task, Depends(_task)]
