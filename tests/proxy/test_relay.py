"""What the transports and the proxy have in common."""

import gzip
import json

import anthropic
import pytest
from proxy_harness import CALLS, CUTS, KEY, STREAMED, THOUGHT, TURN, read_stream, text_in
from support import wire
from support.shells import eventually
from support.wire import ASK, STORY

from rillet.testing import Cut, ErrorEvent, Raw, Reply, Stall, Status, Thinking, ToolCall

JSON = {"content-type": "application/json"}


def stream(http, **keywords):
    with http.stream("POST", "/v1/messages", json=STREAMED, **keywords) as response:
        return read_stream(response)


@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_turn_reaches_the_sdk_whole(server, way, cut):
    server.add(Cut(after=CUTS[cut]), TURN)
    with way.sdk().messages.stream(**ASK) as answer:
        assert "".join(answer.text_stream) == STORY
        thinking, text, *calls = answer.get_final_message().content
    assert (thinking.thinking, text.text) == (THOUGHT, STORY)
    assert [call.input for call in calls] == CALLS
    assert len(server.requests) == 2


def test_the_stream_is_the_apis_own_with_each_block_once(server, way):
    server.add(Status(529), *(Cut(after=place) for place in CUTS.values()), TURN)
    events, is_whole = stream(way.http())
    outline = [(e["type"], e.get("index")) for e in events if e["type"] != "content_block_delta"]
    blocks = [(f"content_block_{edge}", at) for at in range(4) for edge in ("start", "stop")]
    ending = [("message_delta", None), ("message_stop", None)]
    assert outline == [("message_start", None), *blocks, *ending]
    assert is_whole and text_in(events) == STORY


def test_a_plain_call_is_sent_again_and_keeps_unknown_fields(server, way):
    server.add(Cut(), Reply(STORY, novelty={"a": 1}, headers={"anthropic-ratelimit-x": "7"}))
    response = way.sdk().messages.with_raw_response.create(**ASK)
    assert response.parse().content[0].text == STORY
    assert response.parse().novelty == {"a": 1}
    assert response.headers["anthropic-ratelimit-x"] == "7"
    assert response.headers["request-id"] == "req_fake_2"


