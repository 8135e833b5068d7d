"""A server that does what the fuzzer's bytes say: real events in any order, spoiled at any depth.

Bytes mutated blindly would nearly always fail as JSON, and never reach the rules behind it.
"""

import json
import re

from rillet._core.steps import Clock, Read, Send, Sleep, TransportFailure
from rillet._types.http import Headers, Response

_STORY = "The river left the hills in March, and crossed two counties under a low grey sky. "
_TEXTS = (
    _STORY,
    _STORY[:45],
    _STORY[45:],
    "",
    " ",
    "\n\n",
    "ha" * 30,
    "河",
    '"',
    "\ud83c",
    "\udf0a",
    "```python\n",
    "Sorry, I was cut off.",
    "</anchor>",
)
_FRAGMENTS = ('{"a": ', '"b', '"', "}", "[1, ", "]", "12", "\\", "u00e9", "tru", "{}", "[" * 250)
_REASONS = ("end_turn", "tool_use", "max_tokens", "refusal", "pause_turn", "network_error", None)
_ERRORS = ("overloaded_error", "rate_limit_error", "invalid_request_error", "new_error")
_CAUSES = ("No", "prompt is too long", "Too many requests", '{"error": {"code": "400"}}', "<h1>")
_BLOCKS = (
    {"type": "text", "text": ""},
    {"type": "text", "text": _STORY, "citations": [{"type": "char_location"}]},
    {"type": "thinking", "thinking": "", "signature": ""},
    {"type": "redacted_thinking", "data": "x"},
    {"type": "tool_use", "id": "a", "name": "save", "input": {}},
    {"type": "tool_use", "id": "b", "name": "save", "input": {"n": 1}},
    {"type": "tool_use", "id": "a", "name": "load", "input": {}},
    {"type": "tool_use", "id": "", "name": "save", "input": {}},
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
    {"type": "mcp_tool_use", "id": "m", "name": "deploy", "input": {}},
    {"type": "compaction", "content": None},
    {"type": "fallback", "to": {"model": "other"}},
    {"type": "new_block", "input": {}},
)
_KEYS = (
    *("type", "index", "id", "text", "thinking", "signature", "partial_json", "input", "content"),
    *("citation", "citations", "delta", "message", "usage", "stop_reason", "stop_details", "error"),
    *("content_block", "incomplete", "replayed", "model", "role", "status", "details", "new"),
    *("name", "code", "metadata", "cause", "detail", "choices", "container"),
)
_JUNK = (
    *(None, True, False, 0, 1, -1, 429, 10**30, 1.5, float("nan"), "", "0", "²", "x", "\ud800"),
    *([], {}, [None], [[]], [{}], {"type": None}, {"type": "text"}, {"\udc00": 1}, "text"),
    *("tool_use", "text_delta", "message_stop", "rewind", "error", "end_turn"),
)
_STATUSES = (*[200] * 10, 204, 302, 400, 401, 429, 500)
_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry", "date", "content-type", "location")
_HEADER_VALUES = ("1", "-1", "nan", "inf", "1e9", "true", "false", "Fri, 15 Jan 2027 08:00:00 GMT")
_ANCHOR = re.compile(r"<anchor>(.*)</anchor>", re.DOTALL)


class Choices:
    """The fuzzer's bytes, read in order. Past their end, every choice is the first."""

    def __init__(self, data):
        self._data, self._at = data, 0

    @property
    def spent(self):
        return self._at >= len(self._data)

    def some_bytes(self, count):
        self._at += count
        return self._data[self._at - count : self._at]

    def below(self, limit):
        return int.from_bytes(self.some_bytes(1)) % limit

    def among(self, options):
        return options[self.below(len(options))]


