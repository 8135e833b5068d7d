"""What `rillet serve` tells of each call: a line in its log, and Prometheus metrics.

Callers and the upstream choose most of what is told, so all of it is bounded here.
"""

import hashlib
import logging
import re
import time
from collections import Counter as Tally
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from .._endpoints.base import KEY_HEADERS, credentials_in
from .._types.errors import STATUS_OF_TYPE
from .._types.http import Headers, Secrets
from .._types.message import Attempt, total_usage
from .downstream import Downstream
from .relay import Relay

log = logging.getLogger("rillet.serve")

OTHER = "other"
# The more models have a label, the more answers the next one needs. So names that are wrong, or
# that are used once, can never take the last places.
ANSWERS_FOR_A_LABEL = [0] * 25 + [1] * 25 + [3] * 25 + [10] * 25
MAX_TEXT_LENGTH = 256

_MAX_CANDIDATES = 4096
_NAMED_STATUSES = {f"status_{status}" for status in (*STATUS_OF_TYPE.values(), 408, 502, 503)}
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
_TEXT_ESCAPES = str.maketrans({" ": "_", "=": "%3D", '"': "%22"})


class Call:
    """One request of a client's, with all that is sent upstream for it."""

    def __init__(self, client: Downstream) -> None:
        self.client = client
        self.began = time.monotonic()
        self.creates_message = False
        self.relay: Relay | None = None
        """`None` for a request that is refused or passed through."""

    @property
    def attempts(self) -> list[Attempt]:
        return self.relay.attempts if self.relay else []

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
    def __init__(self, caller_salt: str) -> None:
        self.open_calls: set[Call] = set()
        self._salt = caller_salt
        self._models = _ModelLabels()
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
        fields = _fields(call, fingerprint(keys or credentials, self._salt), secrets)
        log.info("%s", _text_line(fields), extra={"fields": fields})

    def _count(self, call: Call, secrets: Secrets) -> None:
        def label(model: str | None) -> str:
            return self._models.label(_shown(model, secrets))

        relay, attempts = call.relay, call.attempts
        for attempt in attempts:
            if attempt.message_id or attempt.outcome == "complete":
                self._models.note_answer(_shown(attempt.model, secrets))
        self._start_at_zero(model := label(relay.model if relay else None))
        self._calls.labels("messages" if call.creates_message else OTHER, model, call.outcome).inc()
        for failed in attempts[:-1]:
            is_odd = failed.outcome.startswith("status_") and failed.outcome not in _NAMED_STATUSES
            cause = "status_other" if is_odd else failed.outcome
            self._retries.labels(label(failed.model), cause).inc()
        for fallback in call.fallbacks:  # only the operator names these
            self._failovers.labels(model, fallback).inc()
        for attempt in attempts:
            for kind, count in _tokens([attempt]).items():
                self._tokens.labels(label(attempt.model), kind).inc(count)
        if relay:
            self._queue_wait.labels(model).observe(relay.watcher.queue_wait)
        if relay and (output_at := relay.body.first_output_at) is not None:
            streamed = "true" if relay.is_streamed else "false"
            self._first_output.labels(model, streamed).observe(output_at - call.began)


class _ModelLabels:
    """A label is never taken back, or Prometheus would store ever more of them over time."""

    def __init__(self) -> None:
        self._labels: set[str] = set()
        self._answers = Tally[str | None]()

    def note_answer(self, model: str | None) -> None:
        if len(self._answers) >= _MAX_CANDIDATES:
            self._answers.clear()
        self._answers[model] += 1

    def label(self, model: str | None) -> str:
        taken = len(self._labels)
        has_room = taken < len(ANSWERS_FOR_A_LABEL)
        if model and has_room and self._answers[model] >= ANSWERS_FOR_A_LABEL[taken]:
            self._labels.add(model)
        return model if model in self._labels else OTHER


def fingerprint(header_values: Iterable[str], salt: str) -> str | None:
    """The same for a key in any header. It is short and slow, to be of little use to a guesser."""
    keys = {_KEY_IN_HEADER.sub(r"\1\2", value) for value in header_values} - {""}
    text = "\n".join(sorted(keys)).encode(errors="backslashreplace")
    return _stretched(hashlib.sha256(text).digest(), salt) if keys else None


@lru_cache(maxsize=16_384)
def _stretched(digest: bytes, salt: str) -> str:
    """It takes a digest so that the cache holds no key."""
    salted = salt.encode(errors="backslashreplace")
    return hashlib.pbkdf2_hmac("sha256", digest, salted, _HASH_ROUNDS, dklen=4).hex()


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
