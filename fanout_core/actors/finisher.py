"""The fan-in: run a closed task's `on_finish`, whose value becomes the task's result."""

from fanout_core.actors.run import Run
from fanout_core.api.context import encode_result
from fanout_core.api.task import Task
from fanout_core.vocabulary.errors import Misuse, PauseTask
from fanout_core.vocabulary.states import Verdict


def finish(run: Run) -> None:
    result = None
    if run.job.finisher is not None:
        try:
            result = run.call(run.job.finisher, Task(run.app.backend, run.task.id))
        except PauseTask as error:
            raise Misuse(f"on_finish cannot pause a closed task: {error}") from None
    run.claim.conclude(Verdict.SUCCEEDED, encode_result(result, "the result"))
