"""OpenAI's batch API, which other vendors also speak: upload a file of requests, and make a batch of it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, takewhile
from typing import Any

from fanout_core.providers.economy.protocol import Batch, Event, Line, Protocol
from fanout_core.store.run.orders import Order

_ENDED = ("completed", "failed", "expired", "cancelled")
_NEVER_RUN = ("batch_expired", "batch_cancelled")
_QUEUE_IS_FULL = ("token_limit_exceeded", "request_limit_exceeded")
_NO_LINES_FAULT = ("model_not_found", "invalid_url", "mismatched_url", "mismatched_model", "invalid_custom_id")
_CLOCKS_DIFFER = 24 * 3600  # At most, in seconds.


class OpenAI(Protocol):
    endpoints = ("/chat/completions", "/responses", "/embeddings")
    headers = ("openai-organization", "openai-project", "openai-beta")
    most_weight = 50_000
    most_bytes = 200_000_000

    @staticmethod
    def sign(key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"}

    @staticmethod
    def objection(fields: dict[str, Any]) -> str | None:
        holders = [fields, *_objects(fields.get("input"))]  # The result of a search for tools has some too.
        if any(_has_credential(tool) for holder in holders for tool in _objects(holder.get("tools"))):
            return "a tool's credential"
        return next((f"`{name}`" for name in ("background", "data_sources", "api_key") if fields.get(name)), None)

    @staticmethod
    def weight(endpoint: str, fields: dict[str, Any]) -> int:
        """Each text to embed counts. A list of numbers is one text, as tokens."""
        texts = fields.get("input") if endpoint == "/embeddings" else None
        return len(texts) if isinstance(texts, list) and texts and not isinstance(texts[0], int) else 1

    @staticmethod
    def line(endpoint: str, custom_id: str, body: str) -> str:
        return f'{{"custom_id":"{custom_id}","method":"POST","url":"/v1{endpoint}","body":{body}}}\n'

    def order(self, order: Order, lines: Iterator[bytes], commit: Callable[[Any], None]) -> str:
        # httpx2's own forms need a file, and this one is never whole in memory or on disk.
        boundary = f"boundary-{order.label}"
        part = f"--{boundary}\r\nContent-Disposition: form-data; name="
        head = f'{part}"purpose"\r\n\r\nbatch\r\n{part}"file"; filename="{_file_name(order)}"\r\n'
        head, tail = f"{head}Content-Type: application/octet-stream\r\n\r\n", f"\r\n--{boundary}--\r\n"
        headers = {
            "content-type": f"multipart/form-data; boundary={boundary}",
            "content-length": str(len(head) + order.bytes + len(tail)),
        }
        file = self.ask("POST", "/files", headers=headers, content=chain([head.encode()], lines, [tail.encode()]))["id"]
        commit(file)
        wanted = {"input_file_id": file, "endpoint": f"/v1{self.endpoint}", "completion_window": "24h"}
        return str(self.ask("POST", "/batches", json=wanted | {"metadata": {"fanout": order.label}})["id"])

    def find(self, order: Order, others: set[str]) -> str | None:
        """By its file, since not every vendor keeps metadata."""
        since = (order.sent_at or 0) - _CLOCKS_DIFFER
        recent = takewhile(lambda batch: batch["created_at"] >= since, self.listing("/batches", "after", limit=100))
        return next((batch["id"] for batch in recent if batch["input_file_id"] == order.note), None)

    def look(self, order: Order) -> Batch:
        found = self.ask("GET", f"/batches/{order.batch}")
        status = found["status"]
        batch = Batch(status in _ENDED, status == "cancelling", status != "completed")
        batch.paths = [f"/files/{file}/content" for file in _result_files(found)]
        if status == "failed":
            errors = (found.get("errors") or {}).get("data") or [{}]
            batch.full = any(error.get("code") in _QUEUE_IS_FULL for error in errors)
            for error in () if batch.full else errors:
                code = str(error.get("code"))
                if error.get("line") and not (code in _NO_LINES_FAULT or code.endswith("_limit_exceeded")):
                    batch.bad_lines[error["line"] - 1] = {"error": error}
                else:
                    batch.refusal = error.get("message") or error.get("code") or "it gave no reason"
        return batch

    def cancel(self, order: Order) -> None:
        self.ask("POST", f"/batches/{order.batch}/cancel")

    def read(self, result: dict[str, Any]) -> Line:
        response, error = result.get("response") or {}, result.get("error") or {}
        if error.get("code") in _NEVER_RUN:
            return Line(result["custom_id"])
        status, body = response.get("status_code") or 500, response.get("body") or {"error": error}
        return Line(result["custom_id"], status, body, response.get("request_id"))

    def clean(self, order: Order) -> None:
        files = [order.note]
        if not order.note:  # Its upload may have arrived with nobody left to hear of it.
            uploads = self.listing("/files", "after", purpose="batch")
            files = [file["id"] for file in uploads if file["filename"] == _file_name(order)]
        for file in files:  # These go first, since the batch may be out of reach.
            self.delete(f"/files/{file}")
        for file in _result_files(self.ask("GET", f"/batches/{order.batch}")) if order.batch else ():
            self.delete(f"/files/{file}")

    def events(self, whole: dict[str, Any]) -> Iterable[Event]:
        if self.endpoint == "/responses":
            return ((name, data | {"sequence_number": n}) for n, (name, data) in enumerate(_response_events(whole)))
        return _chat_events(whole)


def _objects(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _has_credential(tool: dict[str, Any]) -> bool:
    """An MCP server's, or one that a container may use."""
    policies = _objects([each.get("network_policy") for each in _objects([*tool.values()])])
    return bool(tool.get("authorization") or tool.get("headers") or any(p.get("domain_secrets") for p in policies))


