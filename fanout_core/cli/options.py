"""Arguments that several commands share, and what is made of them."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any

import typer

from fanout_core import files
from fanout_core.api import Fanout
from fanout_core.api.submission.options import find_job
from fanout_core.cli import display
from fanout_core.files import storage
from fanout_core.model import money, typed
from fanout_core.model.errors import InvalidInput
from fanout_core.model.parsing import check_economy, check_name
from fanout_core.model.paths import home_expanded
from fanout_core.model.settings import load_settings
from fanout_core.model.values import Item
from fanout_core.supervisor.loading import load_app_aside
from fanout_core.telemetry import logs

DEFAULT_PROCESSES = 2  # Not the number of CPUs: in a pod, that is the node's.
DEFAULT_THREADS = 8
_FILE = "Reading --items"


def place(path: str | None) -> str | None:
    return path if path is None or storage.is_url(path) else str(home_expanded(path))


AppSpec = Annotated[str, typer.Option("--app", envvar="FANOUT_APP", metavar="MODULE:NAME", help="The Fanout app.")]
TaskId = Annotated[str, typer.Argument(metavar="ID", help="The task's id.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Processes = Annotated[int, typer.Option(min=1, max=1024, help="Worker processes.")]
Threads = Annotated[
    int, typer.Option(min=1, max=1024, help="Items that each process runs at once, apart from any per_process.")
]
Out = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        callback=place,
        help="Write the results here: .jsonl, .csv or .xlsx. It may be a URL such as s3://bucket/results.csv.",
    ),
]
Params = Annotated[
    list[str] | None,
    typer.Option(
        "--param", metavar="K=V", help="K=V is text, or the type that the job declares, and K:=V is JSON. Repeatable."
    ),
]
Key = Annotated[str | None, typer.Option(help="Submitting the same work with this key again gives the first task.")]
Group = Annotated[str | None, typer.Option(help="A customer or a team. Groups take turns.")]
Priority = Annotated[int, typer.Option(help="A higher one goes first.")]
MaxFailed = Annotated[str | None, typer.Option(metavar="N|N%", help="Fail the task when more items than this fail.")]
Budget = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=AMOUNT", help="Pause before spending more, such as usd=50. Repeatable; none removes it."
    ),
]
Sample = Annotated[int | None, typer.Option(min=1, metavar="N", help="Run this many items, and then pause.")]
Economy = Annotated[
    bool | None, typer.Option("--economy/--no-economy", help="Wait for providers' batches, at half price.")
]
FullPriceAfter = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="With --economy: pay the full price for what is left by then.")
]
Refresh = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A provider to ask afresh, or a step to compute afresh. Repeatable."),
]
Items = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="CSV, TSV, JSON, JSON Lines, xlsx, references or lines; - for standard input."),
]
KeyColumn = Annotated[str | None, typer.Option(help="The column that holds each item's key.", rich_help_panel=_FILE)]
Encoding = Annotated[
    str | None, typer.Option(help="The file's encoding. The default is to detect it.", rich_help_panel=_FILE)
]
Format = Annotated[
    str | None,
    typer.Option(help=f"If the file's ending does not say: {', '.join(files.INPUT_FORMATS)}.", rich_help_panel=_FILE),
]
Sheet = Annotated[str | None, typer.Option(help="The sheet of a workbook.", rich_help_panel=_FILE)]
Rows = Annotated[
    str | None,
    typer.Option(metavar="LINES", help="A table's lines to read, header first, such as 3,5-.", rich_help_panel=_FILE),
]


@contextmanager
def open_app(spec: str, *, wait: bool = True, service: bool = False) -> Iterator[Fanout]:
    """The app, with logging set up. An embedded database that it joins is let go at the end.

    Its first connection waits for a database that is waking. A command that has its own way to wait turns that off.
    A `service` has no result, so the app may print to standard output.
    """
    load_settings()  # Or a bad one could pass for an error in the app.
    if not service:
        display.reserve_stdout()
    with closing(load_app_aside(spec)) as app:
        logs.configure(settings := load_settings())
        app.backend.unchecked.patience = settings.database_wait if wait else 0
        yield app


def parse_params(given: list[str] | None, hint: str = "--param") -> dict[str, Any]:
    params: dict[str, Any] = {}
    for pair in given or ():
        left, equals, value = pair.partition("=")
        name = left.removesuffix(":")
        if not (equals and name):
            raise typer.BadParameter(f"{pair!r} is neither K=V nor K:=JSON", param_hint=hint)
        if name in params:
            raise typer.BadParameter(f"{name!r} is given twice", param_hint=hint)
        try:
            params[name] = value if name == left else json.loads(value)
        except (ValueError, RecursionError) as error:
            raise typer.BadParameter(f"the value of {name!r} is not JSON: {error}", param_hint=hint) from None
    return params


def as_declared(app: Fanout, job: str, params: dict[str, Any]) -> dict[str, Any]:
    """Params with each text read as the type that the job declares for it."""
    if not params:
        return params
    return typed.from_text(params, find_job(app.backend.unchecked, app.catalog, check_name(job, "job")).params_schema)


def parse_economy(economy: bool | None, full_price_after: float | None) -> bool | float | None:
    if full_price_after is None:
        return economy
    if not economy:
        raise typer.BadParameter("it goes with --economy", param_hint="--full-price-after")
    return check_economy(full_price_after)


def parse_budget(given: list[str] | None) -> money.Amounts | None:
    if not given:
        return None
    budget: dict[str, str] = {}
    for pair in [] if given == ["none"] else given:
        name, equals, amount = pair.partition("=")
        if not equals or name in budget:
            fault = f"{name!r} is given twice" if equals else f"{pair!r} is not like usd=50"
            raise typer.BadParameter(fault, param_hint="--budget")
        budget[name] = amount
    try:
        return money.check_amounts(budget, "budget")
    except InvalidInput as error:
        raise typer.BadParameter(str(error), param_hint="--budget") from None


def read_items(
    source: str | None,
    key_column: str | None,
    encoding: str | None,
    format: str | None,
    sheet: str | None,
    rows: str | None,
) -> Iterator[Item] | None:
    if source is not None:
        return files.read_items(source, key_column=key_column, encoding=encoding, format=format, sheet=sheet, rows=rows)
    if key_column or encoding or format or sheet or rows:
        raise typer.BadParameter("--key-column, --encoding, --format, --sheet and --rows need --items")
    return None
