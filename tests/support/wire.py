"""Events as a server writes them."""

import json

ASK = {"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}
STORY = (
    "The river left the hills in March, crossed two counties under a low grey sky, "
    "turned three mills, and reached the sea before anyone had thought to name it."
)

START = {
    "type": "message_start",
    "message": {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [],
        "stop_reason": None,
        "usage": {"input_tokens": 7, "output_tokens": 1},
    },
}
PING = {"type": "ping"}
STOP = {"type": "message_stop"}


def start(index, type="text", **fields):
    empty = {"text": {"text": ""}, "thinking": {"thinking": "", "signature": ""}}.get(type, {})
    block = {"type": type, **empty, **fields}
    return {"type": "content_block_start", "index": index, "content_block": block}


def call(index, id="toolu_1", name="Read", type="tool_use"):
    return start(index, type, id=id, name=name, input={})


def delta(index, type, **fields):
    label = {} if index is None else {"index": index}
    return {"type": "content_block_delta", **label, "delta": {"type": type, **fields}}


def text(index, piece):
    return delta(index, "text_delta", text=piece)


def fragment(index, piece):
    return delta(index, "input_json_delta", partial_json=piece)


def stop(index, **fields):
    return {"type": "content_block_stop", "index": index, **fields}


def reason(stop_reason="end_turn", **usage):
    usage = usage or {"output_tokens": 9}
    return {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}


def saying(*pieces, stop_reason="end_turn"):
    deltas = [text(0, piece) for piece in pieces]
    return [START, start(0), *deltas, stop(0), reason(stop_reason), STOP]


def sse(*events, ensure_ascii=False):
    """Bytes pass through as they are."""

    def frame(event):
        data = json.dumps(event, ensure_ascii=ensure_ascii)
        return f"event: {event['type']}\ndata: {data}\n\n".encode()

    return b"".join(event if isinstance(event, bytes) else frame(event) for event in events)


def folded_text(events):
    """The text that a caller gets by folding `events()`."""
    blocks = []
    for event in events:
        if event.type == "content_block_start":
            assert event.index == len(blocks)
            blocks.append("")
        elif event.type == "rewind":
            del blocks[event.index :]
        elif event.type == "content_block_delta" and event.delta.type == "text_delta":
            blocks[event.index] += event.delta.text
    return "".join(blocks)


def of_type(events, type):
    return [event for event in events if event.type == type]


CITATION = {"type": "char_location", "cited_text": "wet", "document_index": 0}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": [{"url": "u"}]}
EVERYTHING = [
    START,
    start(0, "thinking"),
    delta(0, "thinking_delta", thinking="Hm."),
    delta(0, "signature_delta", signature="sig"),
    stop(0),
    call(1, "srv_1", "web_search", "server_tool_use"),
    fragment(1, '{"query": '),
    fragment(1, '"rain"}'),
    stop(1),
    start(2, **FOUND),
    stop(2),
    {"type": "forecast", "odds": 0.5},
    start(3, novel=True),
    delta(3, "citations_delta", citation=CITATION),
    text(3, "It rains, "),
    text(3, "下雨 🌧"),
    stop(3),
    start(4, "hologram", depth=3),
    stop(4),
    call(5),
    fragment(5, '{"path": "/po'),
    fragment(5, 'm.xml"}'),
    stop(5),
    reason("tool_use", output_tokens=30, novel_tokens=2),
    STOP,
]
