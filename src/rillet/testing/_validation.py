"""The API's rules on a history, so that a request which it would refuse fails in a test too."""

from typing import Any

from .._json import Json, as_object


def validation_error(body: Json) -> str | None:
    """Why the API would answer 400, if it would."""
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages):
        return "messages: at least one message is required"
    unanswered: list[Any] = []
    for position, message in enumerate(map(as_object, messages)):
        blocks = blocks_of(message)
        if problem := _turn_problem(message, blocks) or _results_problem(blocks, unanswered):
            return f"messages.{position}: {problem}"
        unanswered = [block.get("id") for block in blocks if block.get("type") == "tool_use"]
    if unanswered:
        return f"messages.{position}: the tool_use {unanswered[0]} has no tool_result after it"
    last_text = str(blocks[-1].get("text", ""))
    if message["role"] == "assistant" and last_text != last_text.rstrip():
        return "messages: final assistant content cannot end with trailing whitespace"
    return None


def blocks_of(message: Json) -> list[Json]:
    content = message.get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(map(as_object, content)) if isinstance(content, list) else []


def _turn_problem(message: Json, blocks: list[Json]) -> str | None:
    if message.get("role") not in ("user", "assistant", "system"):
        return "role must be user, assistant or system"
    if not blocks:
        return "content must not be empty"
    for block in blocks:
        match block.get("type"):
            case "text" if not str(block.get("text") or "").strip():
                return "text content blocks must contain non-whitespace text"
            case "thinking" if not block.get("signature"):
                return "a thinking block must have its signature"
            case "tool_use" if not isinstance(block.get("input"), dict):
                return "the input of a tool_use must be an object"
    return None


def _results_problem(blocks: list[Json], calls: list[Any]) -> str | None:
    results = [block.get("tool_use_id") for block in blocks if block.get("type") == "tool_result"]
    if sorted(map(str, results)) != sorted(map(str, calls)):
        return f"the tool_result blocks {results} do not answer the tool_use blocks {calls}"
    if any(block.get("type") != "tool_result" for block in blocks[: len(results)]):
        return "tool_result blocks must come first"
    return None
