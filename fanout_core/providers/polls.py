"""Telling a request that only looks at a provider's work from one that begins or buys something.

In doubt it is the latter, since that is replayed and so never paid for twice.
"""

import re
from collections.abc import Iterator

from fanout_core.model.calls import Answer
from fanout_core.providers import protocols
from fanout_core.providers.request import Request

_LOOKS = {"status", "poll", "progress", "result", "results"}
_MAY_LOOK = {"check", "query", "get", "describe", "fetch", "retrieve"}
_HANDLE = re.compile(r"(?:job|task|run|operation|request|query|execution)?_?id")
_UNDER_WAY = re.compile(
    r"(?i)(?:.*_)?(?:(?:pend|runn|process|wait|start|work|pars|convert|validat|finaliz|queue?)ing"
    r"|queued?|(?:in)?progress|(?:not)?started|submitted)"
)
_DEPTH = 3
_MOST_BYTES = 4096  # Of a request that only names what it asks about.


def is_look_up(request: Request, answer: Answer) -> bool:
    """A GET, or a POST that is named as a look is, and brings no id of anything new."""
    http = request.http
    if http.method != "POST":
        return http.method in ("GET", "HEAD")
    if "model" in request.fields or len(http.content) > _MOST_BYTES or "location" in answer.headers:
        return False
    name = f"{request.path} {request.fields.get('method')} {request.fields.get('action')}"
    words = {word.lower() for word in re.findall("[A-Za-z][a-z]*", name)}
    return bool(words & _LOOKS or (words & _MAY_LOOK and is_under_way(answer))) and not _begins(request, answer)


def is_under_way(answer: Answer) -> bool:
    return answer.status == 202 or any(
        _UNDER_WAY.fullmatch(value.replace(" ", "_").replace("-", "_"))
        if field.endswith(("status", "state")) and isinstance(value, str) and len(value) < 100
        else field in ("done", "ready", "finished", "completed") and value is False
        for field, value in _fields(protocols.summary(answer))
    )


def is_pending(request: Request, answer: Answer) -> bool:
    """Whether it is a poll whose answer will not stay true."""
    return is_look_up(request, answer) and is_under_way(answer) and not _begins(request, answer)


def reads(request: Request, answer: Answer, its_id: str) -> bool:
    """Whether the answer is an object that was there before, whose usage is that of its making."""
    edits = request.path.endswith((f"/completions/{its_id}", "/cancel"))
    return (edits or is_look_up(request, answer)) and _names(request, its_id)


def _begins(request: Request, answer: Answer) -> bool:
    ids = [(field, value) for field, value in _fields(answer.json) if field.endswith("id") and value]
    handles = [each for each in ids if _HANDLE.fullmatch(each[0])] or ids
    return bool(handles) and not any(_names(request, value) for _, value in handles)


def _names(request: Request, its_id: object) -> bool:
    text = request.http.url.raw_path + b" " + request.http.content[:_MOST_BYTES]
    return bool(re.search(rf"(?<!\w){re.escape(str(its_id))}(?!\w)", text.decode(errors="replace")))


def _fields(value: object, depth: int = _DEPTH) -> Iterator[tuple[str, object]]:
    for name, each in value.items() if isinstance(value, dict) and depth else ():
        yield name.lower(), each
        yield from _fields(each, depth - 1)
