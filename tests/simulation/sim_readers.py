"""Each way to read a stream, as a program would use it, and what that program may rely on."""

from itertools import groupby

from invariants import Fold, parsed, require
from sim_answers import calls_in, text_in

from rillet._stream.append_only import AppendOnly
from rillet._stream.state import View

_HELPER_EVENTS = ("text", "thinking", "input_json", "citation", "signature")


class EventReader:
    """`stream.events()`."""

    def __init__(self, state, hold, rng):
        self.view = state.views.events
        self.fold = Fold()

    def take(self, event):
        require(not event.type.startswith("rillet."), "a reader was shown the core's own event")
        self.fold.take(event.to_dict())

    def check_answer(self, message):
        require(self.fold.stopped, "the reader got no message_stop")
        require(
            self.fold.message() == message.to_dict(), "the reader's events give another message"
        )

    def check_error(self, partial, received):
        require(partial.to_dict() == self.fold.message(), "the events do not fold to partial")

    def check_rewind_error(self, partial, received):
        require(False, "events() refused a rewind")


class TextReader:
    """`stream.text_stream`."""

    def __init__(self, state, hold, rng):
        self.view, self.hold = state.views.text, hold
        self.shown = ""

    def take(self, text):
        self.shown += text

    def check_answer(self, message):
        require(self.shown == message.text, f"text_stream showed {self.shown!r}")

    def check_error(self, partial, received):
        if self.hold == "all":
            require(not self.shown, "text of a turn that never became whole was shown")
        else:
            require(partial.text == self.shown, "partial is not the text that was shown")
        # Where the reader is ahead of a restart, its older text stands.
        ahead = self.shown.startswith(received.text) and self.shown != received.text
        require(ahead or _content(partial) == received.message()["content"], "partial lacks a part")

    def check_rewind_error(self, partial, received):
        require(self.hold != "all", 'a RewindError with hold="all"')
        require(partial.text == self.shown, "a RewindError's partial is not what was shown")
        require(text_in(received.taken_back), "a RewindError, though no text was taken back")


class LoopReader(EventReader):
    """`for event in stream`, in a loop that runs each call at its stop."""

    def __init__(self, state, hold, rng):
        self.view, self.hold = state.views.sdk_events, hold
        self.fold = Fold()
        self.shown = ""
        self.ran = []

    def take(self, event):
        if event.type == "text":
            self.shown += event.text
            require(event.snapshot == self.fold.blocks[event.index]["text"], "a wrong snapshot")
        elif event.type not in _HELPER_EVENTS:
            require(event.type != "rewind" or self.hold != "all", 'a rewind with hold="all"')
            super().take(event)
        if event.type == "content_block_stop" and event.content_block.type == "tool_use":
            self.ran.append(event.content_block.to_dict())

    def check_answer(self, message):
        super().check_answer(message)
        require(self.shown == message.text, f"the loop showed {self.shown!r}")
        if self.hold != "nothing":
            require(self.ran == calls_in(_content(message)), f"the loop ran {self.ran}")

    def check_error(self, partial, received):
        require(self.hold == "nothing" or not self.ran, "a call ran, and then the turn failed")
        require(_content(partial) == received.message()["content"], "partial lacks a part")

    def check_rewind_error(self, partial, received):
        require(self.hold == "nothing" or not self.ran, "a call ran, and then the turn failed")
        TextReader.check_rewind_error(self, partial, received)


class AppendOnlyReader(EventReader):
    """`create(stream=True)`."""

    reads = "blocks"

    def __init__(self, state, hold, rng):
        stream = AppendOnly(state.log, hold, self.reads)
        self.view, self.hold = View(stream, stream.next), hold
        self.fold = Fold()
        self._was_rewound = False
        state.log.observers.append(self._observe)

    def _observe(self, event):
        self._was_rewound |= event.type == "rewind"

    def _comparable(self, blocks):
        """Text that is taken back and repeated may be divided otherwise the second time."""
        return _with_text_joined(blocks) if self._was_rewound and self.hold != "all" else blocks

    def check_answer(self, message):
        require(self.fold.stopped, "the reader got no message_stop")
        folded, whole = (
            fields | {"content": self._comparable(fields["content"])}
            for fields in (self.fold.message(), message.to_dict())
        )
        require(folded == whole, "the reader's events give another message")

    def take(self, event):
        require(event.type != "rewind", "a rewind in the append-only view")
        super().take(event)

    def check_error(self, partial, received):
        self._check_nothing_ran()
        require(self.hold != "all" or not self.fold.blocks, "part of a failed turn was delivered")
        # Where the reader is ahead of a restart, its older text stands. Blank text still waits.
        shown, compared = self.fold.text, received.text.rstrip()
        is_ahead = partial.text == shown != received.text and shown.startswith(compared)
        require(
            is_ahead or _content(partial) == received.message()["content"], "partial lacks a part"
        )

    def check_rewind_error(self, partial, received):
        self._check_nothing_ran()
        require(self.hold != "all", 'a RewindError with hold="all"')
        require(partial.text == self.fold.text, "a RewindError's partial is not what was shown")
        if self.hold == "auto":
            require(text_in(received.taken_back).strip(), "a RewindError that waiting would avoid")

    def _check_nothing_ran(self):
        has_calls = calls_in(self.fold.blocks)
        require(self.hold == "nothing" or not has_calls, "a call of a failed turn was delivered")


class RelayReader(AppendOnlyReader):
    """The transport and the proxy, whose clients would repair and run a broken call."""

    reads = "whole calls"

    def __init__(self, state, hold, rng):
        super().__init__(state, hold, rng)
        self._events_until_let_go = rng.choice((-1, -1, -1, rng.randrange(1, 30)))

    def take(self, event):
        super().take(event)
        if event.type == "content_block_stop":
            (block,) = parsed([self.fold.blocks[event.index]], "tool_use")
            require(
                block["type"] != "tool_use" or block["input"] is not None, "a broken call ended"
            )
        self._events_until_let_go -= 1
        if self._events_until_let_go == 0:  # as the proxy does after a long wait
            self.view.stream.let_go()
            self.hold = "nothing"

    def check_answer(self, message):
        whole = [block for block in _content(message) if block.get("input", {}) is not None]
        require(self.fold.stopped, "the reader got no message_stop")
        require(self.fold.fields["stop_reason"] == message.stop_reason, "another stop reason")
        sent = parsed(self.fold.blocks, "tool_use")
        require(self._comparable(sent) == self._comparable(whole), "the relay sent other blocks")


def _with_text_joined(blocks):
    """Neighbouring blocks of plain text become one. An empty block stays, since it does harm."""

    def is_plain(block):
        return block.keys() == {"type", "text"} and bool(block["text"])

    joined = []
    for plain, group in groupby(blocks, is_plain):
        run = list(group)
        joined += [{"type": "text", "text": text_in(run)}] if plain else run
    return joined


def _content(message):
    return message.to_dict()["content"]


READERS = {
    "events": EventReader,
    "text_stream": TextReader,
    "SDK loop": LoopReader,
    "append-only": AppendOnlyReader,
    "relay": RelayReader,
}
