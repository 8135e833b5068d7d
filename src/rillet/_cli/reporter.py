"""What each event of an answer puts on the display."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self, TextIO

import rillet

from .._types.message import total_cost, total_usage
from .display import Bookmark, Display, json_text, one_line
from .errors import CommandError, cause, exit_code, sentence
from .options import Options

_STOPS = {
    "max_tokens": "The answer was cut short by max_tokens; raise --max-tokens for the rest.",
    "model_context_window_exceeded": "The answer was cut short: the context window is full.",
    "schema_enforcement_failed": "The answer does not fit the schema that was asked for.",
}
_COUNTS = {
    "input_tokens": "input",
    "cache_read_input_tokens": "cache read",
    "cache_creation_input_tokens": "cache write",
    "output_tokens": "output",
}
_LOG = logging.getLogger("rillet")
_ANSWER_EVENTS = ("content_block_delta", "message_stop")
_SHOWN_INPUT = 200
_LONGEST_THOUGHT = 2000
_LONGEST_QUOTE = 100


@dataclass
class _Call:
    name: str
    whole_input: object
    beginning: str = ""
    fragments: int = 0


class Reporter:
    def __init__(self, display: Display, options: Options, asked_model: str | None = None) -> None:
        """Without `asked_model` the answer is a playback, which shows more of how it arrived."""
        self.display = display
        self.attempts: list[rillet.Attempt] = []
        self.thinking_was_refused = False
        self.on_answer: Callable[[], None] = lambda: None
        """Called before each piece of the answer is shown."""
        self._options = options
        self._asked_model = asked_model
        self._output = options.output
        self._text_blocks: dict[int, Bookmark] = {}
        self._calls: dict[int, _Call] = {}
        self._thought = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A failed answer is paid for too, so its usage is reported as well."""
        if self._options.usage and self.attempts:
            self.display.end_text()
            self.display.note(usage_line(self.attempts))

    def follow(self, stream: rillet.Stream) -> rillet.Message:
        """Show a stream to its end. It must not have been entered yet."""
        self.display.status("waiting")
        may_restart = self.display.can_restart and self._options.hold != "all"
        append_only = self._output == "text" and not may_restart
        try:
            with stream:
                for item in stream.text_and_events() if append_only else stream.events():
                    if isinstance(item, str) or item.type in _ANSWER_EVENTS:
                        self.on_answer()
                    if isinstance(item, str):
                        self.display.text(item)
                        continue
                    if self._output == "events":
                        self.display.json(item.to_dict())
                    self.event(item)
                message = stream.get_final_message()
        except (rillet.Error, KeyboardInterrupt) as error:
            self._count(getattr(error, "attempts", ()) or stream.snapshot.attempts)
            self._end_thought()
            if stream.snapshot.content:
                self._show_json(stream.snapshot)
            raise
        self._show_json(message)
        return message

    def whole(self, message: rillet.Message) -> None:
        """Show an answer that was not streamed."""
        self.on_answer()
        for index, block in enumerate(message.content):
            self._begin_block(index, block)
            if isinstance(block, rillet.TextBlock):
                self._add_text(index, block.text)
            elif isinstance(block, rillet.ThinkingBlock):
                self._add_thought(block.thinking)
            self._end_block(index)
        self._show_json(message)
        self._end_message(message)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Around a call that has no stream, and so reports its retries only to the log."""
        self.display.status("waiting")
        _LOG.addFilter(self._show_record)
        try:
            yield
        except rillet.Error as error:
            self._count(error.attempts)
            raise
        finally:
            _LOG.removeFilter(self._show_record)

    def _show_record(self, record: logging.LogRecord) -> bool:
        if event := getattr(record, "event", None):
            self.event(event)
        return True

    def _show_json(self, message: rillet.Message) -> None:
        if self._output == "json":
            self.display.json(message.to_dict(), spread=True)

    def _count(self, attempts: Sequence[rillet.Attempt]) -> None:
        """An error that follows a whole message, as at a run's limit, repeats its attempts."""
        self.attempts += [attempt for attempt in attempts if attempt not in self.attempts]

    def _is_other_model(self, model: str | None) -> bool:
        return self._asked_model not in (None, model)

    def event(self, event: rillet.Event) -> None:
        if event.type == "content_block_delta":
            if getattr(event, "replayed", False):  # shown before the server resumed the turn
                return
            if event.delta.type == "text_delta":
                self._add_text(event.index, event.delta.text)
            elif event.delta.type == "thinking_delta":
                self._add_thought(event.delta.thinking)
            elif event.delta.type == "input_json_delta":
                self._add_input(event.index, event.delta.partial_json)
        elif event.type == "content_block_start":
            self._begin_block(event.index, event.content_block)
        elif event.type == "content_block_stop":
            self._end_block(event.index)
        elif event.type == "message_stop":
            self._end_message(event.message)
        elif event.type == "rewind":
            self._rewind(event.index)
        elif event.type == "retry":
            self._end_thought()
            whom = f" with {event.model}" if self._is_other_model(event.model) else ""
            when = f"in {event.delay:.1f} s"
            self.display.warn(f"retry {event.attempt}{whom} {when}: {cause(event.error)}")
            self.display.status("retrying", event.delay)
        elif event.type == "notice":
            self.thinking_was_refused |= event.kind == "thinking_left_out"
            self.display.warn(f"notice ({event.kind}): {event.message}")
        elif event.type == "tool_result":
            self._tool_result(event.is_error, event.content)

    def _begin_block(self, index: int, block: Any) -> None:
        if block.type == "text":
            return
        self.display.end_paragraph()
        if block.type.endswith("tool_use"):
            self._calls[index] = _Call(one_line(block.get("name"), 128), block.get("input"))
            self.display.status(self._calls[index].name)
        elif block.type in ("thinking", "redacted_thinking"):
            self.display.status("thinking")

    def _add_text(self, index: int, text: str) -> None:
        if self._output != "text":
            self.display.status("receiving")
        elif text:
            if index not in self._text_blocks:
                self._text_blocks[index] = self.display.bookmark()
            self.display.text(text)

    def _add_thought(self, text: str) -> None:
        if self._output != "text":  # the JSON has it
            return
        *endings, rest = text.split("\n")
        for ending in endings:
            self._end_thought(ending)
        self._thought += rest
        if len(self._thought) > _LONGEST_THOUGHT:
            self._end_thought()
        self.display.status(f"thinking: {self._thought[-60:]}")

    def _end_thought(self, ending: str = "") -> None:
        line, self._thought = self._thought + ending, ""
        if line.strip():
            self.display.note(f"thinking: {line}")

    def _add_input(self, index: int, fragment: str) -> None:
        if (call := self._calls.get(index)) and fragment:
            call.fragments += 1
            call.beginning = (call.beginning + fragment)[: _SHOWN_INPUT * 2]
            self.display.status(f"{call.name} {call.beginning}")

    def _end_block(self, index: int) -> None:
        self._end_thought()
        if call := self._calls.pop(index, None):
            shown = one_line(call.beginning or json_text(call.whole_input), _SHOWN_INPUT)
            if self._asked_model is None and call.fragments > 1:
                shown += f" (in {call.fragments} fragments)"
            self.display.note(f"tool call: {call.name} {shown}")
            self.display.status("waiting")

    def _tool_result(self, failed: bool, content: object) -> None:
        if failed:
            self.display.warn(f"tool error: {one_line(content, _SHOWN_INPUT)}")
        else:
            lines = len(str(content).splitlines())
            self.display.note(f"tool result: {lines} line{'' if lines == 1 else 's'}")
        self.display.status("waiting")

    def _rewind(self, index: int) -> None:
        self._end_thought()
        self._calls = {at: call for at, call in self._calls.items() if at < index}
        dropped = [self._text_blocks.pop(at) for at in sorted(self._text_blocks) if at >= index]
        if dropped:
            label = "last part restarted" if self._text_blocks else "answer restarted"
            self.display.restart(dropped[0], label)

    def _end_message(self, message: rillet.Message) -> None:
        self._count(message.attempts)
        self._text_blocks = {}
        self.display.end_text()
        if self._output == "text":
            for line in _source_lines(message):
                self.display.note(line)
        if message.attempts and self._is_other_model(model := message.attempts[-1].model):
            self.display.note(one_line(f"{model} answered in place of {self._asked_model}."))
        for call in message.tool_calls:
            if call.status != "complete":
                self.display.warn(
                    f"The input of the {call.name} call is {call.status}: {call.reason}."
                )
        if stop := _stop_warning(message):
            self.display.warn(stop)


