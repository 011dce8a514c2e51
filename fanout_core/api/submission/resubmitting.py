"""A submission whose key is known. The same work gives the first task, with any new options. Other work is refused."""

from collections.abc import Iterable

from fanout_core.api.submission.options import Options, check_first_params
from fanout_core.model import money
from fanout_core.model.catalog import Catalog
from fanout_core.model.errors import Conflict, ItemsIgnored, no_such_task
from fanout_core.model.parsing import check_economy
from fanout_core.store.connection.caller_transaction import CallerTransaction
from fanout_core.store.connection.database import Database
from fanout_core.store.run import orders
from fanout_core.store.task import editing
from fanout_core.store.task.tasks import ItemBatch, NewTask


def resubmit(
    db: Database | CallerTransaction,
    catalog: Catalog,
    task_id: int,
    new: NewTask,
    options: Options,
    items: Iterable[ItemBatch] | int | None,
) -> None:
    """`items` may be the id of a task that has them, or None if the job was to list them."""
    if (first := editing.submitted(db, task_id)) is None:
        raise no_such_task(str(task_id))
    check_first_params(new, task_id, first.params, catalog)
    taken = f"the key {new.key!r} belongs to task {task_id} of {new.job!r}, which"
    if not _has_items(db, task_id, first, items):
        raise ItemsIgnored(f"{taken} has other items; add these to that task, or use another key")
    if options.sample not in (None, first.sample):
        sample = "no sample" if first.sample is None else f"a sample of {first.sample}"
        raise Conflict(f"{taken} was submitted with {sample}; leave the sample out, or use another key")
    if options.refresh and set(options.refresh) != set(first.refresh or ()):
        raise Conflict(f"{taken} does not refresh those steps; use another key")
    budget = None if options.budget is None else money.as_text(money.check_amounts(options.budget, "budget"))
    editing.resubmit(db, task_id, new, budget)
    if options.economy and options.economy != first.economy:
        orders.set_economy(db, task_id, check_economy(options.economy))


def is_same_work(db: Database, catalog: Catalog, task_id: int, new: NewTask, items: Iterable[ItemBatch] | None) -> bool:
    """Whether a task has this job, these params and these items."""
    if (first := editing.submitted(db, task_id)) is None or first.job != new.job:
        return False
    try:
        check_first_params(new, task_id, first.params, catalog)
    except Conflict:
        return False
    return _has_items(db, task_id, first, items)


def _has_items(
    db: Database | CallerTransaction, task_id: int, first: editing.Submitted, items: Iterable[ItemBatch] | int | None
) -> bool:
    return first.lists is not False if items is None else editing.has_items(db, task_id, items)
