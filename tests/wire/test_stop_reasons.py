"""A stop reason is not the last word."""

import pytest
from support.fake_time import Answer, FakeTime
from support.wire import START, STOP, call, delta, reason, saying, sse, start, stop, text

import rillet

SAID = [START, start(0), text(0, "a"), text(0, "b"), stop(0)]
VETO = {"type": "error", "error": {"type": "permission_error", "message": "Vetoed"}}
GARBLED = b'data: {"type": "cont\n\n'


def shell(*events):
    return FakeTime(Answer([sse(event) for event in events]), max_retries=0)


@pytest.mark.parametrize(
    "ending",
    [
        [reason(), VETO],
        [reason(), STOP, VETO],
        [sse(reason(), STOP, b"data: [DONE]\n\n", VETO)],
        [reason(None), STOP, VETO],
        [reason(), GARBLED, VETO],
        [reason(), STOP, sse(VETO).rstrip()],
    ],
)
def test_an_error_after_the_stop_reason_wins(ending):
    error = shell(*SAID, *ending).error()
    assert isinstance(error, rillet.PermissionDeniedError)
    assert (error.partial.text, error.partial.stop_reason) == ("ab", None)


@pytest.mark.parametrize(
    "ending",
    [
        [reason(), text(0, "c")],
        [reason(), text(0, ""), text(0, "c"), STOP],
        [reason(), STOP, call(1)],
        [reason(), GARBLED, text(0, "d"), reason(), STOP],
        [reason("error"), text(0, "c"), reason(), STOP],
    ],
)
def test_content_after_the_stop_reason_voids_it(ending):
    assert isinstance(shell(*SAID, *ending).error(), rillet.APIConnectionError)


def test_a_response_that_goes_on_after_its_stop_ends_with_the_next():
    message = shell(*SAID, reason(), STOP, call(1), stop(1), reason("tool_use"), STOP).run()
    assert (message.stop_reason, len(message.tool_calls)) == ("tool_use", 1)


@pytest.mark.parametrize(
    "ending",
    [
        [reason(), start(1), text(1, ""), stop(1), STOP],
        [reason(), delta(1, "signature_delta", signature="s"), STOP],
        [reason(), STOP, GARBLED, stop(0), {"type": "novel"}],
        [reason(), STOP, *saying("a", "b")],
    ],
)
def test_what_adds_nothing_leaves_the_stop_reason_alone(ending):
    message = shell(*SAID, *ending).run()
    assert (message.text, message.stop_reason) == ("ab", "end_turn")


@pytest.mark.parametrize(
    ("first", "second", "wins"),
    [
        ("max_tokens", "end_turn", "max_tokens"),
        ("max_tokens", "tool_use", "max_tokens"),
        ("refusal", "end_turn", "refusal"),
        ("tool_use", "end_turn", "tool_use"),
        ("end_turn", "tool_use", "tool_use"),
        ("end_turn", "max_tokens", "max_tokens"),
    ],
)
def test_a_routine_reason_does_not_erase_a_telling_one(first, second, wins):
    assert shell(*SAID, call(1), reason(first), reason(second), STOP).run().stop_reason == wins


def test_blocks_still_close_and_are_signed_after_an_early_message_stop():
    thought = [START, start(0, "thinking"), delta(0, "thinking_delta", thinking="Hm.")]
    signed = [delta(0, "signature_delta", signature="s"), stop(0)]
    reader = shell(*thought, reason(), STOP, *signed, start(1), text(1, "a"), reason(), STOP)
    assert reader.run().content[0].signature == "s"
    edges = [
        e.type for e in reader.events if e.type in ("content_block_start", "content_block_stop")
    ]
    assert edges == ["content_block_start", "content_block_stop"] * 2


def test_an_empty_message_does_not_hide_the_one_that_follows_it():
    assert shell(reason(), STOP, *saying("a", "b")).run().text == "ab"
