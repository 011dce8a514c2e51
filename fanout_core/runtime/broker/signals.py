"""Dramatiq's middleware signals, sent only to the middleware that listens."""

from collections.abc import Callable, Sequence
from typing import Any

from dramatiq import Broker, Middleware
from dramatiq.middleware import MiddlewareError


class DirectSignals(Broker):
    """Behaves as Broker does. Looking up every hook by name for every message was a third of a no-op item's cost."""

    _hooked: list[Middleware] | None = None
    _hooks: dict[tuple[str, str, bool], list[Callable[..., object]]]
    idle_for_jobs: Sequence[Middleware] = ()  # These would do nothing with a job's message, so they are not sent one.

    def emit_before(self, signal: str, *args: Any, **kwargs: Any) -> None:
        for hook in self._hooks_for("before", signal, args):
            try:
                hook(self, *args, **kwargs)
            except MiddlewareError:
                raise
            except Exception:
                self.logger.critical("Unexpected failure in %r.", hook, exc_info=True)

    def emit_after(self, signal: str, *args: Any, **kwargs: Any) -> None:
        if signal == "process_message" and (error := getattr(args[0], "error", None)) is not None:
            # A job's actor has logged and graded its error, and does not raise it, or the Worker would log it again.
            args[0].stuff_exception(error)
            kwargs = {"exception": error}
        for hook in self._hooks_for("after", signal, args):
            try:
                hook(self, *args, **kwargs)
            except Exception:
                self.logger.critical("Unexpected failure in %r.", hook, exc_info=True)

    def _hooks_for(self, when: str, signal: str, args: tuple[Any, ...]) -> list[Callable[..., object]]:
        for_a_job = signal == "process_message" and getattr(args[0], "task_id", None) is not None
        hooks = self._hooks.get((when, signal, for_a_job)) if self._hooked == self.middleware else None
        return self._find_hooks(when, signal, for_a_job) if hooks is None else hooks

    def _find_hooks(self, when: str, signal: str, for_a_job: bool) -> list[Callable[..., object]]:
        if self._hooked != self.middleware:
            self._hooks, self._hooked = {}, list(self.middleware)
        known, name = self._hooks, f"{when}_{signal}"
        inherited = getattr(Middleware, name, False)
        listening = [each for each in self.middleware if not (for_a_job and each in self.idle_for_jobs)]
        found = [getattr(each, name) for each in listening if hasattr(each, name)]
        hooks = [hook for hook in found if getattr(hook, "__func__", None) is not inherited]
        hooks = known[when, signal, for_a_job] = hooks if when == "before" else hooks[::-1]
        return hooks
