"""The hooks that get a whole task: `on_finish`, whose value becomes the task's result, and `on_pause`."""

from fanout_core.model.encoding import encode_result
from fanout_core.runtime.run.run import Run


def finish(run: Run) -> str:
    result = None
    if run.job.finisher is not None:
        result = run.call(run.job.finisher, run.job.tasks.get(run.task.id), run.job.context(run))
    return encode_result(result, "the result")


def tell_of_pause(run: Run) -> None:
    if run.job.on_pause is not None:
        run.call(run.job.on_pause, run.job.tasks.get(run.task.id), run.job.context(run))
