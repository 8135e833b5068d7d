"""The size of a request's prompt, and the part of it that a prompt cache would hold."""

from collections.abc import Iterator
from hashlib import sha256
from time import monotonic
from typing import NamedTuple

from .._core.spec import blocks_in
from .._json import Json, as_object, dump_json, objects_in
from ._validation import essence, turns_of, unmarked

BYTES_PER_TOKEN = 4
_MOST_MARKS = 4
_LOOK_BACK = 20
_LEAST_TOKENS = 1024
_SECONDS = {"5m": 300, "1h": 3600}


def count_tokens(value: object) -> int:
    """A rough count, by size."""
    return max(1, len(dump_json(value)) // BYTES_PER_TOKEN)


class _Prefix(NamedTuple):
    """A prompt, up to and with one block."""

    digest: bytes
    tokens: int
    mark: Json


class Prompt:
    def __init__(self, request: Json) -> None:
        self.prefixes: list[_Prefix] = []
        digest, self.tokens = sha256(dump_json(request.get("model"))), 0
        for setting, block in _blocks(request):
            digest.update(essence([setting, block]))
            self.tokens += count_tokens(unmarked(block))
            mark = as_object(block.get("cache_control"))
            self.prefixes.append(_Prefix(digest.digest(), self.tokens, mark))
        marks = sum(bool(prefix.mark) for prefix in self.prefixes)
        if (mark := as_object(request.get("cache_control"))) and self.prefixes:
            marks, self.prefixes[-1] = marks + 1, self.prefixes[-1]._replace(mark=mark)
        self.has_too_many_marks = marks > _MOST_MARKS


def _blocks(request: Json) -> Iterator[tuple[object, Json]]:
    """In the cache's order, each with whatever else its entry depends on."""
    for tool in objects_in(request.get("tools")):
        yield "tool", tool
    for block in blocks_in({"content": request.get("system")}):
        yield "system", block
    for turn in turns_of(request):
        for block in turn.blocks:
            yield [turn.role, request.get("tool_choice"), request.get("thinking")], block


class PromptCache:
    def __init__(self) -> None:
        self._expiry: dict[bytes, float] = {}

    def input_usage(self, prompt: Prompt) -> Json:
        """Reads the longest prefix that is within reach of a mark, and writes one at each mark."""
        prefixes, now = prompt.prefixes, monotonic()
        marks = [at for at, prefix in enumerate(prefixes) if prefix.mark]
        marks = [at for at in marks if prefixes[at].tokens >= _LEAST_TOKENS]
        if not marks:
            return {"input_tokens": prompt.tokens}
        near = [prefix for at in marks for prefix in prefixes[max(at + 1 - _LOOK_BACK, 0) : at + 1]]
        hits = [prefix for prefix in near if self._expiry.get(prefix.digest, 0) > now]
        read = cached = max((prefix.tokens for prefix in hits), default=0)
        written = dict.fromkeys(_SECONDS, 0)
        for prefix in [*hits, *(prefixes[at] for at in marks)]:
            ttl = prefix.mark.get("ttl", "5m")
            written[ttl] += max(prefix.tokens - cached, 0)
            cached = max(cached, prefix.tokens)
            known = self._expiry.get(prefix.digest, 0)
            self._expiry[prefix.digest] = max(known, now + _SECONDS[ttl])
        return {
            "input_tokens": prompt.tokens - cached,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": cached - read,
            "cache_creation": {f"ephemeral_{ttl}_input_tokens": written[ttl] for ttl in written},
        }
