"""One call to an OpenAI-compatible chat endpoint, and what each kind of answer means."""

import json
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fanout_core import PermanentError, Provider

from .params import Questions
from .prompt import read_content
from .refusals import MAX_RESPONSE_BYTES, parsed, refusal_in
from .settings import Settings

# Few servers have a code for it.
_ABOUT_LENGTH = re.compile(
    r"context[ _](length|size|window)|too long|request too large|exceed(s|ed)? .{0,40}(token|max length)"
    r"|range of input length|reduce the length|maximum (prompt|model) length",
    re.I,
)
_ABOUT_THE_FORMAT = re.compile("response_format|schema|grammar|json_object", re.I)
_ABOUT_THE_BOUND = re.compile("max_(completion_|new_)?tokens|in the completion|output tokens")
# Bytes of a prompt that fit in any context.
_ALWAYS_FITS = 6000
# What each server and model has asked to have changed in a request. None leaves an argument out.
_changes: dict[tuple[str, ...], dict[str, Any]] = {}


class MalformedAnswer(Exception):
    """The answer is not the JSON that was asked for. It is transient: the next one may be."""


class TooLong(Exception):
    """A shorter text may do. `fits` is about how many characters would, and `overran` blames the answer's length."""

    def __init__(self, message: str, fits: int | None = None, overran: bool = False) -> None:
        super().__init__(message)
        self.fits, self.overran = fits, overran
        setting = "raise FANOUT_LLM_MAX_OUTPUT_TOKENS" if overran else "give the model a larger context"
        self.advice = f"{setting}, or ask for fewer fields"


@dataclass
class Completion:
    """An answer that the server gave, and so charges for."""

    request: dict[str, Any]
    body: bytes
    settings: Settings

    def __post_init__(self) -> None:
        self._reply = parsed(self.body)
        self._read, self._written = self._usage("prompt_tokens"), self._usage("completion_tokens")
        # With no figures from the server, a budget still needs some.
        self.tokens_in = self._read or sum(len(each["content"].encode()) for each in self.request["messages"]) // 4
        self.tokens_out = len(self.body) // 4 if self._written is None else self._written
        # Some servers leave a model's reasoning out of all but the total.
        self.tokens_out = max(self.tokens_out, (self._usage("total_tokens") or 0) - self.tokens_in)

    @property
    def has_usage(self) -> bool:
        return self._read is not None or self._usage("total_tokens") is not None

    @property
    def met_its_bound(self) -> bool:
        """Whether it was stopped by a bound that is lower than the one in the settings."""
        bound = self.request.get("max_tokens") or self.request.get("max_completion_tokens")
        with suppress(LookupError, TypeError):
            if bound and bound < self.settings.llm_max_output_tokens and 2 * self.tokens_out > bound:
                return bool(self._reply["choices"][0]["finish_reason"] == "length")
        return False

    @property
    def doubt(self) -> str | None:
        """Why the model may not have seen all of the prompt, though no cut is certain."""
        prompt = " ".join(word for each in self.request["messages"] for word in each["content"].split())
        read = self._read or 0
        if len(prompt.encode()) < _ALWAYS_FITS:
            return None
        if not read:
            return "it does not say how much it read"
        # Plain English has about five characters to a token, and contexts have round sizes.
        if len(prompt) > 6 * read or any(read > 2000 and (read + 2) % step <= 6 for step in (1000, 1024)):
            return f"it says that it read {read:,} tokens"
        # Ollama drops the start of the prompt when the answer reaches the end of the context.
        crossed = any(read < 2**power < read + self.tokens_out for power in range(11, 21))
        is_ollama = self._reply.get("system_fingerprint") == "fp_ollama"
        return "the answer may have run past the end of its context" if crossed and is_ollama else None

    def said(self, questions: Questions) -> dict[str, dict[str, Any]]:
        """Each field's `value` and `quote`, or an error that says why the answer is of no use."""
        if len(self.body) > MAX_RESPONSE_BYTES:
            raise TooLong(f"the LLM's answer is over {MAX_RESPONSE_BYTES // 1024} KiB", overran=True)
        # No context is this small. Such a count leaves out what the server had cached.
        if self._read and self._read >= 256 and _was_cut(self.request["messages"][-1]["content"], self._read):
            raise TooLong(f"the LLM's server cut the prompt to {self._read:,} tokens", fits=2 * self._read)
        try:
            choice = self._reply["choices"][0]
            message, ending = choice.get("message") or {}, choice.get("finish_reason")
            if message.get("refusal") or str(ending).startswith("content_filter"):
                raise PermanentError(f"the LLM declined: {self.settings.quote(message.get('refusal') or ending)}")
            if ending == "length":
                # An answer that stopped well short of the bound met the end of the context.
                overran = self._written is None or 2 * self._written > self.settings.llm_max_output_tokens
                raise TooLong("the LLM ran out of tokens before its answer ended", overran=overran)
            return read_content(message["content"], questions)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            shown = self.settings.quote(self.body.decode(errors="replace"))
            raise MalformedAnswer(f"the LLM's answer is not a JSON object with every field: {shown}") from None

    def _usage(self, name: str) -> int | None:
        count = usage.get(name) if isinstance(usage := self._reply.get("usage"), dict) else None
        return count if type(count) is int and 0 <= count < 10**9 else None


