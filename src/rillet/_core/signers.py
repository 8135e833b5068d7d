"""Thinking goes only to the model that signed it, since another would refuse the request."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from .._json import Json, as_object
from .._types.blocks import THINKING_TYPES
from .spec import RequestBody

MAX_REMEMBERED = 50_000


class Signers:
    """Which model wrote each thinking block that a client has lately received or sent."""

    def __init__(self) -> None:
        self._models: OrderedDict[int, str | None] = OrderedDict()
        self._lock = threading.RLock()

    def remember(self, blocks: Iterable[Json], model: str | None) -> None:
        """`model` wrote those of `blocks` that are not known yet."""
        with self._lock:
            for block in blocks:
                self._models.setdefault(_identity(block), model)
            while len(self._models) > MAX_REMEMBERED:
                self._models.popitem(last=False)

    def _signer(self, block: Json, presumed: str | None) -> str | None:
        with self._lock:
            if (identity := _identity(block)) not in self._models:
                return presumed
            self._models.move_to_end(identity)
            return self._models[identity]

    def own_thinking_only(self, body: RequestBody, presumed: str | None) -> RequestBody:
        """`body`, without other models' thinking. What is not known is taken to be `presumed`'s."""
        model, turns = body.fields.get("model"), body.all_turns()

        def is_foreign(block: Json) -> bool:
            return block.get("type") in THINKING_TYPES and self._signer(block, presumed) != model

        kept, changed = [], False
        for turn in turns:
            blocks = _blocks(turn)
            own = [block for block in blocks if not is_foreign(as_object(block))]
            changed = changed or len(own) < len(blocks)
            if len(own) == len(blocks):
                kept.append(turn)
            elif own:
                kept.append({**turn, "content": own})
        if not changed:
            return body
        fields = body.fields | {"messages": kept}
        # With this kind of thinking, the API wants a turn that goes on to begin with some.
        if as_object(fields.get("thinking")).get("type") == "enabled" and _goes_on_unthought(kept):
            del fields["thinking"]
        return RequestBody(fields)


def _identity(block: Json) -> int:
    return hash(tuple(str(block.get(name) or "") for name in ("signature", "data", "thinking")))


def _blocks(turn: object) -> list[Any]:
    content = as_object(turn).get("content")
    return content if isinstance(content, list) else []


def _goes_on_unthought(turns: list[Json]) -> bool:
    """Whether the model is in the middle of a turn, such as a tool loop, begun without thinking."""
    opening = None
    for turn in turns:
        role, kinds = as_object(turn).get("role"), [as_object(b).get("type") for b in _blocks(turn)]
        if role == "assistant":
            opening = opening or kinds or ["text"]
        elif role == "user" and "tool_result" not in kinds:
            opening = None
    return opening is not None and opening[0] not in THINKING_TYPES
