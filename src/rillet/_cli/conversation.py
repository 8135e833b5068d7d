"""A request body that grows with each answer, and where it is saved."""

import os
import sys
from collections.abc import Callable

import rillet

from .errors import CommandError, reason
from .history import Json, has_thinking, sendable, with_question
from .input.attachments import attachment
from .input.conversation_file import (
    ConversationFile,
    last_conversation_path,
    load_last_conversation,
    save_last_conversation,
)
from .input.read_tool import is_read_tool, read_tool
from .input.request_file import read_request
from .options import Options
from .output.display import say
from .request import request_body

# The one field of a saved file that is not the API's. Most files do not need it.
_THINKING_FROM = "rillet_thinking_from"
# The API's advice is to discard these, and a refused turn draws more refusals.
_NOT_KEPT = ("refusal", "schema_enforcement_failed")


class Conversation:
    def __init__(self, options: Options) -> None:
        """Reads and checks every input. Nothing is sent or written yet."""
        self.file = ConversationFile(options.conversation) if options.conversation else None
        saved = self.file.load() if self.file else {}
        if options.continue_last and not (saved := load_last_conversation()):
            say("There is no earlier conversation, so this is a new one.")
        request = read_request(options.request) if options.request else {}
        self.tool = read_tool(options.read) if options.read else None
        self.body = _with_tool(request_body(options, saved, request), self.tool)
        self.attachments = [attachment(path) for path in options.attach]
        """They wait for the first question that gets an answer."""

        position = self.body.pop(_THINKING_FROM, 0)
        self._thinking_from = position if isinstance(position, int) else 0
        """The thinking of earlier messages is saved, but no longer sent."""
        earlier = saved if saved.get("messages") else request
        if _signed_part({"model": self.body["model"]} | earlier) != _signed_part(self.body):
            self._thinking_from = max(self._thinking_from, len(earlier.get("messages", [])))
        turned_off = options.no_history or os.environ.get("RILLET_NO_HISTORY")
        self._is_remembered = not turned_off and (options.continue_last or sys.stdout.isatty())

    @property
    def history(self) -> list[Json]:
        return list(self.body["messages"])

    def with_question(self, text: str) -> list[Json]:
        return with_question(self.history, self.attachments, text)

    def request(self, messages: list[Json]) -> Json:
        """The body that asks for an answer to `messages`, without `stream`."""
        fields = {name: value for name, value in self.body.items() if name != "stream"}
        return fields | {"messages": sendable(messages, self._thinking_from)}

    def retire_thinking(self, messages: list[Json]) -> bool:
        """Stop sending the thinking in `messages`. Returns whether there was any to stop."""
        was_sent = has_thinking(messages[self._thinking_from : -1])
        self._thinking_from = len(messages)
        return was_sent

    def change_model(self, model: str) -> None:
        if model != self.body["model"]:
            self.body["model"] = model
            self.retire_thinking(self.history)

    def add_answer(
        self,
        asked: list[Json],
        history: list[Json],
        last: rillet.Message,
        warn: Callable[[str], None],
        failed_over: bool = False,
    ) -> None:
        """`history` is `asked` and any finished tool turns, which may include `last`."""
        said_something = last.text.strip() or (last.stop_reason and last.tool_calls)
        if said_something and last.stop_reason not in _NOT_KEPT:
            turn = last.to_param()
            if not any(_ends_with(kept, turn) for kept in history[len(asked) :][-2:]):
                history = [*history, turn]
        if len(history) > len(asked):  # otherwise the question can be asked again
            self._thinking_from = min(self._thinking_from, len(asked))
            if failed_over:  # the next run could not tell which model signed what
                self._thinking_from = len(history)
            self.attachments = []
            self.replace_history(history, warn)

    def replace_history(self, messages: list[Json], warn: Callable[[str], None] = say) -> None:
        self.body["messages"] = messages
        self._thinking_from = min(self._thinking_from, len(messages))
        if self._is_remembered:
            try:
                save_last_conversation(self._saved_form())
            except OSError as error:
                self._is_remembered = False
                warn(f"{last_conversation_path()} cannot be saved for -c: {reason(error)}.")
        if self.file:
            self.file.save(self._saved_form())

    def start_over(self) -> None:
        """Forget the messages. Their file is left as it is, and is no longer saved to."""
        self.body["messages"], self.attachments = [], []
        self.file, self._thinking_from = None, 0

    def save_as(self, path: str) -> None:
        file = ConversationFile(path)
        if self.file and self.file.path == file.path:
            file = self.file
        elif file.load():
            raise CommandError(f"{path} already holds a conversation. Choose another name.")
        file.save(self._saved_form())
        self.file = file

    def _saved_form(self) -> Json:
        if has_thinking(self.history[: self._thinking_from]):
            return self.body | {_THINKING_FROM: self._thinking_from}
        return self.body


def _signed_part(body: Json) -> list[object]:
    """The API refuses earlier thinking once one of these has changed."""
    return [body.get(name) or None for name in ("model", "system", "tools")]


def _with_tool(body: Json, tool: "rillet.Tool[..., str] | None") -> Json:
    """The Read tool is saved with the rest, but is offered only when --read is given."""
    given = body.get("tools", [])
    if tool:
        tools = [other for other in given if other.get("name") != "Read"] + [tool.to_param()]
    else:
        tools = [other for other in given if not is_read_tool(other)]
    if given and not tools:
        return {name: value for name, value in body.items() if name != "tools"}
    return body | {"tools": tools} if tools else body


def _ends_with(turn: Json, part: Json) -> bool:
    """A turn that the server paused is kept as one, made of several messages."""
    return bool(turn["content"][-len(part["content"]) :] == part["content"])