async def complete(
    provider: Provider, request: dict[str, Any], settings: Settings, idempotency_key: str, room: int
) -> Completion:
    """Send the request, for an answer of at most `room` tokens, in the form that this server takes."""
    # A server may take one task's schema and refuse another's.
    asked = (settings.llm_server, settings.llm_model, json.dumps(request.get("response_format")))
    changes = dict(_changes.get(asked, {}))
    bound: str | None = "max_completion_tokens" if "max_tokens" in changes else "max_tokens"
    while True:
        # Ollama would use a temperature of 1.
        whole = request | {"temperature": 0} | changes | ({bound: room} if bound else {})
        sent = {name: value for name, value in whole.items() if value is not None}
        status, body = await _post(provider, sent, settings, idempotency_key)
        if not (refusal := refusal_in(status, body, settings)):
            if changes:
                _changes[asked] = changes
            return Completion(sent, body, settings)
        # OpenRouter puts the reason in `metadata`.
        reason, is_400 = (
            f"{refusal.body['message']} {refusal.body.get('metadata', '')}",
            refusal.status_code in (400, 422),
        )
        too_long = bool(_ABOUT_LENGTH.search(reason) or refusal.body.get("code") == "context_length_exceeded")
        if is_400 and bound == "max_tokens" and "max_completion_tokens" in reason and not too_long:
            changes["max_tokens"], bound = None, "max_completion_tokens"
        elif is_400 and bound and _ABOUT_THE_BOUND.search(reason):
            bound = None  # The model has less room than the bound, and that now ends the answer.
        elif is_400 and (change := _change_for(reason, sent)):
            changes |= change
        elif (is_400 and too_long) or refusal.status_code == 413:
            raise TooLong(str(refusal)) from refusal
        else:
            raise refusal


def _change_for(reason: str, sent: dict[str, Any]) -> dict[str, Any] | None:
    """How to do without what was refused. The prompt asks for the same JSON, and every answer is checked anyway."""
    if "temperature" in reason and "temperature" in sent:
        return {"temperature": None}
    if "enable_thinking" in reason and "enable_thinking" not in sent:
        return {"enable_thinking": False}
    if _ABOUT_THE_FORMAT.search(reason) and "response_format" in sent:
        return {
            "response_format": {"type": "json_object"} if sent["response_format"]["type"] == "json_schema" else None
        }
    return None


def _was_cut(text: str, tokens: int) -> bool:
    """Whether a server that says it read this many tokens dropped some of the text, as Ollama does in silence."""
    words = len(re.findall(r"(?<!\S)\W{0,3}\w", text))
    # Chinese, Japanese and Thai have no spaces, and a token seldom averages more than three of their characters.
    unspaced = len(re.findall("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]", text))
    # A small cut hides in the estimate. But contexts are powers of two, and a cut prompt fills one, or half of one.
    return tokens < 0.9 * max(words, unspaced / 3) or any(-2 <= tokens - 2**power <= 4 for power in range(11, 21))


async def _post(provider: Provider, request: dict[str, Any], settings: Settings, item_key: str) -> tuple[int, bytes]:
    """The provider waits out 429s and outages, so what comes back is an answer or a refusal for good."""
    from .transport import client_of  # Here, so that the app imports quickly.

    settings.require_llm()
    address, mark, query = settings.llm_base_url.partition("?")
    content = json.dumps(request)
    headers = {"Content-Type": "application/json", "Idempotency-Key": str(uuid.uuid5(uuid.UUID(item_key), content))}
    if settings.llm_api_key:
        headers["Authorization"] = f"Bearer {settings.llm_api_key.get_secret_value()}"
    url = f"{address}/chat/completions{mark}{query}"
    response = await client_of(provider, settings).post(url, content=content, headers=headers)
    return response.status_code, response.content
