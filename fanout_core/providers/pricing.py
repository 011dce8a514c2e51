"""What a call used and what that costs, by the provider's own `prices` or else by the genai-prices list, offline."""

from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from genai_prices import Usage, data_snapshot, types

from fanout_core.providers.estimates import Tokens
from fanout_core.providers.provider import Provider

_BATCH = {"processing": "batch"}  # Where the list has no such price, a batch pays half.


class Cost(NamedTuple):
    """`tokens` is None if the answer has no usage, and `usd` if its price is unknown too."""

    model: str | None
    tokens: Tokens | None
    usd: Decimal | None


def cost_of(provider: Provider, url: str, asked_model: str | None, answer: dict[str, Any], batch: bool = False) -> Cost:
    """`answer` is its protocols.summary. Reasoning counts as output, and cached input has its own price."""
    named = answer.get("model") or answer.get("modelVersion")
    model = named if isinstance(named, str) else asked_model
    if (usage := _usage(url, answer)) is None:
        return Cost(model, None, None)
    about = (answer, answer.get("usage") or {})
    context = {
        name: each[name] for each in about for name in ("service_tier", "speed") if isinstance(each.get(name), str)
    }
    tokens = _tokens(usage)
    return Cost(model, tokens, _dollars(provider, url, (model, asked_model), usage, _BATCH if batch else context))


def by_length(
    provider: Provider, url: str, model: str, asked: dict[str, Any], answer: dict[str, Any]
) -> Decimal | None:
    """The listed price of audio that is heard by the second, or spoken by the character."""
    if model in provider.prices or not (listed := _listed(url, model)):
        return None
    counts, text = answer.get("usage"), asked.get("input")
    seconds = counts.get("seconds") if isinstance(counts, dict) else answer.get("duration")
    with suppress(ValueError, TypeError):
        heard = {"audio_seconds": seconds, "input_audio_seconds": seconds} if seconds else {}
        usage = Usage(**heard, input_characters=len(text) if isinstance(text, str) else 0)
        return listed[1].calc_price(usage, listed[0]).total_price or None
    return None


def expected_usd(
    provider: Provider, url: str, model: str | None, tokens: Tokens, batch: bool = False
) -> Decimal | None:
    usage = Usage(input_tokens=tokens.input, output_tokens=tokens.output, cache_read_tokens=tokens.cached)
    return _dollars(provider, url, (model,), usage, _BATCH if batch else {})


def _tokens(usage: Usage) -> Tokens:
    input, output, cached = (int(usage.reported_value(f"{name}_tokens")) for name in ("input", "output", "cache_read"))
    return Tokens(input + cached if cached > input else input, output, cached)  # Some proxies count the two apart.


def _dollars(
    provider: Provider, url: str, models: tuple[str | None, ...], usage: Usage, context: dict[str, str]
) -> Decimal | None:
    if own := next((provider.prices[model] for model in models if model and model in provider.prices), None):
        input, output, cached = _tokens(usage)
        cost = (input - cached) * own["input"] + cached * own.get("cached_input", own["input"]) + output * own["output"]
        return cost.scaleb(-6) / (2 if context is _BATCH else 1)
    for model in filter(None, models):
        if listed := _listed(url, model):
            with suppress(ValueError):  # Its counts contradict each other.
                price = listed[1].calc_price(usage, listed[0], price_context=context).total_price
                unlisted = context is _BATCH and price == listed[1].calc_price(usage, listed[0]).total_price
                return price / 2 if unlisted else price
    return None


def _usage(url: str, answer: dict[str, Any]) -> Usage | None:
    """A vendor's own reading comes first, since some count cached or reasoning tokens in their own way."""
    counts = answer.get("usage")
    if isinstance(answer.get("usageMetadata"), dict):
        maker, flavor = "google", "default"
    elif not isinstance(counts, dict):
        return None
    elif "prompt_tokens" in counts:
        maker, flavor = "openai", "chat" if counts.get("completion_tokens") is not None else "embeddings"
    elif "cache_read_input_tokens" in counts or "cache_creation_input_tokens" in counts:
        maker, flavor = "anthropic", "default"
    else:
        maker, flavor = "openai", "responses"
    vendor = _vendor(url, None) if maker == "openai" else None
    for reader in filter(None, (vendor, data_snapshot.get_snapshot().find_provider(None, maker, None))):
        with suppress(ValueError, TypeError):
            return _with_hidden_output(reader.extract_usage(answer, api_flavor=flavor)[1], counts)
    total = counts.get("total_tokens") if isinstance(counts, dict) else None
    return Usage(input_tokens=total) if type(total) is int and total >= 0 else None


def _with_hidden_output(usage: Usage, counts: Any) -> Usage:
    """Some vendors count reasoning only in the total."""
    total = counts.get("total_tokens") if isinstance(counts, dict) else None
    tokens = _tokens(usage)
    if type(total) is int and total > tokens.total:
        usage.output_tokens = total - tokens.input
    return usage


@lru_cache(1000)
def _listed(url: str, model: str) -> tuple[types.Provider, types.ModelInfo] | None:
    """At an address that the list lacks, such as a proxy's, a model has its maker's price."""
    vendor = _vendor(url, None) or _vendor(None, model.lower())
    try:
        # The list tells no maker from the names of OpenAI's embeddings and tuned models.
        found = data_snapshot.get_snapshot().find_provider_model(model, vendor, None if vendor else "openai", None)
    except LookupError:
        return None
    return found if found[1].get_prices(datetime.now(UTC)) != types.ModelPrice() else None


@lru_cache(1000)
def _vendor(url: str | None, model: str | None) -> types.Provider | None:
    try:
        return data_snapshot.get_snapshot().find_provider(model, None, url)
    except LookupError:
        return None
