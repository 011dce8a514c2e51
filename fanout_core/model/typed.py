"""Checking params against a job's pydantic model, and rebuilding stored values as the types that a handler names."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from fanout_core.model.encoding import PARAMS_LIMIT, encode
from fanout_core.model.errors import InvalidInput, InvalidParams

_SHOWN = 5  # Faults in one message.
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def schema_of(model: object) -> str:
    """The JSON Schema of a job's params model, or InvalidInput."""
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise InvalidInput(f"a job's params must be a pydantic model class, not {model!r:.80}", "params")
    try:
        return encode(model.model_json_schema(), PARAMS_LIMIT, "its JSON Schema")
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise InvalidInput(f"{model.__name__} cannot be a job's params: {reason}", "params") from None


def encode_params(
    params: object, model: type[BaseModel] | None = None, schema: str | None = None, *, remote: bool = False
) -> str:
    """Params as they are stored, with their defaults. They must fit the model or, where that is absent, its schema."""
    text = _as_json({} if params is None else params)
    if schema is None:
        return text
    given, described = json.loads(text), json.loads(schema)
    known = _root(described).get("properties", {})
    # pydantic would ignore a misspelt name, and run the whole task on that param's default.
    if not _root(described).get("additionalProperties") and known:
        names = [*known, *(model.model_fields if model and model.model_config.get("populate_by_name") else ())]
        _refuse({name: f"unknown; the params are {', '.join(known)}" for name in given if name not in names})
    if model is None:
        _refuse(dict(_schema_faults(given, described)))
        return _as_json({name: field["default"] for name, field in known.items() if "default" in field} | given)
    instance = params if isinstance(params, model) else load_params(text, model, remote=remote)
    text = _as_json(instance)
    back = load_params(text, model, remote=remote)
    _refuse(
        {
            name: "a secret is not stored with a task; keep it in the workers' environment"
            for name in model.model_fields
            if hasattr(value := getattr(instance, name), "get_secret_value") and value != getattr(back, name)
        }
    )
    return text


def load_params(text: str, model: type[BaseModel], *, remote: bool) -> BaseModel:
    """A validator learns from `info.context["remote"]` whether the task came through the HTTP API."""
    try:
        return model.model_validate_json(text, context={"remote": remote})
    except ValidationError as error:
        raise _unfit(_faults(error)) from None


def from_text(params: Mapping[str, Any], schema: str | None) -> dict[str, Any]:
    """Params as a person typed them. Text becomes a number, a boolean, a list or an object where the schema wants one.

    Text that cannot be read so stays as it is, for the check to refuse.
    """
    described = json.loads(schema or "{}")
    known = _root(described).get("properties", {})
    return {name: _read(value, known.get(name, {}), described) for name, value in params.items()}


def _read(text: Any, field: dict[str, Any], schema: dict[str, Any]) -> Any:
    choices = {each.get("type"): each for each in _choices(field, schema)}
    if not isinstance(text, str) or choices.keys() & {"string", None}:
        return text
    word = text.strip().lower()
    if "boolean" in choices and word in _BOOLEANS:
        return _BOOLEANS[word]
    if "null" in choices and word in ("", "none", "null"):
        return None
    if "array" in choices and not word.startswith("["):
        each = choices["array"].get("items", {})
        return [_read(part.strip(), each, schema) for part in text.split(",") if part.strip()]
    for parse in (int, float, json.loads):
        with suppress(ValueError, RecursionError):
            return parse(text)
    return text


def _choices(field: dict[str, Any], schema: dict[str, Any]) -> list[dict[str, Any]]:
    """The members of a union, or the one type that the field has."""
    field = schema.get("$defs", {}).get(field.get("$ref", "").rpartition("/")[2], field)
    members = field.get("anyOf") or field.get("oneOf")
    return [choice for member in members for choice in _choices(member, schema)] if members else [field]


def adapter(kind: Any) -> TypeAdapter[Any]:
    """What rebuilds a step's value, or InvalidInput."""
    try:
        return _adapter(kind)
    except Exception:
        raise InvalidInput(f"returns must be a type that pydantic can build, not {kind!r:.80}", "returns") from None


_adapter = lru_cache(256)(TypeAdapter)


def describe_faults(error: ValidationError) -> str:
    return _listed(_faults(error))


def _as_json(params: object) -> str:
    try:
        if isinstance(params, BaseModel):
            params = params.model_dump(mode="json", by_alias=True, round_trip=True)
        if not isinstance(params, Mapping):
            raise InvalidInput(f"params must be a dict or a pydantic model, not {type(params).__name__}")
        return encode(dict(params), PARAMS_LIMIT, "params")
    except ValueError as error:
        raise InvalidInput(str(error), "params") from None


def _root(schema: dict[str, Any]) -> dict[str, Any]:
    """A model that holds itself is described by a reference."""
    root: dict[str, Any] = schema["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    return root


def _schema_faults(given: object, schema: dict[str, Any]) -> Iterable[tuple[str, str]]:
    # Slow to import, and needed only where the job's code is absent.
    from jsonschema import Draft202012Validator
    from referencing import Registry

    # With a registry of its own, it fetches no reference from the network.
    validator = Draft202012Validator(schema, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER)
    for error in validator.iter_errors(given):
        if error.validator == "required":
            for name in set(error.validator_value) - set(error.instance):
                yield _path([*error.absolute_path, name]), "Field required"
        else:
            yield _path(error.absolute_path), f"{error.message:.200}"


def _faults(error: ValidationError) -> dict[str, str]:
    return {_path(each["loc"]): each["msg"].removeprefix("Value error, ") for each in error.errors()}


def _path(parts: Iterable[object]) -> str:
    return ".".join(map(str, parts))


def _listed(faults: Mapping[str, str]) -> str:
    shown = [f"{path:.100}: {fault}" if path else fault for path, fault in list(faults.items())[:_SHOWN]]
    return "; ".join(shown) + (f"; and {len(faults) - _SHOWN} more" if len(faults) > _SHOWN else "")


def _unfit(faults: dict[str, str]) -> InvalidParams:
    return InvalidParams(f"the params do not fit the job: {_listed(faults)}", faults)


def _refuse(faults: dict[str, str]) -> None:
    if faults:
        raise _unfit(faults)