def usage_line(attempts: list[rillet.Attempt]) -> str:
    total, counts = total_usage(attempts), []
    for field, label in _COUNTS.items():
        count = total.get(field)
        if count or "cache" not in field:
            counts.append(f"{count if isinstance(count, int) else 'unknown'} {label}")
    requests = f", over {len(attempts)} requests" if len(attempts) > 1 else ""
    caveat = " (incomplete: a request was cut, so more may be billed)" if total.incomplete else ""
    price = "" if (cost := total_cost(attempts)) is None else f", ${cost:.4f}"
    return f"usage: {', '.join(counts)} tokens{requests}{caveat}{price}"


def _stop_warning(message: rillet.Message) -> str | None:
    reason = str(message.stop_reason)
    if reason in ("end_turn", "stop_sequence", "tool_use"):
        return None if message.content else "The answer is empty."
    if reason == "refusal":
        details = message.get("stop_details")
        why = isinstance(details, dict) and (details.get("explanation") or details.get("category"))
        return "The model stopped with a refusal" + (f": {why}" if why else ".")
    return _STOPS.get(reason, f"The answer stopped for {reason}.")


def open_display(markdown: bool = False) -> Display:
    if markdown and _is_terminal(sys.stdout):
        from .markdown import MarkdownDisplay

        return MarkdownDisplay()
    if _is_terminal(sys.stderr):
        from .terminal import PlainDisplay

        return PlainDisplay()
    return Display()


