"""What an SDK has asked: its identity, its form on the record, and its form for each provider that may take it."""

import hashlib
import re
from functools import cached_property, lru_cache
from typing import Any

import httpx2

from fanout_core.model.calls import REQUEST_LIMIT, Answer, as_text, left_out, parse
from fanout_core.model.encoding import MAX_DEPTH, dumps
from fanout_core.model.masking import MASK, mask
from fanout_core.providers import protocols
from fanout_core.providers.provider import Provider
from fanout_core.providers.redirects import FIRST_URL

_LONG = 2048  # Characters. A longer string is a document or a file, and is not searched for credentials.
_FILE = re.compile(r"(?:data:[^,]{0,200},)?[A-Za-z0-9+/=_\r\n-]++")
_FILE_SIZE = 4000  # The characters of text that cost about as much as an image.
_FORM_BYTES = 250  # The bytes of a form that cost about as much as a character, as in compressed speech.
_MODEL_IN_FORM = re.compile(rb'(form-data; name="model"\r\n(?:[^\r]+\r\n)*\r\n)([^\r]{1,200})(?=\r\n--)')
_KEY_HEADERS = ("x-api-key", "api-key", "x-goog-api-key")
_NAMES_A_KEY = re.compile(r"(?i)(?:.*[-_])?(?:authorization|(?:api|subscription)[-_]?key|(?:access|api|auth)[-_]token)")
_PLAIN_HEADERS = ("content-type", "accept", "user-agent", "anthropic-version", "anthropic-beta", "openai-beta")
_OF_THE_WIRE = ("content-length", "content-encoding", "transfer-encoding")
# Of an answer's headers, these are not stored. They would be false on a replay, or hold a credential.
_PASSING = re.compile("connection|keep-alive|date|server|via|vary|alt-svc|cf-.*|.*(?:ratelimit|security|cookie).*")
_GRANT = re.compile(r"(?i)(?:access|refresh|id|auth|session|bearer)_?token|client_?secret|api_?key|jwt")
_GRANT_DEPTH = 3
_LONG_WORD = re.compile(r"[!-~]{16,}")  # A bare `token` may also be a piece of text.


