"""A FastAPI app that summarises documents, and keeps the summaries in a table of its own.

Set FANOUT_DATABASE_URL and OPENAI_API_KEY, and run these in this folder:

    pip install fastapi uvicorn sse-starlette openai asyncpg "sqlalchemy[asyncio]"
    uvicorn web_app:api
    fanout worker --app web_app:app
"""

import os
from contextlib import asynccontextmanager

import sqlalchemy as sa
from fastapi import FastAPI, HTTPException
from openai import AsyncOpenAI
from pydantic import BaseModel
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sse_starlette import EventSourceResponse

from fanout_core import Fanout, InvalidInput, Item, NotFound

engine = create_async_engine(sa.make_url(os.environ["FANOUT_DATABASE_URL"]).set(drivername="postgresql+asyncpg"))
sessions = async_sessionmaker(engine)
tables = sa.MetaData()
reports = sa.Table(
    "report",
    tables,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("task_id", sa.Text, nullable=False),
)
summaries = sa.Table(
    "summary",
    tables,
    sa.Column("task_id", sa.Text, primary_key=True),
    sa.Column("document", sa.Text, primary_key=True),
    sa.Column("text", sa.Text),
    sa.Column("error", sa.Text),
)

app = Fanout()
app.queue("summaries", concurrency=200, per_process=100)
llm = AsyncOpenAI(http_client=app.provider("llm", rate="500/minute").async_client())


@app.job("summarise", queue="summaries")
async def summarise(item, ctx):
    messages = [{"role": "system", "content": "Summarise this in a sentence."}, {"role": "user", "content": item.data}]
    reply = await llm.chat.completions.create(model=os.environ.get("MODEL", "gpt-6-luna"), messages=messages)
    return reply.choices[0].message.content


@summarise.on_item
def save(record, connection):
    # An item that is redone has a second outcome, which replaces its first.
    outcome = {"text": record.result, "error": record.error}
    row = insert(summaries).values(task_id=record.task_id, document=record.key, **outcome)
    connection.execute(row.on_conflict_do_update(index_elements=["task_id", "document"], set_=outcome))


@asynccontextmanager
async def lifespan(api):
    await app.aio.migrate()
    async with engine.begin() as connection:
        await connection.run_sync(tables.create_all)
    yield
    await app.aio.close()
    await engine.dispose()


api = FastAPI(lifespan=lifespan)


class NewReport(BaseModel):
    name: str
    documents: dict[str, str]


@api.post("/reports", status_code=201)
async def create_report(report: NewReport):
    """The report and its task are stored together, or not at all."""
    items = [Item(name, text) for name, text in report.documents.items()]
    try:
        async with sessions.begin() as session:
            task = await summarise.aio.submit(items, connection=session)
            await session.execute(reports.insert().values(name=report.name, task_id=task.id))
    except InvalidInput as error:
        raise HTTPException(422, str(error)) from None
    except sa.exc.IntegrityError:
        raise HTTPException(409, "a report has that name already") from None
    return {"name": report.name}


async def task_id_of(name):
    async with sessions() as session:
        task_id = await session.scalar(sa.select(reports.c.task_id).where(reports.c.name == name))
    if task_id is None:
        raise HTTPException(404, "no report has that name")
    return task_id


@api.get("/reports/{name}/progress")
async def stream_progress(name: str):
    try:
        task = await app.aio.task(await task_id_of(name))
    except NotFound:
        raise HTTPException(410, "its progress is no longer kept") from None
    return EventSourceResponse({"event": event.kind, "data": event.json} async for event in task.events())


@api.get("/reports/{name}")
async def read_report(name: str):
    wanted = summaries.c.task_id == await task_id_of(name)
    async with sessions() as session:
        rows = await session.execute(sa.select(summaries).where(wanted).order_by(summaries.c.document))
    return {row.document: {"text": row.text, "error": row.error} for row in rows}
