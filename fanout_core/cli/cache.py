"""`fanout cache`."""

from typing import Annotated

import typer

from fanout_core.api import operating
from fanout_core.cli import display, options
from fanout_core.model.settings import DEFAULT_APP
from fanout_core.model.words import counted

cache = typer.Typer(help="Manage the steps that tasks reuse.", no_args_is_help=True)


@cache.command()
def clear(
    job: Annotated[str | None, typer.Option(help="Only this job's.")] = None,
    step: Annotated[str | None, typer.Option(metavar="NAME", help="Only the steps with this name.")] = None,
    app_spec: options.AppSpec = DEFAULT_APP,
) -> None:
    """Forget cached steps, so that later tasks pay for them again."""
    with options.open_app(app_spec) as app:
        cleared = operating.clear_cache(app, job, step)
    display.show(f"Cleared {counted(cleared, 'cached step')}.")
