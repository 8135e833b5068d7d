"""A reply as bytes, in the API's own form or a gateway's."""

import json
import re
from contextlib import suppress

from sim_answers import calls_in

QUIRKS = (
    "crlf",
    "no names",
    "no index",
    "index from 1",
    "pings",
    "split surrogates",
    "text in start",
    "late citations",
    "no message_stop",
    "done marker",
)
CALL_QUIRKS = ("repeats calls", "one id for all calls", "no call ids")
PING = {"type": "ping"}
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")
_as_ascii = json.JSONEncoder().encode
_as_utf8 = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def error_body(kind):
    return {"type": "error", "error": {"type": kind, "message": "simulated"}}


def stop_event(reason):
    delta = {"stop_reason": reason, "stop_sequence": None}
    return {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 9}}


def _header(number):
    usage = {"input_tokens": 5, "output_tokens": 1}
    names = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "simulated"}
    return names | {"content": [], "stop_reason": None, "usage": usage}


def whole_message(reply, number):
    blocks = [dict(block) for block in reply.blocks]
    for block in blocks:
        if "input" in block and (block["input"] or reply.stop_reason != "max_tokens"):
            with suppress(ValueError):  # broken input stays text, as gateways leave it
                block["input"] = json.loads(block["input"] or "{}")
    message = _header(number) | {"content": blocks, "stop_reason": reply.stop_reason}
    return _as_utf8(message).encode()


class Dialect:
    def __init__(self, rng):
        self.rng = rng
        self.quirks = rng.sample(QUIRKS, rng.choice((0, 0, 1, 3)))
        self.quirks += rng.sample(CALL_QUIRKS, rng.choice((0, 0, 1)))
        self.longest_delta = rng.choices((8, 40, 200), (1, 4, 6))[0]

    def frame(self, event):
        data = (_as_ascii if "split surrogates" in self.quirks else _as_utf8)(event)
        name = "" if "no names" in self.quirks else f"event: {event['type']}\n"
        frame = f"{name}data: {data}\n\n".encode()
        return frame.replace(b"\n", b"\r\n") if "crlf" in self.quirks else frame

    def events(self, reply, number):
        events = [{"type": "message_start", "message": _header(number)}]
        for index, block in enumerate(
            self._with_call_quirks(reply.blocks), "index from 1" in self.quirks
        ):
            at = {} if "no index" in self.quirks else {"index": int(index)}
            start, deltas = self._streamed(block)
            events.append({"type": "content_block_start", **at, "content_block": start})
            events += ({"type": "content_block_delta", **at, "delta": delta} for delta in deltas)
            events.append({"type": "content_block_stop", **at})
        events.append(stop_event(reply.stop_reason))
        if "no message_stop" not in self.quirks:
            events.append({"type": "message_stop"})
        for _ in range(3 * ("pings" in self.quirks)):
            events.insert(self.rng.randrange(len(events)), PING)
        return events

    def frames(self, events):
        return [*map(self.frame, events), *[b"data: [DONE]\n\n"] * ("done marker" in self.quirks)]

    def _with_call_quirks(self, blocks):
        calls = calls_in(blocks)
        if "repeats calls" in self.quirks:
            whole = [call for call in calls if call["input"][-1:] in ("", "}") and _value(call)]
            return blocks + self.rng.sample(whole, self.rng.randint(0, len(whole)))
        # Without indexes too, or with equal inputs, nothing would tell the calls apart.
        distinct = len({(call["name"], _value(call)) for call in calls}) == len(calls)
        if "one id for all calls" in self.quirks and distinct and "no index" not in self.quirks:
            return [block | {"id": "call_0"} if block in calls else block for block in blocks]
        if "no call ids" in self.quirks:
            return [block | {"id": ""} if block in calls else block for block in blocks]
        return blocks

    def _streamed(self, block):
        if "input" in block:
            deltas = self._deltas("input_json_delta", "partial_json", block["input"])
            return block | {"input": {}}, deltas
        if block["type"] == "thinking":
            deltas = self._deltas("thinking_delta", "thinking", block["thinking"])
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
            return {"type": "thinking", "thinking": "", "signature": ""}, deltas
        if block["type"] != "text":
            return block, []
        deltas = self._deltas("text_delta", "text", block["text"])
        first = deltas.pop(0)["text"] if deltas and "text in start" in self.quirks else ""
        cited = [{"type": "citations_delta", "citation": c} for c in block.get("citations", ())]
        deltas = deltas + cited if "late citations" in self.quirks else cited + deltas
        return {"type": "text", "text": first}, deltas

    def _deltas(self, kind, field, text):
        if "split surrogates" in self.quirks:
            text = _ASTRAL.sub(_surrogate_pair, text)
        deltas, at = [], 0
        while at < len(text):
            size = int(self.rng.random() * (self.longest_delta + 1))
            deltas.append({"type": kind, field: text[at : at + size]})
            at += size
        return deltas


def _value(call):
    """One spelling for each input; `None` for one that does not parse."""
    with suppress(ValueError):
        return json.dumps(json.loads(call["input"] or "{}"))
    return None


def adds_content(event):
    part = event.get("content_block") or event.get("delta") or {}
    return "input" in part or any(part.get(key) for key in ("text", "thinking", "partial_json"))


def _surrogate_pair(match):
    high, low = divmod(ord(match[0]) - 0x10000, 0x400)
    return chr(0xD800 + high) + chr(0xDC00 + low)
