"""Fuzz the turn: whatever a server sends, the caller gets an answer or a `rillet.Error`.

Usage: python fuzz/turn.py -max_total_time=600
"""

import sys

import atheris
import msgspec

with atheris.instrument_imports(include=["rillet", "hostile_server"]):
    from hostile_server import Choices, HostileServer

    import rillet
    from rillet._client.arguments import call_spec
    from rillet._client.calls import client_context
    from rillet._client.settings import Settings
    from rillet._core.call import create_message
    from rillet._core.steps import Step, TransportFailure
    from rillet._stream.append_only import AppendOnly
    from rillet._stream.state import END, Reader, StreamState, View
    from rillet._wire.sse import encode_frame

_REQUEST = {"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}
_READERS = {
    "events": lambda state: state.views.events,
    "text": lambda state: state.views.text,
    "loop": lambda state: state.views.sdk_events,
    "raw": lambda state: state.views.plain_events,
    "relay": lambda state: View(
        stream := AppendOnly(state.log, state.views._hold, "whole calls"), stream.next
    ),
}


class Fold:
    """The text of the events, which must be one well-formed response."""

    def __init__(self):
        self.blocks = None
        self.stopped = False

    def take(self, event):
        assert not self.stopped, "an event follows message_stop"
        match event.type:
            case "message_start":
                assert self.blocks is None, "a second message_start"
                self.blocks = []
            case "content_block_start":
                assert event.index == len(self.blocks), "blocks are numbered with a gap"
                self.blocks.append("")
            case "content_block_delta" | "content_block_stop" | "rewind":
                assert 0 <= event.index < len(self.blocks), f"{event.type} names no block"
                withdrawn = event.type == "content_block_stop" and event.get("incomplete") is True
                if event.type == "rewind" or withdrawn:
                    del self.blocks[event.index :]
                elif event.type == "content_block_delta" and event.delta.type == "text_delta":
                    self.blocks[event.index] += event.delta.text
            case "message_stop":
                self.stopped = True

    def tap(self, log):
        """Both streams fold the events that they take."""
        librarys_fold = log.read

        def tapped(event):
            if not event.type.startswith("rillet."):
                self.take(event)
            librarys_fold(event)

        log.read = tapped


class AppendOnlyCheck:
    """Blocks come one after another, and nothing is added to one that has ended."""

    def __init__(self):
        self.count, self.is_open = 0, False

    def take(self, event):
        assert event.type != "rewind", "a rewind in the append-only view"
        encode_frame(event.to_dict())
        if event.type in ("content_block_start", "message_stop"):
            assert not self.is_open, f"{event.type} while a block is open"
            self.count, self.is_open = self.count + 1, True
        elif event.type in ("content_block_delta", "content_block_stop"):
            assert self.is_open and event.index == self.count - 1, "its block has ended"
            self.is_open = event.type == "content_block_delta"
            self.count -= event.to_dict().get("incomplete") is True and not self.is_open


def use_event(event):
    event.to_dict()
    if event.type == "input_json":
        list(event.changes)


def use_message(message):
    """What a caller does with an answer, whole or partial."""
    message.text.encode()
    message.to_json()
    message.to_param()
    message.total_usage.to_dict()
    ids = [block.id for block in message.content if block.type == "tool_use"]
    assert all(ids) and len(set(ids)) == len(ids), "a call lacks an id of its own"
    for call in message.tool_calls:
        assert call.name, "a call has no name"
        assert (call.input is not None) == (call.status == "complete"), "status belies input"
        assert isinstance(call.repaired_input, dict | None)


def read(state, server, view):
    reader, appends = Reader(view, is_running=bool), AppendOnlyCheck()
    while (action := state.next_action(reader, "fuzzer")) is not END:
        if isinstance(action, str):
            action.encode()
        elif not isinstance(action, Step):
            use_event(action)
            if isinstance(view.stream, AppendOnly) and view is not state.views.text:
                appends.take(action)
        elif isinstance(outcome := server.perform(action), TransportFailure):
            state.fail(outcome)
        else:
            state.advance(outcome)
    return state.final()


def begin(choose, server, relayed):
    recovery = choose.among(("continue", "continue", "prefill", "restart", "off"))
    settings = Settings({"base_url": "http://127.0.0.1", "api_key": "dummy", "recovery": recovery})
    settings.clock = server.clock
    spec = call_spec(settings, "messages", _REQUEST, choose.below(8) < 7)
    spec = msgspec.structs.replace(spec, is_relayed=relayed)
    context, _ = client_context(settings, _REQUEST)
    flow = create_message(spec, context)
    return StreamState(context.log, flow, choose.among(("auto", "auto", "all", "nothing")))


def check(data):
    choose = Choices(data)
    server, reader = HostileServer(choose), choose.among(tuple(_READERS))
    state, fold = begin(choose, server, reader == "relay"), Fold()
    fold.tap(state.log)
    view = _READERS[reader](state)
    try:
        message = read(state, server, view)
    except rillet.Error as error:
        str(error).encode()
        if isinstance(error, rillet.RewindError):
            assert reader != "events" and state.views._hold != "all", "a needless RewindError"
        if error.partial is not None:
            use_message(error.partial)
    else:
        assert fold.stopped and message.stop_reason, "half an answer passes as whole"
        assert "".join(fold.blocks) == message.text, "the events do not fold to the message"
        use_message(message)


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-max_len=512", "-len_control=0", *sys.argv[1:]], check)
    atheris.Fuzz()
