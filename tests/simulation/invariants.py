"""The promise, as checks. The fold here shares no code with the library's."""

import json
from collections import Counter

from sim_answers import calls_in, citations_of, spelled, text_in
from sim_rules import turn_objection

_GROWS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "input_json_delta": ("input", "partial_json"),
}


class Broken(AssertionError):
    """The promise was not kept."""


class WrongText(Broken):
    """The caller has text that the model did not mean."""


def require(condition, complaint):
    if not condition:
        raise Broken(complaint)


class Fold:
    """Takes the events one by one, and insists that they are one well-formed response."""

    def __init__(self):
        self.fields = None
        self.blocks = []
        self.open = set()
        self.stopped = False
        self.causes = []
        """Of each retry."""
        self.taken_back = []
        """Every block that a rewind has removed."""
        self.calls_begun = Counter()
        """By name, since the answer last started from the top."""

    @property
    def text(self):
        return text_in(self.blocks)

    def take(self, event):
        kind, index = event["type"], event.get("index")
        require(not self.stopped, f"{kind} follows message_stop")
        if kind == "content_block_delta":
            require(index in self.open, f"a delta for block {index}, which is not open")
            self._grow(self.blocks[index], event["delta"])
        elif kind == "retry":
            self.causes.append(event["cause"])
            require(event["attempt"] == len(self.causes), "retries are numbered wrongly")
        elif kind == "message_start":
            require(self.fields is None, "a second message_start")
            self.fields = event["message"]
        elif kind == "rillet.Restarted":
            self.calls_begun = Counter()
        elif kind != "notice":
            require(self.fields is not None, f"{kind} before message_start")
            self._shape(kind, index, event)

    def _shape(self, kind, index, event):
        if kind == "content_block_start":
            require(index == len(self.blocks), f"block {index} follows {len(self.blocks)} blocks")
            require(not self.open, f"block {index} starts while another is open")
            block = event["content_block"]
            if "input" in block:
                block["input"] = json.dumps(block["input"]) if block["input"] else ""
            self.blocks.append(block)
            if block["type"] == "tool_use":
                self.calls_begun |= names_of(self.blocks)
            self.open.add(index)
        elif kind == "content_block_stop":
            require(index in self.open, f"a stop for block {index}, which is not open")
            self.open.remove(index)
        elif kind == "rewind":
            require(0 <= index < len(self.blocks), f"a rewind to {index}, which is no block")
            self.taken_back += self.blocks[index:]
            del self.blocks[index:]
            self.open = {kept for kept in self.open if kept < index}
        elif kind == "message_delta":
            self.fields |= event["delta"] | {"usage": event["usage"]}
        else:
            require(kind == "message_stop", f"an event of type {kind}")
            require(not self.open and self.fields["stop_reason"], "message_stop comes too soon")
            self.stopped = True

    def _grow(self, block, delta):
        if delta["type"] == "citations_delta":
            block["citations"] = [*block.get("citations", ()), delta["citation"]]
        elif delta["type"] == "signature_delta":
            block["signature"] = delta["signature"]
        else:
            field, source = _GROWS[delta["type"]]
            require(field in block, f"{delta['type']} in a {block['type']} block")
            block[field] += delta[source]

    def message(self):
        content = parsed(self.blocks, self.fields["stop_reason"])
        for index in self.open:
            if "input" in content[index]:
                content[index]["input"] = None
        return self.fields | {"content": content}


def names_of(blocks):
    return Counter(call["name"] for call in calls_in(blocks))


def parsed(blocks, stop_reason):
    """The blocks, with each call's input as a value, or `None` where it is not whole."""
    content = [dict(block) for block in blocks]
    for at, block in enumerate(content):
        if "input" in block:
            last = all(later.get("text") == "" for later in content[at + 1 :])
            ended = not last or stop_reason in ("tool_use", "end_turn")
            try:
                block["input"] = json.loads(block["input"] or "{}" * ended)
            except ValueError:
                block["input"] = None
            if last and stop_reason == "max_tokens":
                block["input"] = None
    return content


def _without_ids(blocks):
    """A client call's id may be one that rillet supplied."""
    return [block | {"id": None} if block["type"] == "tool_use" else block for block in blocks]


def check_answer(message, fold, model):
    require(fold.stopped, "a whole answer has no message_stop")
    require(message.to_dict() == fold.message(), "the events do not fold to the final message")
    meant, content = model.meant, _without_ids(message.to_dict()["content"])
    if meant is None or spelled(content) != spelled(meant.blocks):
        raise WrongText(f"got {spelled(content)!r}, not {meant and spelled(meant.blocks)!r}")
    require(message.stop_reason == meant.stop_reason, "the stop reason is not the model's")
    require(citations_of(content) == citations_of(meant.blocks), "the citations differ")
    expected = _without_ids(parsed(*meant))
    if model.behaviour is None:
        require(content == expected, "the blocks differ")
    elif meant.stop_reason != "refusal":
        calls = [block for block in expected if "input" in block]
        require([block for block in content if "input" in block] == calls, "the calls differ")
        require(not fold.calls_begun - names_of(content), "a call that had begun is lost")
    _check_parts(message, model)


def check_partial(partial, model):
    require(partial.stop_reason is None, "a partial message has a stop reason")
    text = spelled(partial.to_dict()["content"])
    if text and not any(spelled(answer.blocks).startswith(text) for answer in model.answers):
        raise WrongText(f"the partial message begins no answer: {text!r}")
    _check_parts(partial, model)


def _check_parts(message, model):
    # In a partial message, nothing says yet that a call which parses was cut by max_tokens.
    meant = _without_ids([b for answer in model.answers for b in parsed(answer.blocks, "tool_use")])
    for block in message.content:
        if "input" in block:
            require((block.input is None) != (block.status == "complete"), "status belies input")
            (call,) = _without_ids([block.to_dict()])
            require(block.input is None or call in meant, "a cut call has an input")
        elif block.get("signature"):
            require(block.to_dict() in meant, "signed thinking is not as the model wrote it")
    objection = turn_objection(message.to_param()["content"])
    require(not objection, f"the API would refuse to_param(): {objection}")