def _file_name(order: Order) -> str:
    return f"fanout-{order.label}.jsonl"


def _result_files(batch: dict[str, Any]) -> list[str]:
    return [batch[name] for name in ("output_file_id", "error_file_id") if batch.get(name)]


def _chat_events(whole: dict[str, Any]) -> Iterator[Event]:
    head = whole | {"object": "chat.completion.chunk", "usage": None}
    for choice in whole.get("choices") or ():
        delta = dict(choice.get("message") or {})
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        part = {"index": choice.get("index", 0), "finish_reason": None}
        # The SDK's helper would count the logprobs of a first chunk twice.
        yield None, head | {"choices": [part | {"delta": {"role": delta.pop("role", "assistant")}}]}
        yield None, head | {"choices": [part | {"delta": delta, "logprobs": choice.get("logprobs")}]}
        yield None, head | {"choices": [part | {"delta": {}, "finish_reason": choice.get("finish_reason")}]}
    if whole.get("usage"):
        yield None, head | {"choices": [], "usage": whole["usage"]}
    yield None, "[DONE]"


def _response_events(whole: dict[str, Any]) -> Iterator[Event]:
    yield "response.created", {"response": whole | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(whole.get("output") or ()):
        place = {"output_index": index, "item_id": item.get("id")}
        empty: Any = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        yield "response.output_item.added", {"output_index": index, "item": item | empty}
        if item["type"] == "function_call":
            yield "response.function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "response.function_call_arguments.done", place | {"arguments": item["arguments"]}
        for number, part in enumerate(item["content"] if item["type"] == "message" else ()):
            at, name = place | {"content_index": number}, "refusal" if part["type"] == "refusal" else "text"
            yield "response.content_part.added", at | {"part": part | {name: ""}}
            yield f"response.{part['type']}.delta", at | {"delta": part[name], "logprobs": []}
            yield f"response.{part['type']}.done", at | {name: part[name], "logprobs": []}
            yield "response.content_part.done", at | {"part": part}
        yield "response.output_item.done", {"output_index": index, "item": item}
    yield "response.incomplete" if whole.get("status") == "incomplete" else "response.completed", {"response": whole}
