"""The answers that the server gives: the same on every run."""

import json
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .job import Order

DELTA_LENGTH = 11

_SENTENCE = "the river runs past an old mill and under two stone bridges before it meets its café"
_WORDS = _SENTENCE.split()


class Block(NamedTuple):
    pieces: list[str]
    is_call: bool = False

    @property
    def content(self) -> Any:
        """The text, or the call's input."""
        whole = "".join(self.pieces)
        return json.loads(whole) if self.is_call else whole


def _prose(length: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(_WORDS, k=length // 3 + 1))[:length]


def _cut(text: str) -> list[str]:
    return [text[at : at + DELTA_LENGTH] for at in range(0, len(text), DELTA_LENGTH)]


def _call(tool_input: dict[str, Any]) -> list[Block]:
    return [Block(_cut(json.dumps(tool_input, ensure_ascii=False)), is_call=True)]


def _text(deltas: int) -> list[Block]:
    return [Block(_cut(_prose(deltas * DELTA_LENGTH)))]


def _file(characters: int) -> list[Block]:
    lines = (f'    row_{n % 1000:03} = show("{_prose(40, n)}")\n' for n in range(characters // 50))
    return _call({"path": "river.py", "content": "".join(lines)[:characters]})


def _objects(count: int) -> list[Block]:
    rows = [{"id": 10_000 + n, "name": _prose(8, n)} for n in range(count)]
    return _call({"rows": rows})


def _blocks(count: int) -> list[Block]:
    return [Block(_cut(_prose(3 * DELTA_LENGTH, n))) for n in range(count)]


def _huge(characters: int) -> list[Block]:
    return [Block([_prose(1000) * (characters // 1000)])]


def _markdown(sections: int) -> list[Block]:
    text = "".join(
        f"## Section{n:04}\n\n{_prose(200, n)} **bold** and `code`.\n\n"
        f"- {_prose(40, n)}\n- {_prose(40, -n)}\n\n"
        f"```python\ndef flow(rate):\n    return rate * {n}\n```\n\n"
        f"| river | length |\n|---|---|\n| mill | {n} |\n\n"
        for n in range(sections)
    )
    return [Block(_cut(text))]


_SHAPES: dict[str, Callable[[int], list[Block]]] = {
    "text": _text,
    "file": _file,
    "objects": _objects,
    "blocks": _blocks,
    "huge": _huge,
    "markdown": _markdown,
}


def blocks_of(order: Order) -> list[Block]:
    return _SHAPES[order.shape](order.size)


def events_of(blocks: list[Block]) -> Iterator[dict[str, Any]]:
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "benchmark"}
    unfinished = {"content": [], "stop_reason": None, "stop_sequence": None}
    usage = {"input_tokens": 10, "output_tokens": 1}
    yield {"type": "message_start", "message": message | unfinished | {"usage": usage}}
    for index, block in enumerate(blocks):
        start: dict[str, Any] = {"type": "text", "text": ""}
        kind, field = "text_delta", "text"
        if block.is_call:
            start = {"type": "tool_use", "id": f"toolu_{index}", "name": "write", "input": {}}
            kind, field = "input_json_delta", "partial_json"
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for piece in block.pieces:
            delta = {"type": kind, field: piece}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": "tool_use" if blocks[-1].is_call else "end_turn", "stop_sequence": None}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 100}}
    yield {"type": "message_stop"}
