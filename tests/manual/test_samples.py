"""Every page's Python samples run, in order, as the cells of one notebook on a real database.

A sample that starts with a file's name is saved and imported. One that waits for a task gets a worker. A `text` block
after a sample is what it must print. A job that its page never runs must succeed on one item.
"""

import ast
import asyncio
import importlib
import inspect
import re
import sys
from contextlib import nullcontext

import pytest
from sqlalchemy import NullPool, make_url
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from fanout_core.api.script import notebook
from fanout_core.supervisor.inline import inline_worker
from tests.manual import stand_ins
from tests.manual.pages import PAGES, name_of, samples
from tests.support.llm import MockLLM
from tests.support.postgres import query

WAITS = re.compile(r"\.wait\(|\.join\(\"|\.events\(|follow=True")


@pytest.fixture
def names(app, url, tmp_path, monkeypatch):
    """The notebook's variables, in a folder with the stand-ins' files, and with OpenAI's client on a local mock."""
    for name, text in stand_ins.FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    query(url, stand_ins.TABLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(notebook, "is_a_cell_running", lambda: True)
    engine = create_async_engine(make_url(url).set(drivername="postgresql+asyncpg"), poolclass=NullPool)
    with MockLLM(model="gpt-6-luna") as llm:
        for name, value in {"OPENAI_BASE_URL": llm.url, "OPENAI_API_KEY": llm.key, "FANOUT_DATABASE_URL": url}.items():
            monkeypatch.setenv(name, value)
        yield vars(stand_ins) | {"__name__": "sample", "app": app, "sessions": async_sessionmaker(engine)}
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def run(sample, names, folder, loop):
    if sample.file:
        (folder / sample.file).write_text(sample.code)
        importlib.invalidate_caches()
        names |= vars(importlib.import_module(sample.file.removesuffix(".py")))
        return
    code = compile(sample.code, "sample", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(awaiting := eval(code, names)):
        loop.run(awaiting)


def cells(page):
    """tests/sharing/test_testing.py gives the samples that are tests to pytest."""
    return [sample for sample in samples(page) if not (sample.file or "").startswith("test_")]


@pytest.mark.parametrize("page", [page for page in PAGES if cells(page)], ids=name_of)
def test_the_samples_run(page, names, tmp_path, capsys, request):
    with asyncio.Runner() as loop:
        for sample in cells(page):
            with inline_worker(names["app"]) if WAITS.search(sample.code) else nullcontext():
                run(sample, names, tmp_path, loop)
            request.addfinalizer(names["app"].close)
            printed = capsys.readouterr().out
            assert sample.prints in (None, printed), f"{sample.code}\nprinted:\n{printed}"

    app = names["app"]
    for job in [job for job in app.jobs.values() if not list(app.tasks(job=job.name, state="completed"))]:
        item = stand_ins.FILE_ITEM if app.catalog.jobs[job.name].files else stand_ins.ITEM
        with inline_worker(app):
            task = job.submit([item], params=stand_ins.PARAMS)
            status = task.wait(30)
        assert (status.succeeded, status.finish_error) == (1, None), (job, list(task.items()))
