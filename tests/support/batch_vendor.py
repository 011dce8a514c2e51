"""A local server with OpenAI's and Anthropic's batch APIs, as their SDKs describe them, and their limits.

A `Vendor` answers each line, and any plain call. A batch ends at the server's next request, unless `held` says no.
"""

import json
import random
import re
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, urlsplit

import httpx2

from tests.support.vendor import KEY, PRICE, Vendor, refusal

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_PAGING = {False: ("after", 100), True: ("after_id", 1000)}  # For OpenAI's batches, and for Anthropic's.
HANG_UP = httpx2.Response(599)


@dataclass
class Batch:
    """`lines` is a file with one request to a line."""

    id: str
    lines: object
    size: int
    headers: object
    about: dict
    status: str = "in_progress"
    created: float = field(default_factory=time.time)
    results: list = field(default_factory=list)  # Anthropic's.
    deleted: bool = False

    @property
    def is_anthropics(self):
        return self.id.startswith("msgbatch")

    def requests(self):
        self.lines.seek(0)
        return map(json.loads, self.lines)


class BatchVendor:
    """Set these to make trouble:

    `before(method, path)` and `after(method, path)` may block, or return a response or HANG_UP to send instead.
    `fate(body)` may give a line "expired" or "missing". `vendor.instead` gives it an error.
    `invalid(body)` may give the code for which OpenAI's validation fails the whole batch.
    `queue` is how many requests may be open at once, and `done_by_cancel` how many a cancelled batch has answered.
    """

    most_requests, most_bytes = {"openai": 50_000, "anthropic": 100_000}, {"openai": 200e6, "anthropic": 256e6}
    queue, done_by_cancel = float("inf"), 0

    def __init__(self, tls=None):
        self.vendor, self.batches, self.files, self.plain = Vendor(), [], {}, []
        self.before = self.after = lambda method, path: None
        self.held = self.fate = self.invalid = lambda what: None
        self._lock, self._numbers = threading.RLock(), count(1)
        outer = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                _, _, path, query, _ = urlsplit(self.path)  # As a proxy, it is given whole addresses.
                content, left = tempfile.TemporaryFile(), int(self.headers.get("content-length", 0))  # noqa: SIM115
                response = outer.before(self.command, path)
                while left and (chunk := self.rfile.read(min(left, 1 << 20))):
                    left -= content.write(chunk)
                content.seek(0)
                if not (response or left):
                    response = outer._serve(self.command, path, dict(parse_qsl(query)), self.headers, content)
                    response = outer.after(self.command, path) or response
                content.close()
                self.close_connection = bool(left) or response is HANG_UP
                with suppress(OSError):
                    if not self.close_connection:
                        self.send_response(response.status_code)
                        for name, value in (dict(response.headers) | {"content-length": len(response.content)}).items():
                            self.send_header(name, value)
                        self.end_headers()
                        self.wfile.write(response.content)

            do_GET = do_DELETE = do_POST

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None if isinstance(sys.exception(), OSError) else traceback.print_exc()
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def usd(self):
        return PRICE * (len(self.vendor.answered) + len(self.plain)) / 2

    @property
    def sizes(self):
        return [batch.size for batch in self.batches]

    @property
    def leftovers(self):
        return [*self.files, *(batch.id for batch in self.batches if batch.is_anthropics and not batch.deleted)]

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self.vendor.close()
        for lines in [*(batch.lines for batch in self.batches), *(lines for _, lines in self.files.values())]:
            lines.close()

    def answer(self, path, headers, body):
        return self.vendor._answer(path, headers, body)[0]

    def _serve(self, method, path, query, headers, content):
        if KEY not in (headers.get("x-api-key"), headers.get("authorization", "").removeprefix("Bearer ")):
            return refusal(401, "Incorrect API key provided")
        if not re.match("/v1/(files|batches|messages/batches)", path):
            self.plain.append(body := json.load(content))
            return self.answer(path, headers, body)
        with self._lock:
            for batch in self.batches:
                if batch.status == "cancelling" or (batch.status == "in_progress" and not self.held(batch)):
                    self._end(batch)
            anthropics = path.startswith("/v1/messages")
            if anthropics and "anthropic-version" not in headers:
                return refusal(400, "anthropic-version: header is required")
            kind, name, action = [*path.removeprefix("/v1/").removeprefix("messages/").split("/"), None, None][:3]
            if kind == "files":
                return self._serve_files(method, name, query, headers, content)
            if method == "POST" and not name:
                return (self._make_anthropics if anthropics else self._make_openais)(headers, content)
            known = [batch for batch in self.batches[::-1] if batch.is_anthropics == anthropics and not batch.deleted]
            if not name:
                return _page([self._show(batch) for batch in known], query, *_PAGING[anthropics])
            if not (batch := next((each for each in known if each.id == name), None)):
                return refusal(404, "no such batch")
            if action == "cancel" and batch.status == "in_progress":
                batch.status = "cancelling"
            elif (action == "results" or method == "DELETE") and batch.status in ("in_progress", "cancelling"):
                return refusal(400, "it has not ended")
            elif action == "results":
                return httpx2.Response(200, content=b"\n".join(batch.results))
            elif method == "DELETE":
                batch.deleted = True
                return httpx2.Response(
                    200, json={"id": name, "message_batch_id": name, "type": "message_batch_deleted"}
                )
            return httpx2.Response(200, json=self._show(batch))

    def _serve_files(self, method, name, query, headers, content):
        if method == "POST":
            boundary, head = b"--" + headers.get_boundary().encode(), b""
            lines = tempfile.TemporaryFile()  # noqa: SIM115
            while not (b"filename=" in head and head.endswith(b"\r\n\r\n")):
                head += content.readline()
            lines.writelines(line for line in content if line.strip() and not line.startswith(boundary))
            if b'name="purpose"\r\n\r\nbatch\r\n' not in head or lines.tell() > self.most_bytes["openai"]:
                lines.close()
                return refusal(400, "a batch's file needs its purpose, and may not be so large")
            name = self._keep(re.search(b'filename="(.*)"', head)[1].decode(), "batch", lines)
            return httpx2.Response(200, json=self.files[name][0])
        if not name:
            listed = [about for about, _ in self.files.values() if query.get("purpose") in (None, about["purpose"])]
            return _page(listed[::-1], query, "after", 10_000)
        if name not in self.files:
            return refusal(404, "no such file")
        if method == "DELETE":
            self.files.pop(name)[1].close()
            return httpx2.Response(200, json={"id": name, "object": "file", "deleted": True})
        self.files[name][1].seek(0)
        return httpx2.Response(200, content=self.files[name][1].read())

    def _keep(self, filename, purpose, lines):
        name = f"file-{next(self._numbers)}"
        about = {"id": name, "object": "file", "bytes": lines.tell(), "created_at": int(time.time())}
        self.files[name] = about | {"filename": filename, "purpose": purpose, "status": "processed"}, lines
        return name

    def _make_openais(self, headers, content):
        about = json.load(content)
        if about["input_file_id"] not in self.files or about["completion_window"] != "24h":
            return refusal(400, "no such file or window")
        labels = about.get("metadata") or {}
        if len(labels) > 16 or any(len(name) > 64 or len(value) > 512 for name, value in labels.items()):
            return refusal(400, "too much metadata")
        batch = Batch(f"batch_{next(self._numbers)}", self.files[about["input_file_id"]][1], 0, headers, about)
        errors, names, models, inputs = [], set(), set(), 0
        for request in batch.requests():
            batch.size += 1
            body = request["body"]
            names.add(request["custom_id"])
            models.add(body["model"])
            inputs += len(body["input"]) if "embed" in request["url"] and isinstance(body["input"], list) else 1
            faults = {
                "duplicate_custom_id": len(names) < batch.size,
                "mismatched_model": len(models) > 1,
                "mismatched_url": (request["method"], request["url"]) != ("POST", about["endpoint"]),
                "streaming_unsupported": "stream" in body or "stream_options" in body,
                "too_many_requests": inputs > self.most_requests["openai"],
                self.invalid(body): True,
            }
            errors += [
                {"code": code, "message": code, "line": batch.size} for code, holds in faults.items() if code and holds
            ]
        if self._is_full(batch):
            errors = [{"code": "token_limit_exceeded", "message": "Enqueued token limit reached", "line": None}]
        if errors:
            batch.status, batch.about["errors"] = "failed", {"object": "list", "data": errors[:100]}
        self.batches.append(batch)
        return httpx2.Response(200, json=self._show(batch) | {"status": "validating", "errors": None})

    def _make_anthropics(self, headers, content):
        requests = json.load(content)["requests"]
        if content.tell() > self.most_bytes["anthropic"] or len(requests) > self.most_requests["anthropic"]:
            return refusal(413, "too large")
        if len({each["custom_id"] for each in requests if re.fullmatch(r"(?a)[\w-]{1,64}", each["custom_id"])}) < len(
            requests
        ):
            return refusal(400, "a custom_id is bad, or is used twice")
        for place, request in enumerate(requests):
            if problem := self.invalid(request["params"]) or ("stream" in request["params"] and "stream"):
                return refusal(400, f"requests.{place}.params: {problem}")
        batch = Batch(f"msgbatch_{next(self._numbers)}", None, len(requests), headers, {})
        if self._is_full(batch):
            return refusal(429, "the queue is full")
        batch.lines = tempfile.TemporaryFile()  # noqa: SIM115
        batch.lines.writelines(json.dumps(request).encode() + b"\n" for request in requests)
        self.batches.append(batch)
        return httpx2.Response(200, json=self._show(batch))

    def _is_full(self, new):
        return new.size + sum(batch.size for batch in self.batches if batch.status == "in_progress") > self.queue

    def _end(self, batch):
        cancelled, good, bad = batch.status == "cancelling", [], []
        batch.status = "cancelled" if cancelled else "completed"
        for place, request in enumerate(batch.requests()):
            body = request.get("body") or request["params"]
            fate = "canceled" if cancelled and place >= self.done_by_cancel else self.fate(body)
            response = None if fate else self.answer(request.get("url", "/v1/messages"), batch.headers, body)
            batch.status = "expired" if fate == "expired" else batch.status
            if fate != "missing":
                line = (_anthropics_line if batch.is_anthropics else _openais_line)(response, fate)
                text = json.dumps(line | {"custom_id": request["custom_id"]}, ensure_ascii=False).encode()
                (good if response and response.is_success else bad).append(text)
        random.Random(0).shuffle(good)
        if batch.is_anthropics:
            batch.results = bad + good
        for name, results in (("output_file_id", good), ("error_file_id", bad)):
            if results and not batch.is_anthropics:
                lines = tempfile.TemporaryFile()  # noqa: SIM115
                lines.writelines(line + b"\n" for line in results)
                batch.about[name] = self._keep(f"{batch.id}_{name}.jsonl", "batch_output", lines)

    def _show(self, batch):
        if not batch.is_anthropics:
            return batch.about | {
                "id": batch.id,
                "object": "batch",
                "status": batch.status,
                "created_at": int(batch.created),
            }
        status = {"in_progress": "in_progress", "cancelling": "canceling"}.get(batch.status, "ended")
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        for line in batch.results:
            counts[json.loads(line)["result"]["type"]] += 1
        created, expires = (datetime.fromtimestamp(batch.created + more, UTC).isoformat() for more in (0, 86400))
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": status,
            "request_counts": counts | ({} if status == "ended" else {"processing": batch.size}),
            "created_at": created,
            "expires_at": expires,
            "results_url": f"{self.url}/v1/messages/batches/{batch.id}/results" if status == "ended" else None,
        }


