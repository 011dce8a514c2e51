"""A job's code and rules, as its runs use them. The Task and the Context come from `api`, and only pass through."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from fanout_core.model.catalog import Catalog
from fanout_core.runtime.policy import Policy


class Tasks(Protocol):
    """A job's way to tasks: through the database in a worker, and with none in `fanout_core.testing`."""

    def get(self, number: int) -> Any: ...

    def submit(
        self, run: Any, step: str, job: object, items: Iterable[Any] | None, params: object, earlier: int | None
    ) -> int:
        """Make the subtask, and store its id as that step."""

    def predates_retry(self, run: Any, subtask: int) -> bool:
        """Whether its item has been retried or redone since it last opened, and so may want other parts by now."""

    def ended(self, run: Any, subtask: int) -> Any:
        """The subtask, once it has closed and its `on_finish` has ended, and None until then."""


@dataclass
class Definition:
    """`handler` takes an Item and a Context, and `finisher` a closed Task and a Context."""

    name: str
    queue: str
    catalog: Catalog
    handler: Callable[..., Any]
    policy: Policy
    manager_policy: Policy
    permanent: tuple[type[BaseException], ...]
    tasks: Tasks
    context: Callable[[Any], Any]  # Makes a run's Context.
    lister: Callable[[Any], Any] | None = None
    finisher: Callable[[Any, Any], Any] | None = None
    on_pause: Callable[[Any, Any], Any] | None = None
    on_item: Callable[..., Any] | None = None
    batch: int | None = None
    patient: bool = True  # Its providers' calls wait out 429s and outages. In a test with no database they do not.
