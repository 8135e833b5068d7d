"""What each event of an answer puts on the display."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import rillet

from ..errors import cause
from .citations import source_lines
from .display import Bookmark, Display
from .sanitize import json_text, one_line

Format = Literal["text", "json", "events", "nothing"]

_STOPS = {
    "end_turn": None,
    "stop_sequence": None,
    "tool_use": None,
    "max_tokens": "The answer was cut short by max_tokens; raise --max-tokens for the rest.",
    "refusal": "The model stopped with a refusal",
    "model_context_window_exceeded": "The answer was cut short: the context window is full.",
    "schema_enforcement_failed": "The answer does not fit the schema that was asked for.",
}
_COUNTS = {
    "input_tokens": "input",
    "cache_read_input_tokens": "cache read",
    "cache_creation_input_tokens": "cache write",
    "output_tokens": "output",
}
_SHOWN_INPUT = 200
_LONGEST_THOUGHT = 2000


@dataclass
class _Call:
    name: str
    whole_input: object
    beginning: str = ""
    fragments: int = 0


class Reporter:
    def __init__(
        self,
        display: Display,
        output: Format = "text",
        *,
        asked_model: str | None = None,
        holds_all: bool = False,
        counts_fragments: bool = False,
    ) -> None:
        self.display = display
        self.failed_over = False
        """Whether any request went to another model than `asked_model`."""
        self._asked_model = asked_model
        self._holds_all = holds_all
        self._usages: list[rillet.Usage] = []
        """One for each request."""
        self._output = output
        self._counts_fragments = counts_fragments
        self._text_blocks: dict[int, Bookmark] = {}
        self._calls: dict[int, _Call] = {}
        self._thought = ""

    def follow(self, stream: rillet.Stream) -> rillet.Message:
        """Show a stream to its end. It must not have been entered yet."""
        self.display.status("waiting")
        shows_once = self._output == "text" and (self._holds_all or not self.display.can_restart)
        try:
            with stream:
                for item in stream.text_and_events() if shows_once else stream.events():
                    if isinstance(item, str):
                        self.display.text(item)
                        continue
                    if self._output == "events":
                        self.display.json(item.to_dict())
                    self.event(item)
                message = stream.get_final_message()
        except (rillet.Error, KeyboardInterrupt) as error:
            self._count_failed(error, stream.snapshot)
            self._end_thought()
            if self._output == "json" and stream.snapshot.content:
                self.display.json(stream.snapshot.to_dict(), spread=True)
            raise
        if self._output == "json":
            self.display.json(message.to_dict(), spread=True)
        return message

    def whole(self, message: rillet.Message) -> None:
        """Show an answer that was not streamed."""
        for index, block in enumerate(message.content):
            self._begin_block(index, block)
            if isinstance(block, rillet.TextBlock):
                self._add_text(index, block.text)
            elif isinstance(block, rillet.ThinkingBlock):
                self._add_thought(block.thinking)
            self._end_block(index)
        if self._output == "json":
            self.display.json(message.to_dict(), spread=True)
        self._end_message(message)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Around a call that has no stream, and so reports its retries only to the log."""
        handler, logger = _Listener(self), logging.getLogger("rillet")
        self.display.status("waiting")
        logger.addHandler(handler)
        try:
            yield
        except rillet.Error as error:
            self._count_failed(error, None)
            raise
        finally:
            logger.removeHandler(handler)

    @contextmanager
    def usage_at_end(self, wanted: bool) -> Iterator[None]:
        """A failed answer is paid for too, so its usage is reported as well."""
        try:
            yield
        finally:
            if wanted and self._usages:
                self.display.end_text()
                self.display.note(_usage_line(self._usages))

    def _count_failed(self, error: BaseException, partial: rillet.Message | None) -> None:
        if isinstance(error, rillet.Error) and error.attempts:
            self._count(error.attempts)
        elif partial and partial.stop_reason is None:
            self._count(partial.attempts)

    def _count(self, attempts: Iterable[Any]) -> None:
        for attempt in attempts:
            self._usages.append(attempt.usage)
            self.failed_over |= self._is_other_model(attempt.model)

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
            why = one_line(cause(event.error))
            whom = f" with {one_line(event.model)}" * self._is_other_model(event.model)
            line = f"retry {event.attempt}{whom} in {event.delay:.1f} s: {why}"
            self.display.note(line, "warning")
            self.display.status("retrying", event.delay)
        elif event.type == "notice":
            self.display.note(one_line(f"notice ({event.kind}): {event.message}"), "warning")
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
        *lines, self._thought = (self._thought + text).split("\n")
        for line in lines:
            self._show_thought(line)
        if len(self._thought) > _LONGEST_THOUGHT:
            self._end_thought()
        self.display.status(f"thinking: {self._thought[-60:]}")

    def _end_thought(self) -> None:
        thought, self._thought = self._thought, ""
        self._show_thought(thought)

    def _show_thought(self, line: str) -> None:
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
            if self._counts_fragments and call.fragments > 1:
                shown += f" (in {call.fragments} fragments)"
            self.display.note(f"tool call: {call.name} {shown}")
            self.display.status("waiting")

    def _tool_result(self, failed: bool, content: object) -> None:
        if failed:
            self.display.note(f"tool error: {one_line(content, _SHOWN_INPUT)}", "warning")
        else:
            lines = len(str(content).splitlines())
            self.display.note(f"tool result: {lines} line{'s' * (lines != 1)}")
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
            for line in source_lines(message):
                self.display.note(line)
        if message.attempts and self._is_other_model(model := message.attempts[-1].model):
            self.display.note(one_line(f"{model} answered in place of {self._asked_model}."))
        for call in message.tool_calls:
            if call.status != "complete":
                warning = f"The input of the {call.name} call is {call.status}: {call.reason}."
                self.display.note(one_line(warning), "warning")
        if stop := _stop_warning(message):
            self.display.note(one_line(stop), "warning")


def _usage_line(usages: list[rillet.Usage]) -> str:
    counts = []
    for field, label in _COUNTS.items():
        known = [count for usage in usages if isinstance(count := usage.get(field), int)]
        if sum(known) or "cache" not in field:
            counts.append(f"{sum(known) if known else 'unknown'} {label}")
    requests = f", over {len(usages)} requests" if len(usages) > 1 else ""
    return f"usage: {', '.join(counts)} tokens{requests}"


def _stop_warning(message: rillet.Message) -> str | None:
    reason = str(message.stop_reason)
    warning = _STOPS.get(reason, f"The answer stopped for {reason}.")
    if reason == "refusal":
        details = message.get("stop_details")
        why = isinstance(details, dict) and (details.get("explanation") or details.get("category"))
        return f"{warning}: {why}" if why else f"{warning}."
    if warning is None and not message.content:
        return "The answer is empty."
    return warning


class _Listener(logging.Handler):
    def __init__(self, reporter: Reporter) -> None:
        super().__init__(logging.WARNING)
        self._reporter = reporter

    def emit(self, record: logging.LogRecord) -> None:
        if event := getattr(record, "event", None):
            self._reporter.event(event)
        else:
            self._reporter.display.note(one_line(record.getMessage()), "warning")