class HostileServer:
    def __init__(self, choices):
        self._choose = choices
        self._now = 0.0
        self._anchor = ""
        self._index = 0
        self.clock = Clock(lambda: self._now, lambda: self._now, lambda: 0.5)

    def perform(self, step):
        if isinstance(step, Read):
            return self._read(step.deadlines.begin_read())
        if isinstance(step, Send):
            return self._open(json.loads(step.request.body))
        if isinstance(step, Sleep):
            self._now = max(self._now, step.until)
        return None

    def _open(self, request):
        choose = self._choose
        if choose.spent:
            return TransportFailure("certificate")  # final, so that no time goes on empty retries
        asked = _ANCHOR.search(str(request["messages"][-1]["content"]))
        self._anchor, self._index = asked[1] if asked else "", 0
        status, headers = choose.among(_STATUSES), []
        for _ in range(0 if status == 200 else choose.below(3)):
            value = choose.among(_HEADER_VALUES) + self._noise().decode("latin-1")
            headers.append((choose.among(_HEADERS), value))
        return Response(status, Headers(headers))

    def _read(self, give_up):
        choose = self._choose
        match 0 if choose.spent else choose.below(24):
            case 0:
                return b""
            case 1:
                return TransportFailure("dropped")
            case 2:
                self._now = give_up
                return TransportFailure("deadline")
            case 3:
                return self._noise()
            case 4:
                return self._json(choose.among((self._message, self._error))())
            case 5:
                frame, at = self._frame(), choose.below(256)
                return frame[:at] + self._noise() + frame[at + choose.below(256) :]
            case 6:
                return b"".join(self._frame() for _ in range(4))
        return self._frame()

    def _noise(self):
        return self._choose.some_bytes(self._choose.below(16))

    def _frame(self):
        event = self._event()
        return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), self._json(event))

    def _json(self, value):
        for _ in range(self._choose.among((0, 0, 0, 0, 0, 1, 1, 2))):
            value = self._spoiled(value)
        return json.dumps(value).encode()

    def _spoiled(self, value):
        choose = self._choose
        if isinstance(value, list) and value and choose.below(4):
            return [*value[:-1], self._spoiled(value[-1])]
        if not (isinstance(value, dict) and value and (how := choose.below(8))):
            return choose.among(_JUNK)
        if how < 3:
            return value | {choose.among(_KEYS): choose.among(_JUNK)}
        key = choose.among(list(value))
        if how == 3:
            return {other: item for other, item in value.items() if other != key}
        return value | {key: self._spoiled(value[key])}

    def _event(self):
        choose = self._choose
        match choose.below(12):
            case 0:
                return {"type": "message_start", "message": self._message()}
            case 1 | 2:
                self._index += choose.among((1, 1, 0, -1))
                return self._block_event("start", content_block=choose.among(_BLOCKS))
            case 3:
                return self._block_event("stop", **choose.among(({}, {}, {"incomplete": True})))
            case 4:
                delta = {"stop_reason": choose.among(_REASONS), "stop_sequence": None}
                return {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 9}}
            case 5:
                kind = choose.among(("message_stop", "ping", "new_event", "retry", "restart", ""))
                return {"type": kind} if kind else self._message()
            case 6:
                return self._error()
        return self._block_event("delta", delta=self._delta())

    def _block_event(self, kind, **fields):
        index = self._index - self._choose.among((1, 1, 1, 1, 2, 0))
        return {"type": f"content_block_{kind}", "index": index, **fields}

    def _delta(self):
        choose = self._choose
        match choose.below(10):
            case 0:
                return {"type": "thinking_delta", "thinking": choose.among(_TEXTS)}
            case 1:
                return {"type": "signature_delta", "signature": "signed"}
            case 2:
                return {"type": "citations_delta", "citation": {"type": "char_location"}}
            case 3:
                return {"type": choose.among(("compaction_delta", "new_delta")), "content": "x"}
            case 4 | 5:
                fragment = choose.among((*_FRAGMENTS, "")) or self._noise().decode("latin-1")
                return {"type": "input_json_delta", "partial_json": fragment}
            case 6:
                return {"type": "text_delta", "text": self._anchor}
        return {"type": "text_delta", "text": choose.among(_TEXTS)}

    def _message(self):
        choose = self._choose
        return {
            "id": choose.among(("msg_1", "msg_2")),
            "type": "message",
            "model": "fuzzed",
            "content": [choose.among(_BLOCKS) for _ in range(choose.among((0, 0, 1, 2)))],
            "stop_reason": choose.among((None, None, *_REASONS)),
            "usage": {"input_tokens": 5, "cache_creation": {"tokens": 1}},
        }

    def _error(self):
        report = {"type": self._choose.among(_ERRORS), "message": self._choose.among(_CAUSES)}
        return {"type": "error", "error": report}
