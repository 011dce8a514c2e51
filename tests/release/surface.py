"""The public surface, one name to a line. `python -m tests.release.surface` adds what is new to surface.txt."""

import dataclasses
import enum
import inspect
import json
from pathlib import Path

import typer

import fanout_core
import fanout_core.documents
import fanout_core.files
import fanout_core.testing
import fanout_core.upkeep
import fanout_workers
from fanout_core.cli import cli
from fanout_core.model.settings import Settings
from fanout_core.server import create_api
from fanout_core.telemetry.cluster import ClusterCollector
from fanout_core.telemetry.tally import Tally
from fanout_workers.settings import Settings as BundledSettings
from tests.support.fleet import ROOT

PINNED = Path(__file__).with_name("surface.txt")
DOCUMENTED_FUNCTIONS = [
    (fanout_core.files, "read_items"),
    (fanout_core.files, "write_results"),
    (fanout_core.upkeep, "sweep"),
]


def python_names():
    for module in (fanout_core, fanout_core.documents, fanout_core.testing):
        for name in module.__all__:
            value, path = getattr(module, name), f"python {module.__name__}.{name}"
            yield path
            if not callable(value):
                continue
            if not inspect.isclass(value):
                yield from _parameters(path, value)
            elif issubclass(value, enum.Enum):
                yield from (f"{path}.{member.name} = {member.value}" for member in value)
            elif issubclass(value, BaseException):
                yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:-3])
            else:
                yield from _members(path, value)
    for module, name in DOCUMENTED_FUNCTIONS:
        yield from _parameters(f"python {module.__name__}.{name}", getattr(module, name))
    yield from _members("python fanout_core.files.Export", fanout_core.files.Export)
    broker = type(fanout_workers.app.broker)
    for method in (broker.enqueue, broker.enqueue_many):
        yield from _parameters(f"python app.broker.{method.__name__}", method)
    for job in fanout_workers.app.jobs.values():
        yield f"job {job.name} on {job.queue}"


def _members(path, cls):
    if dataclasses.is_dataclass(cls):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(cls))
    if cls in (fanout_core.Fanout, fanout_core.Item, fanout_core.testing.ItemRun):  # Those that users construct.
        yield from _parameters(path, cls.__init__)
    inherited = vars(cls.__base__) if cls is fanout_core.Fanout else {}
    for name, member in {**inherited, **vars(cls)}.items():
        if not name.startswith("_") and not inspect.ismemberdescriptor(member):
            yield f"{path}.{name}"
            if inspect.isfunction(member):
                yield from _parameters(f"{path}.{name}", member)


def _parameters(path, function):
    """A line for each, so that a new optional one breaks nothing. The last line changes if one becomes required."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        position = f"{place}: " if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
        yield f"{path}({position}{each.replace(annotation=each.empty)})"
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    if parameters:
        yield f"{path} requires {sum(p.default is p.empty and p.kind not in variadic for p in parameters)}"


def commands(command=None, path="command fanout"):
    command = command or typer.main.get_command(cli)
    yield path
    for parameter in command.params:
        yield f"{path} {parameter.opts[0]}" + (f" = {parameter.default}" if parameter.default else "")
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{path} {name}")


def routes():
    document = create_api(fanout_workers.app, None, 15).openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield f"route {method.upper()} {path}"
            yield from (f"route {method.upper()} {path} {each['name']}" for each in operation.get("parameters", ()))
    for name, schema in document["components"]["schemas"].items():
        yield from (f"body {name}.{field}" for field in schema.get("properties", ()))


def settings():
    return [f"setting FANOUT_{name.upper()}" for name in (*Settings.model_fields, *BundledSettings.model_fields)]


def chart_values(schema=None, path="value ", definitions=None):
    if schema is None:
        schema = definitions = json.loads((ROOT / "helm/fanout/values.schema.json").read_text())
    if "$ref" in schema:
        _, group, name = schema["$ref"].split("/")
        schema = definitions[group][name] | schema
    children = dict(schema.get("properties", {}))
    if isinstance(schema.get("additionalProperties"), dict):
        children["*"] = schema["additionalProperties"]
    for name, child in children.items():
        yield path + name
        yield from chart_values(child, f"{path}{name}.", definitions)


def metrics(app):
    """`app` is on a migrated database, since the server's metrics are read from one."""

    for collector in (Tally(), ClusterCollector(app.backend.unchecked, patience=60)):
        for family in collector.collect():
            yield f"metric {family.name} {family.type} {' '.join(family._labelnames)}".rstrip()


def sql_names(app):
    """What the docs have users query, reached through the `app.backend.db` that they also offer."""
    rows = app.backend.db.rows(
        """SELECT 'fanout.demand(' || pg_get_function_arguments(oid) || ') returns ' || pg_get_function_result(oid)
           FROM pg_proc WHERE oid = 'fanout.demand'::regproc
           UNION ALL
           SELECT 'fanout.sweep.' || attname || ' ' || atttypid::regtype
           FROM pg_attribute WHERE attrelid = 'fanout.sweep'::regclass AND attnum > 0"""
    )
    return ["python app.backend.db", *(f"sql {name}" for (name,) in rows)]


def surface(app):
    return {*python_names(), *commands(), *routes(), *settings(), *chart_values(), *metrics(app), *sql_names(app)}


if __name__ == "__main__":
    with fanout_core.testing.throwaway_worker(fanout_workers.app):
        lines = surface(fanout_workers.app) | set(PINNED.read_text().splitlines())
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)))
