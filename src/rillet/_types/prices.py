"""List prices, from the data that comes with `genai-prices`. Nothing is fetched."""

from decimal import Decimal

from .._json import Json, as_object, objects_in

INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_PROVIDERS = {"aws.bedrock": "aws", "gcp.vertex_ai": "google"}


def price(usage: Json, model: object, provider: str | None) -> Decimal | None:
    """Of one request, in US dollars. `None` if a price is unknown, as without the extra."""
    # A compaction, an advisor and a fallback are each reported apart, with their own model.
    parts = objects_in(usage.get("iterations"))
    lists_all = any(part.get("type") in ("message", "fallback_message") for part in parts)
    parts.append({"server_tool_use": usage.get("server_tool_use")} if lists_all else usage)
    total = Decimal(0)
    for part in parts:
        if any((counts := _counts(part)).values()):
            cost = _look_up(counts, part.get("model") or model, provider, usage.get("speed"))
            if cost is None:
                return None
            total += cost
    return total


def _look_up(
    counts: dict[str, int], model: object, provider: str | None, speed: object
) -> Decimal | None:
    try:
        from genai_prices import Usage, calc_price

        return calc_price(
            Usage(**counts),
            str(model),
            provider_id=_PROVIDERS.get(str(provider), "anthropic"),
            price_context={"speed": "fast"} if speed == "fast" else None,
        ).total_price
    except (ImportError, LookupError):
        return None


def _counts(usage: Json) -> dict[str, int]:
    written = count(usage, "cache_creation_input_tokens")
    for_an_hour = count(usage.get("cache_creation"), "ephemeral_1h_input_tokens")
    return {
        "input_tokens": all_input(usage),
        "cache_read_tokens": count(usage, "cache_read_input_tokens"),
        "cache_write_tokens": written,
        "cache_write_1h_tokens": min(for_an_hour, written),
        "output_tokens": count(usage, "output_tokens"),
        "web_searches": count(usage.get("server_tool_use"), "web_search_requests"),
    }


def all_input(usage: Json) -> int:
    """With the tokens that were read from the cache or written to it."""
    return sum(count(usage, name) for name in INPUT_COUNTS)


def count(counts: object, name: str) -> int:
    """0 for whatever a server has sent in place of a count."""
    value = as_object(counts).get(name)
    return value if type(value) is int and value > 0 else 0
