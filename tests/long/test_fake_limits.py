"""The fake server's prompt cache, context window and resumption tokens."""

import pytest
from support.wire import ASK

import rillet
from rillet.testing import FakeServer, Reply, Thinking, ToolCall

MARK = {"type": "ephemeral"}
PAGE = {"type": "text", "text": "rain " * 1000}
MORE = {"type": "text", "text": "And then?"}


@pytest.fixture
def usage_of():
    with FakeServer(respond=lambda _: Reply("Yes")) as server:

        def usage_of(*blocks, **fields):
            asked = ASK | {"messages": [{"role": "user", "content": blocks}], "cache_control": MARK}
            return server.client().messages.create(**asked | fields).usage

        yield usage_of


def test_a_read_looks_back_twenty_blocks(usage_of):
    written = usage_of(PAGE).cache_creation_input_tokens
    assert usage_of(PAGE, *[MORE] * 20).cache_read_input_tokens == 0
    assert usage_of(PAGE, *[MORE] * 19).cache_read_input_tokens == written > 1024


@pytest.mark.parametrize("change", [{"model": "other"}, {"system": "Be brief."}])
def test_a_change_before_the_mark_loses_the_entry(usage_of, change):
    usage_of(PAGE)
    assert usage_of(PAGE, **change).cache_read_input_tokens == 0


def test_nothing_is_cached_without_a_mark_or_under_the_minimum(usage_of):
    for usage in (usage_of(PAGE, cache_control=None), usage_of(MORE)):
        assert usage.input_tokens and not usage.cache_creation_input_tokens


@pytest.mark.parametrize(("ttl", "is_read"), [("5m", False), ("1h", True)])
def test_an_entry_expires(usage_of, monkeypatch, ttl, is_read):
    now = [0]
    monkeypatch.setattr("rillet.testing._cache.monotonic", lambda: now[0])
    usage_of(PAGE, cache_control=MARK | {"ttl": ttl})
    now[0] = 301
    assert bool(usage_of(PAGE).cache_read_input_tokens) == is_read


def test_a_fifth_mark_is_refused(usage_of):
    with pytest.raises(rillet.BadRequestError, match="maximum of 4"):
        usage_of(*[MORE | {"cache_control": MARK}] * 4, MORE)


def test_a_reply_stops_where_the_window_is_full():
    with FakeServer(Reply(PAGE["text"]), context_window=100) as server:
        message = server.client().messages.create(**ASK)
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.input_tokens + message.usage.output_tokens == 100


def test_a_token_is_bound_to_its_request():
    with FakeServer(Reply(PAGE["text"]), cuts_at_max_tokens=True) as server:
        create = server.client().messages.create
        offer = create(**ASK, resumption={"type": "enabled"}).stop_details.resumption
        with pytest.raises(rillet.BadRequestError) as raised:
            create(**ASK, system="Changed", resumption={"type": "enabled", "token": offer.token})
    assert raised.value.error_code == "resumption_request_changed"


def test_a_later_step_of_a_turn_cannot_stand_without_its_opening_thinking(server):
    request = ASK | {"thinking": {"type": "enabled", "budget_tokens": 50}, "tools": []}
    server.add(Reply(Thinking("Plan."), ToolCall("look")), Reply(ToolCall("look")), Reply("Done"))
    run = server.client().messages.run_tools(**request)
    run.until_done()
    server.add(Reply("Done"))
    shortened = request | {"messages": ASK["messages"] + run.messages[3:5]}
    message = server.client().messages.create(**shortened)
    assert [attempt.status_code for attempt in message.attempts] == [400, 200]
    assert "thinking" not in server.requests[-1].body
