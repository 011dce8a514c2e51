"""The little that Fanout knows of LLM APIs: where their paths begin, and how their answers end."""

import re
from typing import Any
from urllib.parse import unquote, urlsplit

from fanout_core.model.calls import Answer

# The part of a path that follows an SDK's `base_url`, for OpenAI's, Anthropic's and Google's protocols.
_ENDPOINT = re.compile(
    r"(?:/chat/completions|/completions|/responses|/embeddings|/v1/messages|/v1(?:beta|alpha)?/models/[^/]+:\w+)$"
)
_MODEL_IN_PATH = re.compile(r"/models/([^/:]+):\w+$")
_FREE = ("/count_tokens", ":countTokens", "/input_tokens", "/moderations", "/tokenize")
_LAST_EVENTS = {"message_stop", "response.completed", "response.incomplete"}


def endpoint(path: str) -> str | None:
    return found[0] if (found := _ENDPOINT.search(path)) else None


def base_of(path: str) -> str:
    """What comes before the endpoint, by which some vendors that share a host are told apart."""
    return path[: found.start()] + "/" if (found := _ENDPOINT.search(path)) else "/"


def site(url: str, endpoint: str = "") -> str:
    """The address by which a price is looked up."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.hostname}{base_of(parts.path.rstrip('/') + endpoint)}"


def is_free(path: str) -> bool:
    return path.endswith(_FREE)


def model_in(path: str, body: dict[str, Any]) -> str | None:
    if isinstance(model := body.get("model"), str):
        return model
    return unquote(found[1]) if (found := _MODEL_IN_PATH.search(path)) else None


def with_model(path: str, model: str) -> str:
    return _MODEL_IN_PATH.sub(lambda found: found[0].replace(found[1], model, 1), path)


def most_output(body: dict[str, Any]) -> int | None:
    given = [body.get(name) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens")]
    given.append(_object(body.get("generationConfig")).get("maxOutputTokens"))
    return next((each for each in given if type(each) is int and each > 0), None)


def asking_for_usage(path: str, body: dict[str, Any]) -> dict[str, Any] | None:
    """The body to send instead, if this one's stream would not say what it cost."""
    options = _object(body.get("stream_options"))
    if body.get("stream") and path.endswith("/completions") and not options.get("include_usage"):
        return body | {"stream_options": options | {"include_usage": True}}
    return None


def without_usage(answer: Answer) -> Answer:
    """The stream as it would be had nobody asked. Its last event has no choices, on which most loops would fail."""
    events = (sent for sent, data in answer.events() if not _object(data).get("usage") or data.get("choices"))
    return Answer(answer.status, answer.headers, b"".join(events))


def summary(answer: Answer) -> dict[str, Any]:
    """An answer's object or, for a stream, its events merged, with each count of usage at its latest."""
    if not isinstance(answer.json, list):
        return _object(answer.json)
    merged: dict[str, Any] = {}
    usage: dict[str, Any] = {}
    for event in map(_object, answer.json):
        whole = _object(event.get("response")) or _object(event.get("message")) or event
        usage |= {name: count for name, count in _object(whole.get("usage")).items() if count is not None}
        merged |= {name: value for name, value in whole.items() if value}
    return merged | {"usage": usage}


def error_in(path: str, answer: Answer) -> dict[str, Any] | None:
    """The error that an LLM API gave in place of an answer, after its status had said that all was well."""
    if not endpoint(path):
        return None
    error = summary(answer).get("error")
    if not error and answer.is_stream:
        error = next((each for each in map(_object, answer.json) if each.get("type") == "error"), None)
    return error if isinstance(error, dict) else None


def broke_off(path: str, answer: Answer) -> bool:
    """Whether an LLM API's stream lacks its end, as when a proxy has closed it in good order."""
    if not (answer.is_stream and endpoint(path)):
        return False
    return b"[DONE]" not in answer.body[-30:] and not any(map(_is_last, map(_object, reversed(answer.json))))


def _is_last(event: dict[str, Any]) -> bool:
    choices = event.get("choices") or event.get("candidates")
    return (
        str(event.get("type")) in _LAST_EVENTS
        or bool(_object(event.get("promptFeedback")).get("blockReason"))
        or (
            isinstance(choices, list)
            and any(each.get("finish_reason") or each.get("finishReason") for each in map(_object, choices))
        )
    )


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
