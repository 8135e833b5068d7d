"""Sending a conversation's request and showing its answer: what one question and a chat share."""

import codecs
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from functools import cache

import click

import rillet

from .._json import Json
from .conversation import Conversation
from .display import ControlFilter, Display, say
from .errors import CommandError, ExitCode, file_errors, reason
from .options import Options
from .reporter import Reporter, open_display
from .signals import waking_on_signals

Watcher = Callable[[rillet.Stream, Display], AbstractContextManager[object]]


class Answerer(ExitStack):
    """Leaving its `with` block closes the client and the recording."""

    def __init__(self, options: Options, conversation: Conversation, caches: bool = False) -> None:
        super().__init__()
        self.attempts: list[rillet.Attempt] = []
        """Every request so far."""
        self._defaults: Json = {"cache_control": "auto"} if caches else {}
        self._options = options
        self._conversation = conversation
        self._recording: RecordingFile | None = None
        self._recorder: rillet.Recorder | None = None
        self._client = self.enter_context(options.client())

    def check_credentials(self) -> None:
        """Making a stream checks them. Only entering it would send anything."""
        self._client.messages.stream(**self._arguments([])).close()

    def answer(self, messages: list[Json], watch: Watcher = lambda *_: nullcontext()) -> None:
        """Show the answer to `messages`, and keep what arrived of it, whatever ends it."""
        options = self._options
        if options.record and not self._recording:
            self._open_recording(options.record)
        body = self._conversation.body
        with (
            open_display(options.markdown and not _asks_for_json(body)) as display,
            Reporter(display, options, body["model"]) as reporter,
            waking_on_signals(),
        ):
            if self._recording:
                self._recording.warn = display.warn
            reporter.on_answer = cache(self._conversation.begin_answer)  # so it runs once
            try:
                self._send(messages, reporter, watch)
            finally:
                self.attempts += reporter.attempts

    def _send(self, asked: list[Json], reporter: Reporter, watch: Watcher) -> None:
        calls, tool = self._client.messages, self._conversation.tool
        arguments = self._arguments(asked)

        def keep(history: list[Json], last: rillet.Message) -> None:
            warn = reporter.display.warn
            self._conversation.add_answer(asked, history, last, warn, reporter.thinking_was_refused)

        if not self._options.streams:
            with reporter.listening():
                whole: rillet.Message = calls.create(**arguments)
            try:
                reporter.whole(whole)
            finally:
                keep(asked, whole)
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
            keep(history, message or stream.snapshot)

    def _arguments(self, messages: list[Json]) -> Json:
        # As `extra_body`, no field of a file can be taken for one of the library's own keywords.
        fields = self._defaults | self._conversation.request(messages)
        required = {name: fields.pop(name) for name in ("model", "max_tokens", "messages")}
        return required | {"extra_body": fields, "recorder": self._recorder}

    def _open_recording(self, path: str) -> None:
        options = self._options
        inputs = [options.request, options.conversation, options.schema, *options.attach]
        if path != "-" and os.path.realpath(path) in map(os.path.realpath, filter(None, inputs)):
            raise CommandError(f"--record would overwrite {path}, which is also an input.")
        self._recording = self.enter_context(closing(RecordingFile(path)))
        self._recorder = rillet.Recorder(self._recording)


def _asks_for_json(body: Json) -> bool:
    config = body.get("output_config")
    return isinstance(config, dict) and bool(config.get("format"))


class RecordingFile:
    """Where `--record` writes. The answer is worth more, so a failed write is only a warning."""

    def __init__(self, path: str) -> None:
        self.warn: Callable[[str], None] = say
        self._path = path
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._controls = ControlFilter()
        with file_errors(f"{path} cannot be written"):
            self._file = None if path == "-" else open(path, "wb")  # noqa: SIM115

    def write(self, data: bytes) -> None:
        if self._file is None:
            self._print(data)
        elif not self._file.closed:
            try:
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                self.close()
                self.warn(f"The recording in {self._path} is incomplete: {reason(error)}.")

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # `write` has reported it
                self._file.close()

    def _print(self, data: bytes) -> None:
        """On stdout the recording takes the answer's place, so a failure does end the command."""
        with file_errors("The output cannot be written", ExitCode.FAILED):
            try:
                if sys.stdout.isatty():
                    sys.stdout.write(self._controls.feed(self._decoder.decode(data)))
                else:
                    sys.stdout.buffer.write(data)
                sys.stdout.flush()
            except BrokenPipeError:
                raise click.exceptions.Exit(ExitCode.PIPE_CLOSED) from None
