"""What `rillet serve` tells of each call: a line in its log, and Prometheus metrics.

Callers and the upstream choose most of what is told, so all of it is bounded here.
"""

import hashlib
import logging
import os
import re
import time
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from .._endpoints.base import KEY_HEADERS, credentials_in
from .._types.http import Headers, Secrets, looks_random
from .._types.message import Attempt, total_usage
from .downstream import Downstream
from .relay import Relay

log = logging.getLogger("rillet.serve")

OTHER = "other"
MAX_MODEL_LABELS = 100
# Past these, the server must have answered for a name, so that wrong ones cannot take every label.
FREE_MODEL_LABELS = 25
MAX_TEXT_LENGTH = 256

_BUCKETS = (0.01, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
_TOKEN_KINDS = {
    "input": "input_tokens",
    "output": "output_tokens",
    "cache_read": "cache_read_input_tokens",
    "cache_write": "cache_creation_input_tokens",
}
_MAX_TOKENS = 1 << 32
# A bearer's token, or the key id of a signature, whose other parts change with each request.
_KEY_IN_HEADER = re.compile(r"AWS4-\S+ Credential=([^/]*).*|(?:bearer +)?(.*)", re.I | re.S)
_HASH_ROUNDS = 10_000
# With the shared salt, a reader of the log could test a guess at a key.
_SHARED_SALT, _PRIVATE_SALT = b"rillet", os.urandom(16)
_TEXT_ESCAPES = str.maketrans({" ": "_", "=": "%3D", '"': "%22"})


class Call:
    """One request of a client's, with all that is sent upstream for it."""

    def __init__(self, client: Downstream) -> None:
        self.client = client
        self.began = time.monotonic()
        self.first_output_at: float | None = None
        self.creates_message = False
        self.relay: Relay | None = None
        """`None` for a request that is refused or passed through."""

    @property
    def attempts(self) -> list[Attempt]:
        return self.relay.log.attempts if self.relay else []

    @property
    def fallbacks(self) -> list[str | None]:
        """The models that were asked in place of the caller's."""
        own = self.relay and self.relay.model
        return list(dict.fromkeys(each.model for each in self.attempts if each.model != own))

    @property
    def outcome(self) -> str:
        was_mended = len(self.attempts) > 1 or self.fallbacks
        return self.client.ending or ("recovered" if was_mended else "ok")


class Reporter:
    def __init__(self) -> None:
        self.open_calls: set[Call] = set()
        # A label is never taken back, or Prometheus would store ever more of them over time.
        self._models: set[str] = set()
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self._registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        ours: dict[str, Any] = {"namespace": "rillet", "registry": registry}
        self._calls = Counter("calls", "Calls that ended", ["route", "model", "outcome"], **ours)
        self._retries = Counter("retries", "Requests after a failure", ["model", "cause"], **ours)
        self._failovers = Counter("failovers", "Calls that moved", ["model", "fallback"], **ours)
        self._tokens = Counter("tokens", "Tokens that were reported", ["model", "kind"], **ours)
        in_flight = Gauge("calls_in_flight", "Calls that have not ended", **ours)
        in_flight.set_function(self.open_calls.__len__)
        queued = Gauge("calls_queued", "Calls that wait under a rate limit", **ours)
        queued.set_function(self._count_queued)
        ours["buckets"] = _BUCKETS
        self._first_output = Histogram(
            "time_to_first_output_seconds", "Pings are no output", ["model", "streamed"], **ours
        )
        self._queue_wait = Histogram("queue_wait_seconds", "Of a whole call", ["model"], **ours)
        self._start_at_zero(OTHER)

    def _start_at_zero(self, model: str) -> None:
        """Prometheus's `increase` misses the step from no series to 1."""
        for outcome in ("ok", "recovered", "failed", "abandoned"):
            self._calls.labels("messages", model, outcome)

    def _count_queued(self) -> int:
        return sum(call.relay.watcher.is_queued for call in self.open_calls if call.relay)

    def metrics(self) -> tuple[str, bytes]:
        """A content type, and the page."""
        page = prometheus_client.generate_latest(self._registry)
        return prometheus_client.CONTENT_TYPE_LATEST, page

    def report(self, call: Call) -> None:
        """Once for each call, when it has ended."""
        self.open_calls.discard(call)
        request = call.client.request
        credentials = credentials_in(request.headers, request.query)
        keys = [key for name in KEY_HEADERS for key in request.headers.getall(name, ())]
        secrets = Secrets([*credentials, *(key.rpartition(" ")[2] for key in keys)])
        self._count(call, secrets)
        fields = _fields(call, fingerprint(keys or credentials), secrets)
        log.info("%s", _text_line(fields), extra={"fields": fields})

    def _count(self, call: Call, secrets: Secrets) -> None:
        relay, attempts = call.relay, call.attempts
        answered = {one.model for one in attempts if one.message_id or one.outcome == "complete"}

        def label(model: str | None) -> str:
            room = MAX_MODEL_LABELS if model in answered else FREE_MODEL_LABELS
            if (name := _shown(model, secrets)) and len(self._models) < room:
                self._models.add(name)
            return name if name in self._models else OTHER

        self._start_at_zero(model := label(relay.model if relay else None))
        self._calls.labels("messages" if call.creates_message else OTHER, model, call.outcome).inc()
        for failed in attempts[:-1]:
            self._retries.labels(label(failed.model), failed.outcome).inc()
        for fallback in call.fallbacks:  # only the operator names these
            self._failovers.labels(model, fallback).inc()
        for attempt in attempts:
            for kind, count in _tokens([attempt]).items():
                self._tokens.labels(label(attempt.model), kind).inc(count)
        if relay:
            self._queue_wait.labels(model).observe(relay.watcher.queue_wait)
        if relay and call.first_output_at is not None:
            streamed = "true" if relay.stream else "false"
            self._first_output.labels(model, streamed).observe(call.first_output_at - call.began)


def fingerprint(header_values: Collection[str]) -> str | None:
    """The same for a key in any header. It is short and slow, to be of little use to a guesser."""
    keys = {_KEY_IN_HEADER.sub(r"\1\2", value) for value in header_values} - {""}
    text = "\n".join(sorted(keys)).encode(errors="backslashreplace")
    salt = _PRIVATE_SALT if any(map(_may_be_guessed, header_values)) else _SHARED_SALT
    return _stretched(hashlib.sha256(text).digest(), salt) if keys else None


def _may_be_guessed(header_value: str) -> bool:
    is_login = header_value.lower().startswith("basic ")  # whose base64 only looks random
    return is_login or (bool(header_value) and not looks_random(header_value))


@lru_cache(maxsize=16_384)
def _stretched(digest: bytes, salt: bytes) -> str:
    """It takes a digest so that the cache holds no key."""
    return hashlib.pbkdf2_hmac("sha256", digest, salt, _HASH_ROUNDS, dklen=4).hex()


def _tokens(attempts: list[Attempt]) -> dict[str, int]:
    usage = total_usage(attempts)
    counts = {kind: usage.get(name) for kind, name in _TOKEN_KINDS.items()}
    return {kind: n for kind, n in counts.items() if type(n) is int and 0 < n < _MAX_TOKENS}


def _shown(text: str | None, secrets: Secrets) -> str | None:
    return text and secrets.quote(text, MAX_TEXT_LENGTH)


def _fields(call: Call, caller: str | None, secrets: Secrets) -> dict[str, Any]:
    """They have no query or error text, which may be secret."""
    client, relay, attempts = call.client, call.relay, call.attempts
    response, model = client.response, relay.model if relay else None
    ids = [attempt.request_id for attempt in attempts]
    if not relay and response is not None:
        ids = [Headers(response.headers.items()).request_id]
    request_ids = [_shown(each, secrets) for each in ids if each]
    last_model, tokens = attempts[-1].model if attempts else model, _tokens(attempts)
    return {
        "method": _shown(client.request.method, secrets),
        "path": _shown(client.request.rel_url.raw_path, secrets),
        "model": _shown(model, secrets),
        "status": None if response is None else response.status,
        "requests": len(attempts) if relay else None,
        "failover": last_model if last_model != model else None,
        "seconds": round(time.monotonic() - call.began, 3),
        **{f"{kind}_tokens": tokens.get(kind) for kind in _TOKEN_KINDS},
        "usage": "incomplete" if any(attempt.usage.incomplete for attempt in attempts) else None,
        "failures": [attempt.outcome for attempt in attempts if attempt.outcome != "complete"],
        "request_id": request_ids[-1] if request_ids else None,
        "request_ids": request_ids,
        "ended": client.trouble or None,
        "outcome": call.outcome,
        "caller": caller,
        "user_id": _shown(relay.user_id if relay else None, secrets),
    }


def _text_line(fields: dict[str, Any]) -> str:
    shown = fields | {
        "status": fields["status"] or "none",
        "seconds": f"{fields['seconds']:.2f}s",
        "failures": ",".join(fields["failures"]) or None,
        "caller": fields["caller"] or "none",
    }
    labels = {"method": "", "path": "", "seconds": "time="}
    return " ".join(
        labels.get(name, f"{name}=") + str(value).translate(_TEXT_ESCAPES)
        for name, value in shown.items()
        if value is not None and name not in ("request_ids", "user_id")
    )