class Request:
    """Its body has been read."""

    def __init__(self, http: httpx2.Request) -> None:
        self.http = http
        self.path = http.url.path
        self.json = parse(http.content) if http.content[:64].lstrip()[:1] in (b"{", b"[") else None
        self.fields: dict[str, Any] = self.json if isinstance(self.json, dict) else {}
        self.is_form = http.headers.get("content-type", "").startswith("multipart/")
        named = _MODEL_IN_FORM.search(http.content) if self.is_form else None
        self.model = named[2].decode(errors="replace") if named else protocols.model_in(self.path, self.fields)
        self._files = 0

    @cached_property
    def digest(self) -> str:
        """It leaves out the headers, and a form's boundary, which is new each time."""
        body = self.http.content
        if boundary := self.http.headers.get("content-type", "").partition("boundary=")[2]:
            body = body.replace(boundary.encode(), b"")
        return hashlib.sha256(f"{self.http.method} {self.http.url} ".encode() + body).hexdigest()

    @cached_property
    def shown(self) -> str:
        """Its body as JSON for the record, without credentials or files."""
        if self.json is not None:
            text = dumps(self._shortened(self.json, MAX_DEPTH))
        elif self.is_form:
            text = dumps(left_out(len(self.http.content)))
        else:
            text = dumps(mask(as_text(self.http.content)) or None)
        return text

    @cached_property
    def size(self) -> int:
        """In characters, as a measure of its tokens."""
        form = len(self.http.content) // _FORM_BYTES if self.is_form else 0
        return len(self.shown) + self._files * _FILE_SIZE + form

    def for_record(self, sent: httpx2.Request) -> str:
        if len(self.shown) > REQUEST_LIMIT:
            return dumps(left_out(len(self.shown)))
        return _without_keys(self.shown.encode(), self.http, sent).decode()

    @cached_property
    def with_usage(self) -> dict[str, Any] | None:
        return protocols.asking_for_usage(self.path, self.fields)

    @property
    def asks_a_model(self) -> bool:
        """Only such a call surely has a price, and a lower one in a batch."""
        return bool(self.model) and not protocols.is_free(self.path)

    @property
    def repeats_key(self) -> bool:
        """Whether its body holds the key from its headers."""
        return _without_keys(self.http.content, self.http) != self.http.content

    def to_own(self) -> httpx2.Request:
        """As the SDK made it, unless its stream must be asked for its usage."""
        if self.with_usage is None:
            return self.http
        headers = [(name, value) for name, value in self.http.headers.multi_items() if name != "content-length"]
        return self._rebuilt(self.http.url, headers, dumps(self.with_usage).encode())

    def to_fallback(self, own: Provider, fallback: Provider) -> httpx2.Request:
        """With the fallback's address, model and key, and nothing else that could be a credential."""
        url, fields = self.http.url.copy_with(username=None, password=None), self.with_usage or self.fields
        params = [(name, value) for name, value in url.params.multi_items() if mask(f"?{name}=x") == f"?{name}=x"]
        path = protocols.with_model(self.path, fallback.model) if fallback.model else self.path
        if fallback.url:
            base = httpx2.URL(own.url or "").path.rstrip("/")
            rest = path.removeprefix(base) if base and path.startswith(base) else protocols.endpoint(path) or path
            url = httpx2.URL(fallback.url)
            path, params = url.path.rstrip("/") + rest, [*(dict(params) | dict(url.params)).items()]
        headers = [(name, self.http.headers[name]) for name in _PLAIN_HEADERS if name in self.http.headers]
        if key := fallback.key():
            # Azure's `api-key` stands beside a bearer's, and is only Azure's.
            named = [name for name in _KEY_HEADERS if name in self.http.headers]
            headers += [(name, key) for name in named]
            headers += [("authorization", f"Bearer {key}")] if named in ([], ["api-key"]) else []
        if "api_key" in fields:
            fields = fields | {"api_key": key}
        if fallback.model and "model" in fields:
            fields = fields | {"model": fallback.model}
        content = self.http.content if fields is self.fields else dumps(fields).encode()
        if (model := fallback.model) and self.is_form:
            content = _MODEL_IN_FORM.sub(lambda found: found[1] + model.encode(), content, 1)
        return self._rebuilt(url.copy_with(path=path, params=params or None), headers, content)

    def _rebuilt(self, url: httpx2.URL, headers: list[tuple[str, str]], content: bytes) -> httpx2.Request:
        extensions = {**self.http.extensions, FIRST_URL: url}
        return httpx2.Request(self.http.method, url, headers=headers, content=content, extensions=extensions)

    def _shortened(self, value: Any, depth: int, name: str = "") -> Any:
        if isinstance(value, str):
            if len(value) <= _LONG:
                return next(iter(mask({name: value}).values()))
            if not _FILE.fullmatch(value):
                return mask(value) if value.startswith("http") else value
            self._files += 1
            return left_out(len(value) * 3 // 4)
        if isinstance(value, dict | list) and not depth:
            return "[nested too deeply to show]"
        if isinstance(value, dict):
            return {key: self._shortened(each, depth - 1, key) for key, each in value.items()}
        return [self._shortened(each, depth - 1) for each in value] if isinstance(value, list) else value


def answer_to(sent: httpx2.Request, response: httpx2.Response) -> Answer:
    """The response, without the request's key if it repeats that."""
    headers = {name: value for name, value in response.headers.items() if name not in _OF_THE_WIRE}
    return Answer(response.status_code, headers, _without_keys(response.content, sent))


def for_storing(answer: Answer, sent: httpx2.Request) -> str:
    kept = {
        name: value
        for name, value in answer.headers.items()
        if not (_PASSING.fullmatch(name) or _NAMES_A_KEY.fullmatch(name))
    }
    return Answer(answer.status, parse(_without_keys(dumps(kept).encode(), sent)), answer.body).dump()


def holds_credential(answer: Answer) -> bool:
    """Whether it is the answer to a sign-in."""
    return _grants(answer.json, _GRANT_DEPTH)


def _grants(fields: object, depth: int) -> bool:
    return isinstance(fields, dict) and any(
        _GRANT.fullmatch(name) or (name.lower() == "token" and _LONG_WORD.fullmatch(value))
        if isinstance(value, str)
        else depth and _grants(value, depth - 1)
        for name, value in fields.items()
    )


def _without_keys(text: bytes, *requests: httpx2.Request) -> bytes:
    """Only what is surely a key goes, since a real answer may repeat a placeholder such as "EMPTY", or a `?key=`."""
    for request in set(requests):
        values = [value for name, value in request.headers.raw if _names_a_key(name)]
        for name, value in request.url.params.multi_items() if request.url.query else ():
            if _names_a_key(name.encode()) or (name == "key" and mask(value) != value):
                values.append(value.encode())
        for key in (value.rpartition(b" ")[2] for value in values):
            if len(key) >= 12 and not key.isalpha():
                text = text.replace(key, MASK.encode())
    return text


@lru_cache(1000)
def _names_a_key(name: bytes) -> bool:
    return bool(_NAMES_A_KEY.fullmatch(name.decode("latin-1")))
