"""A job's code and rules, as its runs use them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fanout_core.model.catalog import Catalog
from fanout_core.runtime.policy import Policy

if TYPE_CHECKING:
    from fanout_core.runtime.run.parking import Tasks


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
    tasks: "Tasks"
    lister: Callable[[Any], Any] | None = None
    finisher: Callable[[Any, Any], Any] | None = None
    on_pause: Callable[[Any, Any], Any] | None = None
    on_item: Callable[..., Any] | None = None
    batch: int | None = None
    patient: bool = True  # Its providers' calls wait out 429s and outages. In a test with no database they do not.
