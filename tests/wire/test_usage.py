"""Token counts, and marks that the stop reason does not show."""

import pytest
from support.fake_time import Answer, FakeTime
from support.wire import STOP, of_type, reason, saying, sse


def ending_in(*events):
    shell = FakeTime(Answer([sse(*saying("Hi")[:-2], *events)]))
    return shell.run(), shell.events


@pytest.mark.parametrize(
    ("closing", "counts"),
    [
        ({"input_tokens": 0, "output_tokens": 9}, (7, None, 9)),
        ({"input_tokens": 0, "cache_read_input_tokens": 0, "output_tokens": 0}, (7, 0, 1)),
        ({"input_tokens": 0, "cache_read_input_tokens": 7, "output_tokens": 9}, (0, 7, 9)),
        ({"input_tokens": 5, "output_tokens": 9}, (5, None, 9)),
    ],
)
def test_a_zero_replaces_a_count_only_if_the_tokens_have_moved(closing, counts):
    usage = ending_in(reason(**closing), STOP)[0].total_usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == counts


def test_an_advisors_tokens_count_toward_the_total():
    own = {"type": "message", "input_tokens": 7, "output_tokens": 9}
    advisor = {"type": "advisor_message", "model": "wise", "input_tokens": 50, "output_tokens": 20}
    message, _ = ending_in(reason(output_tokens=9, iterations=[own, advisor]), STOP)
    assert (message.total_usage.input_tokens, message.total_usage.output_tokens) == (57, 29)
    assert message.usage.output_tokens == 9 and "model" not in message.total_usage


def test_a_guardrail_marks_the_message_and_gives_a_notice():
    message, events = ending_in(reason(), STOP | {"amazon-bedrock-guardrailAction": "INTERVENED"})
    assert message["amazon-bedrock-guardrailAction"] == "INTERVENED"
    assert [event.kind for event in of_type(events, "notice")] == ["guardrail"]


def test_every_event_can_be_read_by_key():
    _, events = ending_in(reason(), STOP)
    assert [event["type"] for event in events] == [event.type for event in events]
    [delta] = of_type(events, "content_block_delta")
    assert (delta["delta"]["text"], delta.delta.get("text"), delta.get("no")) == ("Hi", "Hi", None)
    assert "index" in delta and dict(delta) == delta.to_dict()
