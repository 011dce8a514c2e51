"""A task's workbook, as its job lays it out."""

from fanout_core.api.backend import Backend
from fanout_core.files.sheets import Export, Layout
from fanout_core.model.values import TaskStatus
from fanout_core.store.task import uploads


def layout_of(backend: Backend, status: TaskStatus, state: str | None) -> Layout | None:
    """None unless this app has the job, and the job a `workbook` function."""
    if (workbook := backend.catalog.workbooks.get(status.job)) is None:
        return None
    return lambda items: workbook(Export(status, items, state, uploads.skipped(backend.db, int(status.id))))
