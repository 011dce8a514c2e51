"""What is different in a notebook, or at Python's prompt. IPython is used only if it is already running."""

import html
import inspect
import sys
from typing import Any

from fanout_core.model.values import TaskStatus


def is_a_cell_running() -> bool:
    """Whether the caller was reached from a cell or a prompt, and not from a module that is being imported."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # A function's.
        frame = frame.f_back
    return hasattr(sys, "ps1") and frame is not None and frame.f_globals.get("__name__") == "__main__"


def is_kernel() -> bool:
    """Whether this process is a Jupyter kernel."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class Bar:
    """A progress bar among a cell's outputs. It is plain HTML, so it needs no widgets."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown: dict[str, str] = {}

    def draw(self, status: TaskStatus, line: str) -> None:
        amounts = f' value="{status.settled}" max="{status.total}"' if status.total else ""
        forms = {
            "text/plain": f"{status.job}: {line}",
            "text/html": f"<b>{html.escape(status.job)}</b> <progress{amounts}></progress> {html.escape(line)}",
        }
        if self._handle is None:
            self._handle = sys.modules["IPython"].display.display(forms, raw=True, display_id=True)
        elif forms != self._shown:
            self._handle.update(forms, raw=True)
        self._shown = forms
