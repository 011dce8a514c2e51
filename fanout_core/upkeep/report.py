"""What one sweep did."""

from dataclasses import dataclass, field

from fanout_core.model.words import counted


@dataclass
class Report:
    """Most lists hold task ids, and the dicts give a reason for each. `Report()` is a sweep with nothing to do."""

    reclaimed_workers: int = 0
    reclaimed_claims: int = 0
    restored_messages: int = 0  # Also items that were woken because their subtask had ended.
    lost_items: int = 0
    # Every unfinished task is checked, and the newest 100 others up to a million items.
    recounted: list[str] = field(default_factory=list)
    cleared: list[str] = field(default_factory=list)
    closed: list[str] = field(default_factory=list)
    force_closed: dict[str, str] = field(default_factory=dict)  # Stuck tasks.
    abandoned_on_finish: dict[str, str] = field(default_factory=dict)  # Or a closed task's stuck on_item.
    deleted_tasks: int = 0
    deleted_messages: int = 0
    more_to_delete: bool = False
    problems: dict[str, str] = field(default_factory=dict)  # Tasks that stayed locked for 3 s or raised an error.
    expired_steps: int = 0
    deleted_uploads: int = 0
    upload_problems: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        """A sentence for each thing that was done, and none if nothing was."""
        totals = {
            "Reclaimed {} whose lease had lapsed.": (self.reclaimed_workers, "worker"),
            "Took back {} from workers that are gone.": (self.reclaimed_claims, "claim"),
            "Restored {}.": (self.restored_messages, "missing message"),
            "Marked {} as failed.": (self.lost_items, "deleted item"),
            "Deleted {}.": (self.deleted_tasks, "old task"),
            "Deleted {} of ordinary actors.": (self.deleted_messages, "old message"),
            "Dropped {} from the cache.": (self.expired_steps, "expired step"),
            "Deleted {} that no task uses.": (self.deleted_uploads, "upload"),
        }
        return [
            *(sentence.format(counted(*amount)) for sentence, amount in totals.items() if amount[0]),
            *(f"Task {task}: set its counters to what its rows say." for task in self.recounted),
            *(f"Task {task}: finished its pause or cancel." for task in self.cleared),
            *(f"Task {task}: closed, since all its items had ended." for task in self.closed),
            *(f"Task {task}: {why}. To run the rest: fanout retry {task}" for task, why in self.force_closed.items()),
            *(f"Task {task}: on_finish {why}." for task, why in self.abandoned_on_finish.items()),
            *(f"Could not delete an upload: {error}" for error in self.upload_problems),
            *(["More is left to delete, and the next sweep carries on."] if self.more_to_delete else []),
            *(f"Task {task}: could not be swept: {error}" for task, error in self.problems.items()),
        ]
