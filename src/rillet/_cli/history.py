"""A conversation's messages, and the form in which the API accepts them back."""

from itertools import takewhile
from typing import Any

Json = dict[str, Any]

_THINKING = ("thinking", "redacted_thinking")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


def blocks_of(message: Json) -> list[Json]:
    content = message["content"]
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block for block in content if isinstance(block, dict)]


def texts_of(message: Json) -> list[str]:
    return [str(block.get("text")) for block in blocks_of(message) if block.get("type") == "text"]


def is_question(message: Json) -> bool:
    """Whether the user wrote it. Tool results have the user's role too."""
    kinds = {block.get("type") for block in blocks_of(message)}
    return message["role"] == "user" and kinds != {"tool_result"}


def last_question(messages: list[Json]) -> int | None:
    return max((at for at, message in enumerate(messages) if is_question(message)), default=None)


def has_thinking(messages: list[Json]) -> bool:
    return any(_is_thinking(block) for message in messages for block in blocks_of(message))


def with_question(history: list[Json], blocks: list[Json], text: str) -> list[Json]:
    """`history` and a new user turn. The API wants an answer to every call, even one not run."""
    unanswered = [
        {
            "type": "tool_result",
            "tool_use_id": block.get("id"),
            "content": "The call was not run.",
            "is_error": True,
        }
        for message in history[-1:]
        for block in blocks_of(message)
        if block.get("type") == "tool_use"
    ]
    blocks = [*unanswered, *blocks]
    if blocks and text.strip():
        blocks.append({"type": "text", "text": text})
    return [*history, {"role": "user", "content": blocks or text}]


def sendable(messages: list[Json], thinking_from: int) -> list[Json]:
    """`messages` without the blocks that the API would refuse. The last message stays as it is.

    Those are the thinking before message `thinking_from`, and any server call that still had no
    result when the user asked something else.
    """
    answered = {str(block.get("tool_use_id")) for turn in messages for block in blocks_of(turn)}
    question = last_question(messages) or 0

    def is_abandoned(block: Json) -> bool:
        return block.get("type") in _SERVER_CALLS and str(block.get("id")) not in answered

    sent = []
    for at, message in enumerate(messages[:-1]):
        kept = blocks = blocks_of(message)
        if at < question:
            kept = [block for block in blocks if not is_abandoned(block)]
        if len(kept) < len(blocks):
            # Thinking is signed over all that precedes it, and a turn may not end in thinking.
            before = list(takewhile(lambda block: not is_abandoned(block), blocks))
            kept = before + [block for block in kept[len(before) :] if not _is_thinking(block)]
            while kept and _is_thinking(kept[-1]):
                kept.pop()
        if at < thinking_from:
            kept = [block for block in kept if not _is_thinking(block)]
        if len(kept) == len(blocks):
            sent.append(message)
        elif any(block.get("type") != "text" or str(block.get("text")).strip() for block in kept):
            sent.append(message | {"content": kept})
    return sent + messages[-1:]


def _is_thinking(block: Json) -> bool:
    return block.get("type") in _THINKING
