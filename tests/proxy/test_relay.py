"""What the transports and the proxy have in common."""

import gzip
import json
import socket

import anthropic
import pytest
from proxy_harness import CALLS, CUTS, KEY, STREAMED, THOUGHT, TURN, read_stream, text_in
from support import wire
from support.shells import eventually, in_thread
from support.wire import ASK, STORY

import rillet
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


def test_no_mark_for_the_cache_is_added(server, way):
    server.add(Status(529), Cut(after="hills"), TURN)
    with way.sdk().messages.stream(**ASK) as answer:
        answer.until_done()
    assert ["cache_control" in str(request.body) for request in server.requests] == [False] * 3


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


@pytest.mark.parametrize("lead", [[], [Thinking(THOUGHT)]], ids=["text", "thinking first"])
def test_a_restart_that_repeats_the_text_goes_unnoticed(server, way, lead):
    server.add(Cut(after="mills"), Reply(*lead, STORY, ToolCall("weather", CALLS[0])))
    with way.sdk(recovery="restart").messages.stream(**ASK) as answer:
        assert "".join(answer.text_stream) == STORY
        *thinking, text, call = answer.get_final_message().content
    assert (len(thinking), text.text, call.input) == (len(lead), STORY, CALLS[0])
    assert [request.body for request in server.requests] == [STREAMED, STREAMED]


def test_the_sdks_tool_runner_gets_a_continuation_on_its_thread(server, way):
    asked = []

    @anthropic.beta_tool
    def weather(city: str, days: int) -> str:
        """Look up the forecast."""
        asked.append(city)
        return "Rain"

    reply = Reply(STORY, ToolCall("weather", CALLS[0]), on_restart=Reply("Another story."))
    server.add(Cut(after="mills"), reply, Reply("Wet."))
    runner = way.sdk().beta.messages.tool_runner(**ASK, tools=[weather], stream=True)
    assert ["".join(turn.text_stream) for turn in runner] == [STORY, "Wet."]
    assert asked == ["Paris"]
    bodies = [request.body for request in server.requests]
    threads = [body.get("thread", {}).get("type") for body in bodies]
    assert threads == ["create", None, "create"]
    assert "<anchor>" in bodies[1]["messages"][-1]["content"]
    _, said, results = bodies[2]["messages"]
    assert said["content"][0]["text"] == STORY
    assert said["content"][1]["id"] == results["content"][0]["tool_use_id"]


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


@pytest.mark.parametrize(
    ("path", "status"), [("/v1/messages", 200), ("/v1/messages", 400), ("/v1/files", 200)]
)
def test_a_repeated_response_header_is_kept(server, way, path, status):
    cookies = ["a=1; Expires=Wed, 21 Oct 2015 07:28:00 GMT", "b=2", "b=2"]
    headers = dict(zip(["set-cookie", "Set-Cookie", "SET-COOKIE"], cookies, strict=True))
    server.add(Raw(wire.sse(*wire.saying(STORY)), status=status, headers=headers))
    assert way.http().post(path, json=STREAMED).headers.get_list("set-cookie") == cookies


def test_a_wait_that_is_asked_for_twice_is_understood(server, way):
    server.add(Raw(status=429, headers={"retry-after": "1000", "Retry-After": "1000"}))
    assert way.http().post("/v1/messages", json=ASK).status_code == 429
    assert len(server.requests) == 1


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/files"])
def test_long_headers_go_both_ways(server, way, path):
    token, query = "Bearer " + "t" * 40_000, "?q=" + "q" * 10_000
    server.add(Raw(wire.sse(*wire.saying(STORY)), headers={"x-long": "y" * 40_000}))
    response = way.http().post(path + query, json=STREAMED, headers={"authorization": token})
    assert (response.status_code, len(response.headers["x-long"])) == (200, 40_000)
    [request] = server.requests
    assert (request.path, request.headers["authorization"]) == (path + query, token)


@pytest.mark.parametrize("path", ["/team//v1//messages", "/v1/messages/"])
def test_a_doubled_or_trailing_slash_does_not_turn_recovery_off(server, way, path):
    server.add(Status(529), Raw(wire.sse(*wire.saying(STORY))))
    base, _, rest = path.partition("/v1")
    http = way.http(server.url + base)
    assert http.post(f"{way.url}/v1{rest}", json=STREAMED).is_success


@pytest.mark.parametrize("depth", [400, 950, 980])
def test_a_deeply_nested_field_does_not_break_a_continuation(server, way, depth):
    server._validation_error = lambda body: None
    server.add(Raw(wire.sse(*wire.saying(STORY)[:3]), ending="drop"), Status(401))
    content = json.dumps(STREAMED)[:-1] + ', "deep": ' + "[" * depth + "]" * depth + "}"
    with way.http(hold="all").stream("POST", "/v1/messages", content=content) as response:
        # How deep rillet can read depends on the stack. A transport leaves the rest to the server.
        unread = 400 if way.kind == "proxy" else 200
        assert response.status_code == 401 or (depth > 900 and response.status_code == unread)


@pytest.mark.parametrize("max_retries", [0, 3])
@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("failure", ["5xx", "drop", "read timeout", "total timeout"])
def test_the_sdk_does_not_resend_what_may_have_run_a_server_tool(
    server, way, failure, streamed, max_retries
):
    def hang_up(listener):
        with listener.accept()[0] as connection:
            connection.recv(1 << 16)

    # A call that the history leaves unanswered runs as soon as the request arrives.
    payment = {"type": "mcp_tool_use", "id": "m1", "name": "pay", "server_name": "b", "input": {}}
    ask = ASK | {"messages": [*ASK["messages"], {"role": "assistant", "content": [payment]}]}
    bank = [{"type": "url", "name": "b", "url": "https://bank.invalid"}]
    server._validation_error = lambda body: None
    again = Status(500, headers={"x-should-retry": "true"})
    server.add(again if failure == "5xx" else Stall(before_headers=True), *[Reply(STORY)] * 2)
    timeouts = rillet.Timeouts(**{failure.split()[0]: 0.3} if "timeout" in failure else {})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        upstream = None
        if failure == "drop":
            upstream = f"http://127.0.0.1:{listener.getsockname()[1]}"
            in_thread(lambda: hang_up(listener))
        http, sent = way.http(upstream, max_retries=max_retries, timeouts=timeouts), []
        http.event_hooks["request"].append(sent.append)
        sdk = anthropic.Anthropic(api_key=KEY, base_url=way.url, http_client=http)
        with pytest.raises(anthropic.APIError):
            list(sdk.beta.messages.create(**ask, mcp_servers=bank, stream=streamed))
    assert len(sent) == 1
