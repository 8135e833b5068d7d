"""Questions and answers over one request body: what one shot and a chat share."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Self

import rillet

from .errors import CommandError
from .input.attachments import attachment
from .input.conversation_file import ConversationFile, Json, parse_body
from .input.files import read_bytes, reason
from .input.read_tool import read_tool
from .options import Options
from .output.choose import open_display
from .output.display import Display
from .output.reporter import Reporter

Watcher = Callable[[rillet.Stream, Display], AbstractContextManager[object]]

# The API's advice is to discard these, and a refused turn draws more refusals.
_NOT_KEPT = ("refusal", "schema_enforcement_failed")


class Conversation:
    def __init__(self, options: Options) -> None:
        """Reads and checks every input. Nothing is sent or written yet."""
        self._options = options
        self._file = ConversationFile(options.conversation) if options.conversation else None
        body = self._file.load() if self._file else {}
        if options.request:
            body = parse_body(read_bytes(options.request), options.request)
        self.body = options.applied_to(body)
        self.attachments = [attachment(path) for path in options.attach]
        """They wait for the first question that gets an answer."""
        self._tool = read_tool(options.read) if options.read else None
        self._recorder: rillet.Recorder | None = None
        self._resources = ExitStack()
        self._client = self._resources.enter_context(options.client())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def history(self) -> list[Json]:
        return list(self.body["messages"])

    def answer(self, messages: list[Json], watch: Watcher = lambda *_: nullcontext()) -> None:
        """Show the answer to `messages`, and keep what arrived of it, whatever ends it."""
        arguments = self._arguments(messages)
        with open_display(self._options.markdown) as display:
            reporter = Reporter(display, self._options.output)
            if self._options.no_stream:
                usage = self._answer_whole(arguments, reporter)
            else:
                usage = self._answer_streamed(arguments, reporter, watch)
            if self._options.usage:
                reporter.usage(usage)

    def _answer_whole(self, arguments: Json, reporter: Reporter) -> rillet.Usage:
        with reporter.listening():
            message: rillet.Message = self._client.messages.create(**arguments)
        try:
            reporter.whole(message)
        finally:
            self._keep(arguments["messages"], arguments["messages"], message)
        return message.total_usage

    def _answer_streamed(self, arguments: Json, reporter: Reporter, watch: Watcher) -> rillet.Usage:
        calls, asked = self._client.messages, arguments["messages"]
        run = calls.run_tools(tools=[self._tool], **arguments) if self._tool else None
        stream = run or calls.stream(**arguments)
        message = None
        try:
            with watch(stream, reporter.display):
                message = reporter.follow(stream)
        except rillet.Error as error:
            message = error.partial
            raise
        finally:
            self._keep(asked, run.messages if run else asked, message or stream.snapshot)
        return run.total_usage if run else message.total_usage

    def _arguments(self, messages: list[Json]) -> Json:
        # As `extra_body`, no field of a file can be taken for one of the library's own keywords.
        fields = {name: value for name, value in self.body.items() if name != "stream"}
        arguments: dict[str, Any] = {name: fields.pop(name) for name in ("model", "max_tokens")}
        del fields["messages"]
        if self._tool:
            others = [tool for tool in fields.get("tools", []) if tool.get("name") != "Read"]
            fields["tools"] = [*others, self._tool.to_param()]
        if self._options.record and not self._recorder:
            self._recorder = self._open_recording(self._options.record)
        return arguments | {"messages": messages, "extra_body": fields, "recorder": self._recorder}

    def _open_recording(self, path: str) -> rillet.Recorder:
        options = self._options
        inputs = filter(None, [options.request, options.conversation, *options.attach])
        if os.path.realpath(path) in map(os.path.realpath, inputs):
            raise CommandError(f"--record would overwrite {path}, which is also an input.")
        try:
            return rillet.Recorder(self._resources.enter_context(open(path, "wb", buffering=0)))
        except OSError as error:
            raise CommandError(f"{path} cannot be written: {reason(error)}.") from None

    def _keep(self, asked: list[Json], history: list[Json], last: rillet.Message) -> None:
        """`history` is `asked` and any finished tool turns, which may include `last`."""
        said_something = last.text.strip() or (last.stop_reason and last.tool_calls)
        if said_something and last.stop_reason not in _NOT_KEPT:
            turn = last.to_param()
            if not any(_ends_with(kept, turn) for kept in history[len(asked) :][-2:]):
                history = [*history, turn]
        if len(history) == len(asked):  # no answer, so the question can be asked again
            return
        self.body["messages"], self.attachments = history, []
        if self._file:
            self._file.save(self.body)


def _ends_with(turn: Json, part: Json) -> bool:
    """A turn that the server paused is kept as one, made of several messages."""
    return bool(turn["content"][-len(part["content"]) :] == part["content"])