def test_the_callers_request_goes_on_as_it_came(server, way, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a key of the environment")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "x-of-the-environment: 1")
    server.add(Cut(after="mills"), Reply(STORY))
    ours = {"authorization": f"Bearer {KEY}", "anthropic-version": "2026-10-21", "user-agent": "me"}
    headers = [*ours.items(), ("anthropic-beta", "a"), ("anthropic-beta", "b")]
    headers += [("connection", "x-hop"), ("x-hop", "1")]
    body = STREAMED | {"safeguards": [{"new": 1.5}]}
    way.http().post("/v1/messages?beta=true&x=a%26b", headers=headers, json=body)
    first, second = server.requests
    assert first.body == body and second.body["safeguards"] == body["safeguards"]
    for request in server.requests:
        assert request.path == "/v1/messages?beta=true&x=a%26b"
        assert request.headers.items() >= (ours | {"anthropic-beta": "a, b"}).items()
        assert not {"x-api-key", "x-of-the-environment", "x-hop"} & request.headers.keys()


def test_a_signed_body_is_never_changed(server, way):
    server.add(Cut(after="mills"), Reply(STORY))
    signed = {"authorization": "AWS4-HMAC-SHA256 Credential=dummy, Signature=0"}
    events, _ = stream(way.http(hold="all"), headers=signed)
    assert text_in(events) == STORY
    assert [request.body for request in server.requests] == [STREAMED, STREAMED]


@pytest.mark.parametrize("request_body", [ASK, STREAMED], ids=["plain", "streamed"])
def test_a_refusal_comes_back_byte_for_byte(server, way, request_body):
    body = b'{ "error": "\xff %b %b" }' % (KEY.encode(), b"x" * 200_000)
    headers = JSON | {"x-why": "because", "content-encoding": "gzip"}
    server.add(Raw(gzip.compress(body), status=400, headers=headers))
    response = way.http().post("/v1/messages", json=request_body, headers={"x-api-key": KEY})
    assert (response.status_code, response.content) == (400, body)
    assert response.headers["x-why"] == "because"
    assert "x-should-retry" not in response.headers


def test_the_sdk_does_not_repeat_our_retries(server, way):
    server.add(*[Status(529, "Busy", headers={"x-should-retry": "true"})] * 12)
    with pytest.raises(anthropic.OverloadedError, match="Busy") as raised:
        way.sdk().messages.create(**ASK)
    assert raised.value.response.headers["x-should-retry"] == "false"
    assert len(server.requests) == 4


def test_with_retries_off_the_client_may_retry(server, way):
    server.add(Status(429, retry_after=7))
    response = way.http(max_retries=0).post("/v1/messages", json=ASK)
    assert (response.status_code, response.headers["retry-after"]) == (429, "7")
    assert "x-should-retry" not in response.headers


def test_an_error_event_before_output_is_an_http_error(server, way):
    server.add(*[ErrorEvent(message="Busy", after="two towns")] * 4, TURN)
    with pytest.raises(anthropic.OverloadedError, match="Busy"):
        way.sdk().messages.create(**STREAMED)
    assert len(server.requests) == 4


def test_the_sdk_does_not_run_a_server_tool_again(server, way):
    call = wire.call(0, name="bash_code_execution", type="server_tool_use")
    server.add(*[Raw(wire.sse(wire.START, call, wire.stop(0)), ending="drop")] * 3)
    with pytest.raises(anthropic.APIError, match="would run again"):
        list(way.sdk().messages.create(**STREAMED))
    assert len(server.requests) == 1


def test_a_failure_after_output_leaves_the_block_open(server, way):
    server.add(Cut(after="Oslo"), Status(401, "The key has expired"), TURN)
    events, is_whole = stream(way.http())
    assert text_in(events) == STORY
    assert [event["type"] for event in events[-2:]] == ["content_block_delta", "error"]
    assert events[-1]["error"] == {"type": "authentication_error", "message": "The key has expired"}
    assert is_whole == (way.kind != "proxy")


def test_text_that_is_taken_back_is_an_error(server, way):
    reply = Reply(STORY, on_restart=Reply("Another story."))
    server.add(Cut(after="mills"), reply)
    events, _ = stream(way.http(recovery="restart"))
    assert STORY.startswith(text_in(events))
    assert "hold" in events[-1]["error"]["message"]


def test_with_hold_all_a_restart_goes_unnoticed(server, way):
    server.add(Cut(after="mills"), Reply(STORY, on_restart=Reply("Another story.")))
    events, is_whole = stream(way.http(recovery="restart", hold="all"))
    assert is_whole and text_in(events) == "Another story."


def test_a_call_that_does_not_parse_is_asked_for_again(server, way):
    server.add(Reply("Looking.", ToolCall("weather", '{"days": 1')))
    server.add(Reply(ToolCall("weather", {"days": 10})))
    with way.sdk().messages.stream(**ASK) as answer:
        text, call = answer.get_final_message().content
    assert (text.text, call.input) == ("Looking.", {"days": 10})


@pytest.mark.parametrize("streamed", [True, False])
def test_a_call_cut_by_max_tokens_is_left_out(server, way, streamed):
    calls = ToolCall("weather", CALLS[0]), ToolCall("weather", {"days": 1})
    server.add(Reply(Thinking(THOUGHT), *calls, stop_reason="max_tokens"))
    messages = way.sdk().messages
    if streamed:
        with messages.stream(**ASK) as answer:
            message = answer.get_final_message()
    else:
        message = messages.create(**ASK)
    assert [block.input for block in message.content[1:]] == CALLS[:1]
    assert message.stop_reason == "max_tokens"


def test_closing_the_response_ends_the_call(server, way):
    server.add(Stall(after="hills"), Reply(STORY))
    with way.sdk().messages.stream(**ASK) as answer:
        assert next(answer.text_stream)
        assert server.open_connections == 1
    eventually(lambda: not server.open_connections)
    assert len(server.requests) == 1


def test_other_routes_pass_through_once_and_untouched(server, way):
    packed = gzip.compress(b"a file")
    server.add(Status(529), Raw(packed, headers={"content-encoding": "gzip", "x-file": "1"}))
    http = way.http()
    refusal = http.post("/v1/messages/batches?a=%2F", json={"requests": []})
    assert refusal.status_code == 529 and "x-should-retry" not in refusal.headers
    with http.stream("GET", "/v1/files/1/content") as download:
        assert (b"".join(download.iter_raw()), download.headers["x-file"]) == (packed, "1")
    assert [(request.method, request.path, request.body) for request in server.requests] == [
        ("POST", "/v1/messages/batches?a=%2F", {"requests": []}),
        ("GET", "/v1/files/1/content", {}),
    ]
    assert way.sdk().messages.count_tokens(model="m", messages=ASK["messages"]).input_tokens


@pytest.mark.parametrize("junk", [None, 5, "text", [5], {"a": 5}])
def test_fields_of_any_shape_survive_a_cut(server, way, junk):
    """A lenient server may accept them, and rillet then reads them to plan its next request."""
    names = ["tools", "tool_choice", "thinking", "output_config", "container", "system"]
    cut = Raw(wire.sse(*wire.saying(STORY)[:3]), ending="drop")
    server._validation_error = lambda body: None
    server.add(cut, *[Raw(wire.sse(*wire.saying("Again")))] * 3)
    body = dict.fromkeys([*names, "model", "max_tokens", "messages"], junk) | {"stream": True}
    http = way.http(hold="all")
    assert b'"Again"' in http.post("/v1/messages", content=json.dumps(body)).content
