"""The processes of the rows on rate limits and outages: a strict server, and a crowd of callers."""

from typing import Literal, NamedTuple

ANSWER = "Here is the answer."
SECONDS_TO_ANSWER = 0.3
BYTES_PER_TOKEN = 3.5


class Rules(NamedTuple):
    """A server's token bucket. With no `rate` it has none."""

    rate: float = 0
    burst: float = 0
    counts_tokens: bool = False
    """If so, it also sends the rate-limit headers."""
    outage: float = 0
    """For so many seconds from the first request, it answers 529."""
    strays: float = 0
    """The share of requests that get a 429 at random, with `retry-after: 2`."""


class Crowd(NamedTuple):
    """The calls of one process."""

    contender: str
    url: str
    sizes: list[int]
    """Of each call's prompt, in bytes."""
    shell: Literal["tasks", "threads"] = "tasks"
    seconds_apart: float = 0
    second_url: str | None = None
    requests_per_minute: float | None = None
    redis: str | None = None
    at_once: int | None = None
    """How many calls may be open, if not all."""