def _is_terminal(file: TextIO) -> bool:
    """Whether it is one that can move its cursor, and is not in use by another job."""
    if os.name != "posix" or not file.isatty() or os.environ.get("TERM") == "dumb":
        return False
    try:
        return os.tcgetpgrp(file.fileno()) == os.getpgrp()
    except OSError:  # not our controlling terminal, so no job control applies
        return True


def _source_lines(message: rillet.Message) -> list[str]:
    """Each source once, in the order in which the answer first cites it."""
    sources = dict.fromkeys(
        _source(citation)
        for block in message.to_dict()["content"]
        if isinstance(block.get("citations"), list)
        for citation in block["citations"]
        if isinstance(citation, dict)
    )
    lines = [f"[{number}] {source}" for number, source in enumerate(sources, 1)]
    return ["Sources:", *lines] if lines else []


def _source(citation: dict[str, Any]) -> str:
    title = citation.get("title") or citation.get("document_title")
    if address := citation.get("url") or citation.get("source"):
        return one_line(f"{title} - {address}" if title else address)
    if not title:
        index = citation.get("document_index")
        title = f"Document {index + 1}" if isinstance(index, int) else "Untitled"
    first, end = citation.get("start_page_number"), citation.get("end_page_number")
    if isinstance(first, int):
        last = end - 1 if isinstance(end, int) else first  # the end is exclusive
        title = f"{title}, pages {first}-{last}" if last > first else f"{title}, page {first}"
    quote = one_line(citation.get("cited_text") or "", _LONGEST_QUOTE)
    return one_line(f'{title}: "{quote}"' if quote else title)


@contextmanager
def error_event(options: Options) -> Iterator[None]:
    """With --events, a failure is also the last line, in the shape of the API's own."""
    try:
        yield
    except (rillet.Error, CommandError, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt):
            kind, message = "interrupted", "The answer was stopped with Ctrl-C."
        else:
            theirs = error.type if isinstance(error, rillet.APIStatusError) else None
            kind, message = theirs or f"{exit_code(error).name.lower()}_error", sentence(error)
        if options.events:
            with suppress(OSError):  # the failure itself matters more
                Display().json({"type": "error", "error": {"type": kind, "message": message}})
        raise