def _openais_line(response, fate):
    if fate:
        code = "batch_expired" if fate == "expired" else "batch_cancelled"
        return {"id": "batch_req_1", "response": None, "error": {"code": code, "message": "It was not run."}}
    answer = {"status_code": response.status_code, "request_id": response.headers.get("x-request-id")}
    return {"id": "batch_req_1", "response": answer | {"body": response.json()}, "error": None}


def _anthropics_line(response, fate):
    if fate or response.is_success:
        return {"result": {"type": fate} if fate else {"type": "succeeded", "message": response.json()}}
    error = {
        "type": _ERROR_TYPES.get(response.status_code, "api_error"),
        "message": response.json()["error"]["message"],
    }
    return {"result": {"type": "errored", "error": {"type": "error", "error": error, "request_id": None}}}


def _page(listed, query, cursor, most):
    """A page holds few, whatever was asked for, so that clients must follow the cursor."""
    after, limit = query.get(cursor), int(query.get("limit", 20))
    if not 1 <= limit <= most:
        return refusal(400, f"limit must be from 1 to {most}")
    rest = listed[[each["id"] for each in listed].index(after) + 1 :] if after else listed
    page = rest[: min(limit, 2)]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
    return httpx2.Response(200, json={"object": "list", "data": page, "has_more": len(page) < len(rest)} | ends)
