"""Sending a conversation's request and showing its answer: what one question and a chat share."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from typing import Self

import rillet

from .conversation import Conversation
from .errors import CommandError
from .history import Json
from .options import Options
from .output.choose import open_display
from .output.display import Display
from .output.recording import RecordingFile
from .output.reporter import Reporter
from .signals import waking_on_signals

Watcher = Callable[[rillet.Stream, Display], AbstractContextManager[object]]

_STALE_THINKING = "bound to a different conversation"


class Answerer:
    def __init__(self, options: Options, conversation: Conversation) -> None:
        self._options = options
        self._conversation = conversation
        self._recording: RecordingFile | None = None
        self._recorder: rillet.Recorder | None = None
        self._resources = ExitStack()
        self._client = self._resources.enter_context(options.client())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def check_credentials(self) -> None:
        """Making a stream checks them. Only entering it would send anything."""
        self._client.messages.stream(**self._arguments([])).close()

    def answer(self, messages: list[Json], watch: Watcher = lambda *_: nullcontext()) -> None:
        """Show the answer to `messages`, and keep what arrived of it, whatever ends it."""
        options = self._options
        if options.record and not self._recording:
            self._open_recording(options.record)
        with open_display(options.markdown and not _asks_for_json(self._conversation)) as display:
            if self._recording:
                self._recording.warn = display.warn
            reporter = Reporter(
                display,
                options.output,
                asked_model=self._conversation.body["model"],
                holds_all=options.hold == "all",
            )
            with reporter.usage_at_end(options.usage), waking_on_signals():
                try:
                    self._send(messages, reporter, watch)
                except rillet.BadRequestError as error:
                    # A file that was edited, or saved by an earlier rillet, hides what changed.
                    is_stale = _STALE_THINKING in str(error)
                    if not (is_stale and self._conversation.retire_thinking(messages)):
                        raise
                    display.note("Asking again without the earlier thinking, which was refused.")
                    self._send(messages, reporter, watch)

    def _send(self, asked: list[Json], reporter: Reporter, watch: Watcher) -> None:
        calls, tool = self._client.messages, self._conversation.tool
        arguments = self._arguments(asked)
        if not self._options.streams:
            with reporter.listening():
                whole: rillet.Message = calls.create(**arguments)
            try:
                reporter.whole(whole)
            finally:
                self._conversation.add_answer(
                    asked, asked, whole, reporter.display.warn, reporter.failed_over
                )
            return

        run = calls.run_tools(tools=[tool], **arguments) if tool else None
        stream, message = run or calls.stream(**arguments), None
        try:
            with watch(stream, reporter.display):
                message = reporter.follow(stream)
        except rillet.Error as error:
            message = error.partial
            raise
        finally:
            # The run's own history begins with what was sent, which may lack some saved blocks.
            sent = len(arguments["messages"])
            history = asked[:-1] + run.messages[sent - 1 :] if run else asked
            last = message or stream.snapshot
            self._conversation.add_answer(
                asked, history, last, reporter.display.warn, reporter.failed_over
            )

    def _arguments(self, messages: list[Json]) -> Json:
        # As `extra_body`, no field of a file can be taken for one of the library's own keywords.
        fields = self._conversation.request(messages)
        required = {name: fields.pop(name) for name in ("model", "max_tokens", "messages")}
        return required | {"extra_body": fields, "recorder": self._recorder}

    def _open_recording(self, path: str) -> None:
        options = self._options
        inputs = filter(
            None, [options.request, options.conversation, options.schema, *options.attach]
        )
        if path != "-" and os.path.realpath(path) in map(os.path.realpath, inputs):
            raise CommandError(f"--record would overwrite {path}, which is also an input.")
        self._recording = self._resources.enter_context(closing(RecordingFile(path)))
        self._recorder = rillet.Recorder(self._recording)


def _asks_for_json(conversation: Conversation) -> bool:
    config = conversation.body.get("output_config")
    return isinstance(config, dict) and bool(config.get("format"))
