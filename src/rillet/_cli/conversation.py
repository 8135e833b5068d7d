"""A request body that grows with each answer: what is sent of it, and when it is saved."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import rillet

from .._core.spec import blocks_in
from .._json import Json
from .._types.blocks import THINKING_TYPES
from .._types.message import CUT_SHORT, DISCARDED
from .display import one_line, say, strip_controls
from .errors import CommandError
from .inputs import attachment, checked_request, name_of, read_object
from .options import Options, request_body
from .read_tool import is_read_tool, read_tool
from .storage import ConversationFile, History, open_history

# The one field of a saved file that is not the API's. Most files do not need it.
_THINKING_FROM = "rillet_thinking_from"
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


class Conversation:
    def __init__(self, options: Options) -> None:
        """Reads and checks every input. Nothing is sent or written yet."""
        self.file = ConversationFile(options.conversation) if options.conversation else None
        is_stored = options.continue_last or options.resume is not None
        saved = self.file.load() if self.file else {}
        if options.resume is not None:
            saved = self._stored.load(options.resume)
        elif options.continue_last:
            saved = self._stored.load_last()
        path = options.request
        request = checked_request(read_object(path), name_of(path)) if path else {}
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
        self._is_remembered = not turned_off and (is_stored or sys.stdout.isatty())
        self._is_marked = options.continue_last
        """Whether this terminal's marker names this conversation."""

    @cached_property
    def _stored(self) -> History:
        return open_history()

    @property
    def history(self) -> list[Json]:
        return list(self.body["messages"])

    def with_question(self, text: str) -> list[Json]:
        """The history and a new question. Every call needs a result, even one that was not run."""
        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": block.get("id"),
                "content": "The call was not run.",
                "is_error": True,
            }
            for message in self.history[-1:]
            for block in blocks_in(message)
            if block.get("type") == "tool_use"
        ] + self.attachments
        if blocks and text.strip():
            blocks.append({"type": "text", "text": text})
        return [*self.history, {"role": "user", "content": blocks or text}]

    def request(self, messages: list[Json]) -> Json:
        """The body that asks for an answer to `messages`, without `stream`."""
        fields = {name: value for name, value in self.body.items() if name != "stream"}
        return fields | {"messages": sendable(messages, self._thinking_from)}

    def change_model(self, model: str) -> None:
        if model != self.body["model"]:
            self.body["model"] = model
            self._thinking_from = len(self.history)

    def begin_answer(self) -> None:
        """From here on, -c must not go on from another conversation, even if this run is killed."""
        if not (self._is_marked and self._is_remembered):
            with suppress(CommandError):
                self._stored.mark_unstored()

    def add_answer(
        self,
        asked: list[Json],
        history: list[Json],
        last: rillet.Message,
        warn: Callable[[str], None],
        thinking_was_refused: bool = False,
    ) -> None:
        """`history` is `asked` and any finished tool turns, which may include `last`."""
        said_something = last.text.strip() or (last.stop_reason and last.tool_calls)
        if said_something and last.stop_reason not in DISCARDED:
            turn = last.to_param()
            # A turn that the server paused is kept as one, made of several messages.
            ends = [kept["content"][-len(turn["content"]) :] for kept in history[len(asked) :][-2:]]
            if turn["content"] not in ends:
                history = [*history, turn]
        if last.stop_reason in (None, *CUT_SHORT) and len(asked) < len(self.history):
            warn("The earlier answer is kept, since the new one is not whole.")
        elif len(history) > len(asked):  # otherwise the question can be asked again
            self._thinking_from = min(self._thinking_from, len(asked))
            if thinking_was_refused:  # or every later question would be refused once too
                self._thinking_from = len(asked)
            self.attachments = []
            self.replace_history(history, warn)

    def replace_history(self, messages: list[Json], warn: Callable[[str], None] = say) -> None:
        self.body["messages"] = messages
        self._thinking_from = min(self._thinking_from, len(messages))
        try:
            if self._is_remembered:
                self._stored.save(self._saved_form(), self.file.known if self.file else b"", warn)
                self._is_marked = True
        except CommandError as error:
            self._is_remembered = False
            warn(str(error))
        if self.file:
            self.file.save(self._saved_form())

    def start_over(self) -> None:
        """Forget the messages. Their file is left as it is, and is no longer saved to."""
        self.body["messages"], self.attachments = [], []
        self.file, self._thinking_from = None, 0
        self._is_marked = False
        with suppress(CommandError):
            self._stored = open_history()

    def save_as(self, path: str) -> None:
        file = ConversationFile(path)
        if self.file and self.file.path == file.path:
            file = self.file
        elif file.load():
            raise CommandError(f"{path} already holds a conversation. Choose another name.")
        file.save(self._saved_form())
        self.file = file

    def _saved_form(self) -> Json:
        stale = self.history[: self._thinking_from]
        if any(_is_thinking(block) for message in stale for block in blocks_in(message)):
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


def texts_of(message: Json) -> list[str]:
    return [str(block.get("text")) for block in blocks_in(message) if block.get("type") == "text"]


def is_question(message: Json) -> bool:
    """Whether the user wrote it. Tool results have the user's role too."""
    kinds = {str(block.get("type")) for block in blocks_in(message)}
    return message["role"] == "user" and kinds != {"tool_result"}


def question_text(message: Json) -> str:
    """Attachments come first, so what the user typed is the last text."""
    return strip_controls("".join(texts_of(message)[-1:]))


def first_question(messages: list[Json]) -> str:
    """Its beginning, as one line."""
    return one_line(next(map(question_text, filter(is_question, messages)), ""), 54)


def last_question(messages: list[Json]) -> int | None:
    return max((at for at, message in enumerate(messages) if is_question(message)), default=None)


def sendable(messages: list[Json], thinking_from: int) -> list[Json]:
    """`messages` without the blocks that the API would refuse. The last message stays as it is.

    Those are the thinking before message `thinking_from`, and any server call that still had no
    result when the user asked something else.
    """
    answered = {str(block.get("tool_use_id")) for turn in messages for block in blocks_in(turn)}
    question, sent = last_question(messages) or 0, []
    for at, message in enumerate(messages[:-1]):
        blocks, kept, keeps_thinking = blocks_in(message), [], at >= thinking_from
        for block in blocks:
            is_call = block.get("type") in _SERVER_CALLS
            if is_call and at < question and str(block.get("id")) not in answered:
                keeps_thinking = False  # since it is signed over all that precedes it
            elif keeps_thinking or not _is_thinking(block):
                kept.append(block)
        while not keeps_thinking and kept and _is_thinking(kept[-1]):  # no turn may end in it
            kept.pop()
        if len(kept) == len(blocks):
            sent.append(message)
        elif any(block.get("type") != "text" or str(block.get("text")).strip() for block in kept):
            sent.append(message | {"content": kept})
    return sent + messages[-1:]


def _is_thinking(block: Json) -> bool:
    return block.get("type") in THINKING_TYPES
