"""The libraries of the `documents` extra load on first use, so the app imports quickly, and without them."""

from collections.abc import Iterator
from contextlib import contextmanager

from fanout_core import PermanentError


@contextmanager
def documents_extra() -> Iterator[None]:
    """Wrap an import of one of those libraries: its absence becomes a PermanentError that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise PermanentError(f"{error.name} is not installed: pip install 'fanout-core[documents]'") from None
