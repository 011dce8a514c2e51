"""Answers that a test supplies in place of a provider, in the form that the asking SDK expects."""

import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

import httpx2

from fanout_core.model.calls import parse
from fanout_core.model.encoding import dumps
from fanout_core.model.errors import Misuse
from fanout_core.providers import protocols

Event = tuple[str | None, Any]


def stand_in(answers: object) -> Callable[[httpx2.Request], httpx2.Response]:
    """`answers` is a list, which is used up in order, a function of the request's JSON body, or one answer for all."""
    lock, left = threading.Lock(), list(answers) if isinstance(answers, list) else None

    def answer(request: httpx2.Request) -> httpx2.Response:
        body = parse(request.content)
        if left is None:
            return respond(request.url.path, body, answers(body) if callable(answers) else answers)
        with lock:
            if not left:
                raise Misuse(f"the test's answers are used up, and the handler has called {request.url.path}")
            return respond(request.url.path, body, left.pop(0))

    return answer


def respond(path: str, body: Any, answer: object, usage: dict[str, Any] | None = None) -> httpx2.Response:
    """To an LLM's API, a string is the model's text, and another value its JSON. To any other, it is the whole body."""
    if isinstance(answer, httpx2.Response):
        return answer
    endpoint = protocols.endpoint(path) or ""
    write = _gemini if endpoint.endswith("enerateContent") else _WRITERS.get(endpoint)
    if write is None:
        return httpx2.Response(200, headers={"content-type": "application/json"}, content=dumps(answer))
    text = answer if isinstance(answer, str) else dumps(answer)
    # Libraries often ask for structure by offering a tool, and then take its arguments as the answer.
    tool = None if isinstance(answer, str) or not body.get("tools") else body["tools"][-1]
    name = tool and tool.get("function", tool).get("name")
    whole, events = write(protocols.model_in(path, body), text, name, len(dumps(body)) // 4, len(text) // 4 + 1, usage)
    if not (body.get("stream") or endpoint.endswith(":streamGenerateContent")):
        return httpx2.Response(200, json=whole)
    wants_usage = (body.get("stream_options") or {}).get("include_usage")
    sent = [
        (kind, data)
        for kind, data in events
        if wants_usage or not (isinstance(data, dict) and data.get("choices") == [])
    ]
    return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content="".join(_lines(sent)))


def _lines(events: list[Event]) -> Iterator[str]:
    for number, (kind, data) in enumerate(events):
        if kind:
            yield f"event: {kind}\n"
            data = {"type": kind, "sequence_number": number} | data
        yield f"data: {data if isinstance(data, str) else dumps(data)}\n\n"


def _chat(
    model: str | None, text: str, tool: str | None, read: int, written: int, usage: Any
) -> tuple[Any, list[Event]]:
    call = {"index": 0, "id": "call_1", "type": "function", "function": {"name": tool, "arguments": text}}
    message = (
        {"role": "assistant", "content": None, "tool_calls": [call]} if tool else {"role": "assistant", "content": text}
    )
    end = {"index": 0, "finish_reason": "tool_calls" if tool else "stop"}
    usage = usage or {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": model}
    return head | {"object": "chat.completion", "choices": [end | {"message": message}], "usage": usage}, [
        (None, head | {"choices": [{"index": 0, "delta": message, "finish_reason": None}]}),
        (None, head | {"choices": [end | {"delta": {}}]}),
        (None, head | {"choices": [], "usage": usage}),
        (None, "[DONE]"),
    ]


def _responses(
    model: str | None, text: str, tool: str | None, read: int, written: int, usage: Any
) -> tuple[Any, list[Event]]:
    part = {"type": "output_text", "text": text, "annotations": []}
    item: dict[str, Any] = {
        "id": "msg_1",
        "status": "completed",
        "type": "message",
        "role": "assistant",
        "content": [part],
    }
    if tool:
        item = {"id": "fc_1", "type": "function_call", "call_id": "call_1", "name": tool, "arguments": text}
    usage = usage or {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    head = {"id": "resp_1", "object": "response", "created_at": 1, "model": model}
    whole = head | {"status": "completed", "output": [item], "usage": usage}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    deltas: list[Event] = [
        ("response.content_part.added", place | {"part": part | {"text": ""}}),
        ("response.output_text.delta", place | {"delta": text, "logprobs": []}),
    ]
    return whole, [
        ("response.created", {"response": head | {"status": "in_progress", "output": []}}),
        ("response.output_item.added", {"output_index": 0, "item": item if tool else item | {"content": []}}),
        *([] if tool else deltas),
        ("response.completed", {"response": whole}),
    ]


def _messages(
    model: str | None, text: str, tool: str | None, read: int, written: int, usage: Any
) -> tuple[Any, list[Event]]:
    empty: dict[str, Any] = (
        {"type": "tool_use", "id": "toolu_1", "name": tool, "input": {}} if tool else {"type": "text", "text": ""}
    )
    block = empty | ({"input": json.loads(text)} if tool else {"text": text})
    delta = {"type": "input_json_delta", "partial_json": text} if tool else {"type": "text_delta", "text": text}
    usage = usage or {"input_tokens": read, "output_tokens": written}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": model}
    end = {"stop_reason": "tool_use" if tool else "end_turn"}
    return head | end | {"content": [block], "usage": usage}, [
        ("message_start", {"message": head | {"content": [], "usage": usage | {"output_tokens": 1}}}),
        ("content_block_start", {"index": 0, "content_block": empty}),
        ("content_block_delta", {"index": 0, "delta": delta}),
        ("content_block_stop", {"index": 0}),
        ("message_delta", {"delta": end, "usage": {"output_tokens": usage["output_tokens"]}}),
        ("message_stop", {}),
    ]


def _gemini(
    model: str | None, text: str, tool: str | None, read: int, written: int, usage: Any
) -> tuple[Any, list[Event]]:
    usage = usage or {"promptTokenCount": read, "candidatesTokenCount": written, "totalTokenCount": read + written}
    candidate = {"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": "STOP"}
    whole = {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model}
    return whole, [(None, whole)]


_WRITERS = {"/chat/completions": _chat, "/responses": _responses, "/v1/messages": _messages}
