"""The child: run the handler on one claimed item, with no transaction open."""

from fanout_core.model.encoding import encode_result
from fanout_core.runtime.actors.item_data import item_of, item_of_async
from fanout_core.runtime.run.run import Run


def process(run: Run) -> str:
    result = run.call(run.job.handler, item_of(run, run.claim), run.job.context(run))
    return encode_result(result, "the result")


async def process_async(run: Run) -> str:
    result = await run.job.handler(await item_of_async(run, run.claim), run.job.context(run))
    return encode_result(result, "the result")
