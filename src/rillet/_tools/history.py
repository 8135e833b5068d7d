"""A run's history, and what each request sends of it."""

from collections.abc import Iterator, Mapping
from typing import Any

from .._client.arguments import json_copy
from .._json import Json, as_object
from .._types.errors import UsageError
from .._types.message import Message, resumption_token, sendable
from .._types.stop_reasons import DISCARDED

# A thread keeps these from the request that created it.
_CREATE_ONLY = ("system", "tools")


class History:
    def __init__(self, messages: object) -> None:
        self.messages: list[Json] = json_copy({"messages": messages})["messages"]
        # The unfinished turn as it came. A resumption token needs it so, even if it ends in a
        # block, such as thinking, that `messages` may not end in.
        self._turn_so_far: list[Json] = []
        self._resumed: list[Json] | None = None

    def add(self, message: Message) -> bool:
        """Returns whether the message left anything to send back."""
        if message.stop_reason in DISCARDED:
            return False
        before, begun = self._split()  # a turn may come in parts
        begun = begun if self._resumed is None else self._resumed
        came = [block.to_param() for block in message.content if block.get("text") != ""]
        self._turn_so_far = begun + came
        if content := sendable(message.content, message.stop_reason):
            self.messages[:] = [*before, {"role": "assistant", "content": begun + content}]
        return bool(content)

    def next_request(self, params: Json, unfinished: Message | None) -> Json:
        """`messages`, and `resumption` where the request is to finish the turn `unfinished`."""
        self.messages[:] = map(lasting, self.messages)
        self._resumed = None
        if unfinished and (token := resumption_token(unfinished)):
            self._resumed = self._turn_so_far
            turn = [{"role": "assistant", "content": self._resumed}] if self._resumed else []
            resumption = {"type": "enabled", "token": token}
            return {"messages": self._split()[0] + turn, "resumption": resumption}
        is_enabled = as_object(params.get("resumption")).get("type") == "enabled"
        if unfinished and unfinished.stop_reason == "pause_turn" and is_enabled:
            return {"messages": self.messages, "resumption": {"type": "disabled"}}
        return {"messages": self.messages}

    def withdrawn_tools(self) -> set[str]:
        """The names that a `tool_removal` has taken away, and no `tool_addition` has given back."""
        withdrawn = set()
        for change in self._tool_changes():
            match change:
                case {
                    "type": "tool_removal",
                    "tool": {"type": "tool_reference", "name": str(name)},
                }:
                    withdrawn.add(name)
                case {
                    "type": "tool_addition",
                    "tool": {"type": "tool_reference", "name": str(name)}
                    | {"type": "tool_definition", "definition": {"name": str(name)}},
                }:
                    withdrawn.discard(name)
        return withdrawn

    def _tool_changes(self) -> Iterator[object]:
        """A compaction block holds those of the system messages that it replaces."""
        for message in json_copy({"messages": self.messages})["messages"]:
            match message:
                case {"role": "system", "content": [*blocks]}:
                    yield from blocks
                case {"role": "assistant", "content": [*blocks]}:
                    for block in map(as_object, blocks):
                        if block.get("type") == "compaction":
                            yield from block.get("tool_changes") or ()

    def _split(self) -> tuple[list[Json], list[Json]]:
        """The messages before a closing assistant turn, and that turn's blocks."""
        if not self.messages or self.messages[-1].get("role") != "assistant":
            return list(self.messages), []
        content = json_copy({"turn": self.messages[-1]})["turn"]["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return self.messages[:-1], blocks


def lasting(value: Any) -> Any:
    """`value`, or a copy if it holds an iterator or a file, which only one request could read."""
    return json_copy({"value": value})["value"] if holds_iterator(value) else value


def holds_iterator(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(holds_iterator, value.values()))
    if isinstance(value, list | tuple):
        return any(map(holds_iterator, value))
    return isinstance(value, Iterator)


class Thread:
    """A conversation that the server holds. A request continues it from the last reply's id, and
    sends only the messages that the server lacks."""

    def __init__(self) -> None:
        self._last_id: str | None = None
        self._held: list[Json] = []
        self._created_with: Json = {}
        self._has_whole_history = False

    def request(self, fields: Json, history: list[Json]) -> Json:
        """`fields`, as the next request on their `thread` has them."""
        thread = as_object(fields.get("thread"))
        create_only = json_copy({name: fields.get(name) or None for name in _CREATE_ONLY})
        now = json_copy({"messages": history})["messages"]
        self._has_whole_history = thread.get("type") != "continue"
        is_unchanged = now[: len(self._held)] == self._held and create_only == self._created_with
        if self._last_id and is_unchanged:
            thread = {"type": "continue", "previous_message_id": self._last_id}
            fields = fields | {"thread": thread, "messages": now[len(self._held) :]}
        elif self._last_id and not self._has_whole_history:
            raise UsageError(
                "The server holds this thread, so its system prompt, tools and earlier messages "
                'cannot change. Send the whole history with thread={"type": "create"}.'
            )
        self._created_with = create_only
        if thread.get("type") == "continue":
            return {name: value for name, value in fields.items() if name not in _CREATE_ONLY}
        return fields

    def replied(self, message: Message, history: list[Json]) -> None:
        """`history` ends with the reply, or with what came before a reply that was left out."""
        # The server stores no turn that a fallback model wrote, and a discarded one must not stay.
        if message.stop_reason in DISCARDED or any(b.type == "fallback" for b in message.content):
            self._last_id = None if self._has_whole_history else self._last_id
        else:
            self._last_id = message.attempts[-1].message_id or message.id
            self._held = json_copy({"messages": history})["messages"]
