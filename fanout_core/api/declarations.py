"""The half of the app that declares queues, limits, providers, jobs and schedules."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel

from fanout_core.api.backend import Backend
from fanout_core.api.context import Context
from fanout_core.api.job import Job
from fanout_core.api.script import notebook
from fanout_core.api.submission import scheduling
from fanout_core.api.submission.options import Options
from fanout_core.api.submission.subtasks import AppTasks
from fanout_core.model import typed
from fanout_core.model.catalog import (
    DEFAULT_CAP,
    DEFAULT_PATIENCE,
    MAX_BATCH,
    MAX_PER_PROCESS,
    JobInfo,
    LimitConfiguration,
    QueueConfiguration,
)
from fanout_core.model.cron import Cron
from fanout_core.model.errors import InvalidInput
from fanout_core.model.parsing import MAX_INTEGER, Rate, check_burst, check_integer, check_name, check_seconds
from fanout_core.model.uploads import check_endings
from fanout_core.model.values import Item
from fanout_core.providers.economy import take_turn as economy_turn
from fanout_core.providers.provider import Provider, check_connection, check_fallback, check_prices, check_url
from fanout_core.runtime import actors
from fanout_core.runtime.policy import Policy
from fanout_core.runtime.run.definition import Definition

R = TypeVar("R")
Handler = Callable[[Item, Context], R] | Callable[[list[Item], Context], R]


class Declarations:
    """Declaring checks the arguments, and does not connect to the database."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.catalog = backend.catalog
        self.broker = backend.broker
        self.jobs: dict[str, Job[Any]] = {}
        self.providers: dict[str, Provider] = {}
        self.declared_schedules: dict[str, scheduling.Schedule] = {}

    def queue(
        self,
        name: str,
        concurrency: int | None = DEFAULT_CAP,
        *,
        per_process: int | None = None,
        per_group: int | None = None,
    ) -> None:
        """Declare a queue, and how many of its items may run at once across all pods. None means no cap.

        With `per_process`, each process runs that many of them, apart from its threads. Async handlers then take none.
        `per_group` caps each group's items across all pods.
        """
        configuration = QueueConfiguration(
            _check_bound(concurrency, "concurrency"),
            _check_bound(per_process, "per_process", MAX_PER_PROCESS),
            _check_bound(per_group, "per_group"),
        )
        _declare(self.catalog.queues, "queue", name, configuration)
        self.broker.declare_queue(name)

    def limit(
        self,
        name: str,
        concurrency: int | None = None,
        rate: str | None = None,
        *,
        burst: float = 0,
        per_group: bool = False,
        patience: float = DEFAULT_PATIENCE,
        pause_on: int | Iterable[int] = (),
    ) -> None:
        """Declare a limit for `ctx.limit`: calls at once, a rate such as "600/minute", or both, across all pods.

        With neither, it still finds the provider's pace, and holds calls back for `patience` seconds of an outage.
        Calls are evenly spaced, except that up to `burst` of unused rate may start at once.
        The HTTP statuses in `pause_on` pause the task. With `per_group`, each group has the limit to itself.
        """
        if not isinstance(per_group, bool):
            raise InvalidInput(f"a limit's per_group must be True or False, not {per_group!r:.60}", "per_group")
        statuses = pause_on if isinstance(pause_on, Iterable) and not isinstance(pause_on, str) else [pause_on]
        parsed = None if rate is None else Rate.parse(rate)
        configuration = LimitConfiguration(
            _check_bound(concurrency, "concurrency"),
            parsed,
            per_group,
            check_seconds(patience, "patience"),
            frozenset(check_integer(status, "pause_on", 400, 599) for status in statuses),
            check_burst(burst, parsed),
        )
        _declare(self.catalog.limits, "limit", name, configuration)

    def provider(
        self,
        name: str,
        *,
        rate: str | None = None,
        tokens: str | None = None,
        concurrency: int | None = None,
        burst: float = 0,
        per_group: bool = False,
        patience: float = DEFAULT_PATIENCE,
        pause_on: int | Iterable[int] | None = None,
        prices: Mapping[str, Mapping[str, Any]] | None = None,
        cache: float | None = None,
        record: bool = True,
        url: str | None = None,
        api_key: str | Callable[[], str] | None = None,
        model: str | None = None,
        fallback: Provider | None = None,
        connection: Mapping[str, Any] | None = None,
    ) -> Provider:
        """Declare a limit whose calls Fanout makes, stores and prices. Give its `client()` to an SDK.

        `tokens` is a rate, such as "2000000/minute". `prices` are US dollars for a million tokens, by model.
        With `cache`, in seconds, the job's tasks in the same group share the answers to the same requests.
        A `fallback` takes the calls while this provider is held, at its own `url`, with its `api_key` and `model`.
        `connection` has httpx2's `proxy`, `verify`, `cert` or `trust_env`, for its clients and its batches alike.
        A 401 pauses the task, and so does a 402 unless there is a fallback.
        """
        if not (api_key is None or isinstance(api_key, str) or callable(api_key)):
            raise InvalidInput("api_key must be a string, or a function that returns one", "api_key")
        if not (isinstance(model, str | None) and isinstance(record, bool)):
            raise InvalidInput("a provider's model must be a string, and its record True or False", "provider")
        provider = Provider(
            check_name(name, "provider"),
            None if tokens is None else Rate.parse(tokens),
            check_prices({} if prices is None else prices),
            None if cache is None else check_seconds(cache, "cache", zero=False),
            record,
            None if url is None else check_url(url),
            api_key,
            model,
            None if fallback is None else check_fallback(fallback),
            check_connection({} if connection is None else connection),
        )
        pause_on = pause_on if pause_on is not None else (401,) if fallback else (401, 402)
        self.limit(name, concurrency, rate, burst=burst, per_group=per_group, patience=patience, pause_on=pause_on)
        if provider.tokens:
            saved = provider.tokens.amount_in(burst / Rate.parse(rate).amount_in(1)) if rate else 0
            saved = min(saved, provider.tokens.amount)  # As many seconds' worth as of the rate.
            self.limit(provider.tokens_limit, rate=tokens, burst=saved, per_group=per_group, patience=patience)
        _declare(self.providers, "provider", name, provider)
        (self.catalog.economy.add if url and api_key else self.catalog.economy.discard)(name)
        return provider

    def job(
        self,
        name: str,
        queue: str = "default",
        *,
        retries: int = 3,
        backoff: float = 10,
        timeout: float = 1800,
        permanent: type[BaseException] | tuple[type[BaseException], ...] = (),
        manager_retries: int = 2,
        manager_timeout: float = 3600,
        params: type[BaseModel] | None = None,
        batch: int | None = None,
        files: Iterable[str] | None = None,
    ) -> Callable[[Handler[R]], Job[R]]:
        """Decorate the handler of one item, which may be `async def`. Durations are seconds.

        A transient error is retried up to `retries` times, after about `backoff`, then twice that, and so on.
        The types in `permanent` fail an item at once. The `manager_` arguments apply to the job's `items` function.
        With a pydantic model as `params`, a task's params must fit it, and handlers get an instance.
        With `batch`, the handler gets a list of up to that many items, and returns a result or an exception for each.
        With `files`, such as (".pdf", ".txt"), the job takes uploaded files with those endings as its items.
        """
        if callable(name):
            raise InvalidInput('a job needs a name: write @app.job("name")', "job")
        check_name(name, "job")
        check_name(queue, "queue")
        backoff = check_seconds(backoff, "backoff")
        policy = Policy(check_seconds(timeout, "timeout", zero=False), check_integer(retries, "retries", 0), backoff)
        manager_policy = Policy(
            check_seconds(manager_timeout, "manager_timeout", zero=False),
            check_integer(manager_retries, "manager_retries", 0),
            backoff,
            control=True,
        )
        types = tuple(permanent) if isinstance(permanent, tuple | list) else (permanent,)
        if not all(isinstance(each, type) and issubclass(each, BaseException) for each in types):
            raise InvalidInput(f"permanent must hold exception types, not {permanent!r}", "permanent")
        params_schema = None if params is None else typed.schema_of(params)
        batch = _check_bound(batch, "batch", MAX_BATCH)
        endings = None if files is None else check_endings(files)

        def declare(handler: Handler[R]) -> Job[R]:
            if (again := name in self.jobs) and not notebook.is_a_cell_running():
                raise InvalidInput(f"the job {name!r} is declared twice", "job")
            tasks = AppTasks(self.backend, self.jobs)
            definition = Definition(
                name, queue, self.catalog, handler, policy, manager_policy, types, tasks, Context, batch=batch
            )
            self.jobs[name] = Job(self.backend, definition)
            self.catalog.jobs[name] = JobInfo(
                name, queue, has_items=False, has_finish=False, params_schema=params_schema, files=endings, batch=batch
            )
            self.catalog.params_models[name] = params
            if again:
                actors.forget(self.broker, name)
            actors.declare(self.broker, definition)
            actors.declare_collector(self.broker, definition, partial(economy_turn, self.providers))
            return self.jobs[name]

        return declare

    def schedule(
        self,
        name: str,
        job: Job[Any] | str,
        *,
        cron: str,
        timezone: str = "UTC",
        params: scheduling.GivenParams | Callable[[datetime], scheduling.GivenParams] = None,
        items: Iterable[Any] | None = None,
        overlap: bool = False,
        catch_up: bool = True,
        priority: int = 0,
        max_failed: int | str | None = None,
        group: str | None = None,
        budget: Mapping[str, Any] | None = None,
        sample: int | None = None,
        economy: bool | float = False,
    ) -> None:
        """Have the workers submit one task of `job` at each tick of `cron`. `params` may be a function of the tick.

        A tick is skipped while the last task is open, unless `overlap`. With `catch_up`, the latest of the ticks that
        passed with no worker runs late.
        """
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable | None):
            raise InvalidInput(f"items must be a list, not {type(items).__name__}", "items")
        schedule = scheduling.Schedule(
            check_name(name, "schedule"),
            job.name if isinstance(job, Job) else check_name(job, "job"),
            Cron(cron, timezone),
            None if items is None else list(items),
            params,
            Options(None, None, priority, max_failed, group, budget, sample, economy),
            overlap,
            catch_up,
        )
        scheduling.check(self.backend, schedule)
        _declare(self.declared_schedules, "schedule", name, schedule)


def _check_bound(value: int | None, field: str, highest: int = MAX_INTEGER) -> int | None:
    return None if value is None else check_integer(value, field, 1, highest)


def _declare(declared: dict[str, R], what: str, name: str, configuration: R) -> None:
    if declared.get(check_name(name, what), configuration) != configuration and not notebook.is_a_cell_running():
        raise InvalidInput(f"the {what} {name!r} is declared twice, with different values", what)
    declared[name] = configuration
