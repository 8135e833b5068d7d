"""A request body that grows with each answer: what is sent of it, and where it is saved."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import rillet

from .display import json_text, say
from .errors import CommandError, ExitCode, file_errors
from .inputs import (
    Json,
    attachment,
    checked_request,
    name_of,
    parse_object,
    read_bytes,
    read_object,
)
from .options import Options, request_body
from .read_tool import is_read_tool, read_tool

# The one field of a saved file that is not the API's. Most files do not need it.
_THINKING_FROM = "rillet_thinking_from"
# The API's advice is to discard these, and a refused turn draws more refusals.
_NOT_KEPT = ("refusal", "schema_enforcement_failed")
_THINKING = ("thinking", "redacted_thinking")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_USUAL_FIELDS = {"messages", "model", "system", "max_tokens", "tools"}


class Conversation:
    def __init__(self, options: Options) -> None:
        """Reads and checks every input. Nothing is sent or written yet."""
        self.file = ConversationFile(options.conversation) if options.conversation else None
        saved = self.file.load() if self.file else {}
        if options.continue_last and not (saved := _load_last()):
            say("There is no earlier conversation, so this is a new one.")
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
        self._is_remembered = not turned_off and (options.continue_last or sys.stdout.isatty())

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
            for block in _blocks_of(message)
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
        if said_something and last.stop_reason not in _NOT_KEPT:
            turn = last.to_param()
            if not any(_ends_with(kept, turn) for kept in history[len(asked) :][-2:]):
                history = [*history, turn]
        if len(history) > len(asked):  # otherwise the question can be asked again
            self._thinking_from = min(self._thinking_from, len(asked))
            if thinking_was_refused:  # or every later question would be refused once too
                self._thinking_from = len(asked)
            self.attachments = []
            self.replace_history(history, warn)

    def replace_history(self, messages: list[Json], warn: Callable[[str], None] = say) -> None:
        self.body["messages"] = messages
        self._thinking_from = min(self._thinking_from, len(messages))
        if self._is_remembered:
            try:
                _save_last(self._saved_form())
            except CommandError as error:
                self._is_remembered = False
                warn(str(error))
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
        if _has_thinking(self.history[: self._thinking_from]):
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


def _blocks_of(message: Json) -> list[Json]:
    content = message["content"]
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block for block in content if isinstance(block, dict)]


def texts_of(message: Json) -> list[str]:
    return [str(block.get("text")) for block in _blocks_of(message) if block.get("type") == "text"]


def is_question(message: Json) -> bool:
    """Whether the user wrote it. Tool results have the user's role too."""
    kinds = {block.get("type") for block in _blocks_of(message)}
    return message["role"] == "user" and kinds != {"tool_result"}


def last_question(messages: list[Json]) -> int | None:
    return max((at for at, message in enumerate(messages) if is_question(message)), default=None)


def _has_thinking(messages: list[Json]) -> bool:
    return any(_is_thinking(block) for message in messages for block in _blocks_of(message))


def sendable(messages: list[Json], thinking_from: int) -> list[Json]:
    """`messages` without the blocks that the API would refuse. The last message stays as it is.

    Those are the thinking before message `thinking_from`, and any server call that still had no
    result when the user asked something else.
    """
    answered = {str(block.get("tool_use_id")) for turn in messages for block in _blocks_of(turn)}
    question = last_question(messages) or 0

    def is_abandoned(block: Json) -> bool:
        return block.get("type") in _SERVER_CALLS and str(block.get("id")) not in answered

    sent = []
    for at, message in enumerate(messages[:-1]):
        kept = blocks = _blocks_of(message)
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


class ConversationFile:
    def __init__(self, path: str) -> None:
        self.name = path
        # Through a symbolic link, so that saving does not replace the link.
        self.path = Path(os.path.realpath(path))
        self._known = b""

    def load(self) -> Json:
        """Also makes sure, before an answer is paid for, that it can be saved."""
        if os.path.exists(self.path):
            if not self.path.is_file():
                raise CommandError(f"{self.name} is not a regular file.")
            if not os.access(self.path, os.W_OK):
                raise CommandError(f"{self.name} cannot be written: permission denied.")
            self._known = read_bytes(str(self.path))
        body = _parse(self._known, self.name)
        with file_errors(f"{self.name} cannot be written"):
            tempfile.TemporaryFile(dir=self.path.parent).close()
        return body

    def save(self, body: Json) -> None:
        data = _encode(body)
        with file_errors(f"{self.name} cannot be saved", ExitCode.FAILED):
            draft = _write_beside(self.path, data)
            with suppress(OSError):  # a new file stays private to its owner
                shutil.copymode(self.path, draft)
            if self.path.exists() and self.path.read_bytes() != self._known:
                self.path, self._known = draft, data
                changed, self.name = self.name, str(draft)
                raise CommandError(
                    f"{changed} was changed by another program, so the conversation is now "
                    f"saved as {draft}.",
                    ExitCode.FAILED,
                )
            os.replace(draft, self.path)
        self._known = data


def _last_path() -> Path:
    import platformdirs  # here, as a run in a pipeline has no use for it

    return platformdirs.user_data_path("rillet", appauthor=False) / "last-conversation.json"


def _load_last() -> Json:
    path = str(_last_path())
    return _parse(read_bytes(path), path) if os.path.exists(path) else {}


def _save_last(body: Json) -> None:
    """Replaces whatever was there."""
    path = _last_path()
    with file_errors(f"{path} cannot be saved for -c"):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.replace(_write_beside(path, _encode(body)), path)


def _parse(data: bytes, name: str) -> Json:
    body = checked_request(parse_object(data, name), name) if data.strip() else {}
    if body and not body.keys() & _USUAL_FIELDS:  # some other file, which a save would ruin
        raise CommandError(f'{name} is not a conversation: it has no "messages".')
    return body


def _encode(body: Json) -> bytes:
    return (json_text(body, indent=2) + "\n").encode()


def _write_beside(path: Path, data: bytes) -> Path:
    """A new file, readable by its owner alone."""
    descriptor, draft = tempfile.mkstemp(path.suffix, f"{path.stem}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
    except BaseException:
        os.unlink(draft)
        raise
    return Path(draft)
