"""Fuzz the turn: whatever a server sends, the caller gets an answer or a `rillet.Error`.

Usage: python fuzz/turn.py -max_total_time=600
"""

import sys

import atheris

with atheris.instrument_imports(include=["rillet", "hostile_server"]):
    from hostile_server import Choices, HostileServer

    import rillet
    from rillet._client import calls
    from rillet._client.settings import Settings
    from rillet._core.steps import Step, TransportFailure
    from rillet._stream.state import END, Reader
    from rillet._stream.views import EventView

_REQUEST = {"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}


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
                if event.type == "rewind":
                    del self.blocks[event.index :]
                elif event.type == "content_block_delta" and event.delta.type == "text_delta":
                    self.blocks[event.index] += event.delta.text
            case "message_stop":
                self.stopped = True

    def tap(self, builder):
        """Every view folds the events that it takes."""
        librarys_fold = builder.apply

        def tapped(event):
            self.take(event)
            librarys_fold(event)

        builder.apply = tapped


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
    for call in message.tool_calls:
        assert (call.input is not None) == (call.status == "complete"), "status belies input"
        assert isinstance(call.repaired_input, dict | None)


def read(state, server, view):
    reader = Reader(view, is_running=bool)
    while (action := state.next_action(reader, "fuzzer")) is not END:
        if isinstance(action, str):
            action.encode()
        elif not isinstance(action, Step):
            use_event(action)
        elif isinstance(outcome := server.perform(action), TransportFailure):
            state.fail(outcome)
        else:
            state.advance(outcome)
    return state.final()


def check(data):
    choose = Choices(data)
    server, fold = HostileServer(choose), Fold()
    recovery = choose.among(("continue", "continue", "prefill", "restart", "off"))
    settings = Settings({"base_url": "http://127.0.0.1", "api_key": "dummy", "recovery": recovery})
    settings.clock = server.clock
    state = calls.message(settings, _REQUEST, streamed=choose.below(8) < 7)
    fold.tap(state.inbox.delivered)
    view = choose.among((EventView(state.inbox), state.text_view, state.sdk_view))
    try:
        message = read(state, server, view)
    except rillet.Error as error:
        str(error).encode()
        if error.partial is not None:
            use_message(error.partial)
    else:
        assert fold.stopped and message.stop_reason, "half an answer passes as whole"
        assert "".join(fold.blocks) == message.text, "the events do not fold to the message"
        use_message(message)


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-max_len=512", "-len_control=0", *sys.argv[1:]], check)
    atheris.Fuzz()
