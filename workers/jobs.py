"""The bundled app: its queues, its limits and its jobs. asking.py makes the paid calls; the rest is plain functions."""

import asyncio
import hashlib
import time
from collections.abc import Iterator
from typing import Any

from fanout_core import Context, Fanout, Item, Params, PermanentError, Task
from fanout_core.documents import SUFFIXES, list_folder

from . import workbook
from .asking import Asker
from .params import DocumentParams, Questions, SyntheticParams
from .parts import split
from .results import Reading, build_result
from .settings import CACHE_SECONDS, Settings, provider_options, read_settings
from .texts import MAX_TEXT_BYTES, Text

# Bytes of a part's text as JSON.
PART_BYTES = 60_000
# Of the files that are not documents.
MAX_NAMED = 1000

app = Fanout()
# With no `per_process`, one process cannot take all the items, and so parsing spreads over the others.
app.queue("extract", concurrency=10)
app.queue("synthetic", concurrency=100)
app.limit("parser", concurrency=2)
llm = app.provider("llm", concurrency=5, **provider_options())


# OCR takes seconds for each page of a book. The reader and the LLM's calls have bounds of their own.
@app.job("extract_documents", queue="extract", params=DocumentParams, files=SUFFIXES, timeout=6 * 3600)
async def extract_documents(item: Item, ctx: Context) -> dict[str, Any]:
    """Read PDF, Word, HTML and text files and scans, and have a language model find the fields that you name."""
    settings, params = read_settings(), ctx.params
    if params.fields:
        settings.require_llm()
    read = await ctx.aread_document(
        item, encoding=params.encoding, max_characters=MAX_TEXT_BYTES, cache=CACHE_SECONDS, limit="parser"
    )
    document = await asyncio.to_thread(Text.of, read)
    if not (params.fields and document.text):
        readings = []
    elif len(document.text) <= settings.llm_max_characters:
        readings = await Asker(ctx, llm, settings).read(document.text)
    else:
        readings = await read_in_parts(document.text, ctx, settings)
    return await asyncio.to_thread(build_result, document, readings, params)


async def read_in_parts(text: str, ctx: Context, settings: Settings) -> list[Reading]:
    """Make a subtask with an item for each part. Until it has closed, this document holds no place on the queue."""
    questions = Questions(fields=ctx.params.fields, quotations=ctx.params.quotations)
    parts = (
        Item(key=str(number), data={"text": part, "start": start})
        for number, (start, part) in enumerate(split(text, settings.llm_max_characters, PART_BYTES), 1)
    )
    # A subtask is made once for each name. If the file changes before a retry, it needs a new one.
    name = f"parts {hashlib.sha256(ascii(text).encode()).hexdigest()[:16]}"
    subtask = await ctx.amap(name, extract_part, parts, params=questions)
    readings = []
    for part in await asyncio.to_thread(lambda: list(subtask.items())):
        if part.state != "succeeded":
            raise PermanentError(f"part {part.key} was not read: {part.error or part.state}")
        readings += [Reading(**reading) for reading in part.result]
    return readings


@app.job("extract_part", queue="extract", params=Questions)
async def extract_part(item: Item, ctx: Context) -> list[Reading]:
    """Ask about one part of a long document. extract_documents submits this job by itself."""
    match item.data:
        case {"text": str(text), "start": int(start)}:
            return await Asker(ctx, llm, read_settings()).read(text, start)
    raise PermanentError("this is not a part of a document: submit extract_documents instead")


@extract_documents.items
def list_documents(params: DocumentParams) -> Iterator[Item]:
    """One item for each document under the param `folder`. A missing setting fails the task here, once."""
    settings = read_settings()
    if params.folder is None:
        raise PermanentError("give the param folder, upload files, or give items that each have a path")
    if params.fields:
        settings.require_llm()
    found, other = False, None
    for key, place, is_document in list_folder(params.folder, remote=params.remote):
        if is_document:
            found = True
            yield Item(key=key, data={"path": str(place)})
        else:
            other = other or key
    # An empty folder is no mistake in a script that runs every night.
    if not found and (other or params.remote):
        held = f"only files such as {other}" if other else "no files"
        raise PermanentError(f"{params.folder} holds {held}; documents end in one of {', '.join(SUFFIXES)}")


extract_documents.workbook(workbook.rows)


@extract_documents.unavailable
def lacking_an_llm() -> dict[str, str]:
    """The page says this before it uploads anything."""
    try:
        read_settings().require_llm()
    except PermanentError as error:
        return {"fields": str(error)}
    return {}


@extract_documents.on_finish
def name_other_files(task: Task, ctx: Context) -> dict[str, Any] | None:
    """The task's result: the files in its folder that are of no kind that it reads."""
    if ctx.params.folder is None:
        return None
    try:
        files = list_folder(ctx.params.folder, remote=ctx.remote)
        others = [key for key, _, is_document in files if not is_document]
    except PermanentError:  # The folder is gone, or the listing has already said what is wrong with it.
        return None
    return {"files_not_read": len(others), "names": others[:MAX_NAMED]} if others else None


@app.job("synthetic", queue="synthetic")
def synthetic(item: Item, ctx: Context) -> dict[str, Any]:
    """Sleep, then succeed or fail: for smoke and load tests."""
    params = SyntheticParams.read(ctx.params)
    if params.seconds:
        time.sleep(params.seconds)
    if params.fails(item.key):
        raise PermanentError(f"failed on purpose (fail_rate is {params.fail_rate:g})")
    return {"data": item.data}


@synthetic.items
def count_items(given: Params) -> Iterator[Item]:
    """The numbers from 0 up to the param `count`."""
    for number in range(SyntheticParams.read(given).count):
        yield Item(key=str(number), data=number)
