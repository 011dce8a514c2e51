"""A call's bodies as a person reads them: who said what. OpenAI's, Anthropic's and Google's protocols are known."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

_DEPTH = 6  # A tool's result holds parts of its own, but nothing real nests further.


class Message(NamedTuple):
    role: str
    text: str


def asked(request: Any) -> list[Message]:
    """The messages of a request. It has none if it is not an LLM's."""
    found = [Message("system", _text(_get(request, name))) for name in ("system", "instructions", "systemInstruction")]
    for name in ("messages", "input", "contents", "prompt"):
        found += [_message(each, "user") for each in _listed(_get(request, name))]
    return [each for each in found if each.text]


def answered(response: Any) -> list[Message]:
    """The messages of an answer, of a stream's events put together, or of an error."""
    if isinstance(response, list):
        if response and (whole := answered(_get(response[-1], "response") or {})):  # OpenAI's Responses API.
            return whole
        text = "".join(piece for event in response for piece in _pieces(event) if isinstance(piece, str))
        return [Message("assistant", text)] if text else []
    found = [_message(_get(each, "message") or each, "assistant") for each in _listed(_get(response, "choices"))]
    found += [_message(_get(each, "content"), "assistant") for each in _listed(_get(response, "candidates"))]
    found += [_message(each, "assistant") for each in _listed(_get(response, "output"))]
    found += [_message(response, "assistant")] if _get(response, "role") else []
    found.append(Message("error", _text(_get(response, "error", "message"))))
    return [each for each in found if each.text]


def _message(message: Any, role: str) -> Message:
    named = _get(message, "role")
    return Message(named if isinstance(named, str) else role, _text(message))


def _text(value: Any, depth: int = _DEPTH) -> str:
    """A tool's call is its name and arguments, and a part with no text, such as a picture, is its kind in brackets."""
    if isinstance(value, str) or not depth or not isinstance(value, dict | list):
        return value if isinstance(value, str) else ""
    if isinstance(value, list):
        return "\n\n".join(filter(None, (_text(each, depth - 1) for each in value)))
    tool = value.get("function") or value.get("functionCall") or value
    for name in ("arguments", "input", "args"):
        if _get(tool, "name") and (given := _get(tool, name)) is not None:
            return f"{tool['name']}({given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)})"
    parts = [value.get(name) for name in ("text", "content", "parts", "refusal", "tool_calls", "output")]
    kind = value.get("type") or next((name for name in ("inlineData", "fileData") if name in value), None)
    return _text(parts, depth - 1) or (f"[{kind}]" if isinstance(kind, str) else "")


def _pieces(event: Any) -> Iterator[Any]:
    """What one event of a stream adds to the first answer."""
    kind, delta = _get(event, "type"), _get(event, "delta")
    if kind in ("response.output_text.delta", "response.refusal.delta", "response.function_call_arguments.delta"):
        yield delta
    yield from (_get(delta, "text"), _get(delta, "partial_json"))
    for choice in _listed(_get(event, "choices") or _get(event, "candidates")):
        if not _get(choice, "index"):
            yield from (_get(choice, "text"), _get(choice, "delta", "content"), _text(_get(choice, "content")))
            yield from (_get(each, "function", "arguments") for each in _listed(_get(choice, "delta", "tool_calls")))


def _get(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
