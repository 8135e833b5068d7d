"""Moving to another route: when, with which credentials, and with whose thinking."""

import json

import pytest
from support.fake_time import Answer, FakeTime, status
from support.platforms import PlatformServer, platform
from support.wire import ASK, STORY, of_type, saying, sse

import rillet
from rillet import Route
from rillet.testing import Cut, FakeServer, Reply, Status, Thinking, ToolCall

OK = Answer([sse(*saying("Hi"))])
OTHER = [Route(model="other")]
DOWN = [Status(529), Status(529)]
THINKS = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 2000}


@pytest.fixture
def second():
    with FakeServer(respond=lambda request: Reply("Hi")) as fake:
        yield fake


def models(shell):
    return [body["model"] for body in shell.bodies]


def thoughts(request):
    blocks = [block for turn in request.body["messages"] for block in turn["content"]]
    return [
        block["thinking"] for block in blocks if isinstance(block, dict) and "thinking" in block
    ]


@pytest.mark.parametrize(
    ("failure", "wait"), [(status(429), 2), (status(500), 2), (status(529), 2), ("unreachable", 1)]
)
def test_the_second_failure_moves_the_call_at_once(failure, wait):
    shell = FakeTime(failure, failure, OK, failover=OTHER)
    message = shell.run()
    assert (models(shell), shell.sent_at) == (["m", "m", "other"], [0, wait, wait])
    assert [attempt.model for attempt in message.attempts] == ["m", "m", "other"]
    retries = of_type(shell.events, "retry")
    assert [(event.model, event.delay) for event in retries] == [("m", wait), ("other", 0)]


@pytest.mark.parametrize(
    "failure",
    [
        status(429, error_code="enforced_spend_limit_reached"),
        status(402),
        status(429, retry_after=9999),
        status(529, x_should_retry="false"),
        "certificate",
    ],
)
def test_what_waiting_cannot_cure_moves_the_call_the_first_time(failure):
    shell = FakeTime(failure, OK, failover=OTHER)
    assert (shell.run().text, models(shell), shell.now) == ("Hi", ["m", "other"], 0)


def test_a_wait_past_the_total_moves_the_call():
    total = rillet.Timeouts(total=20)
    shell = FakeTime(status(429, retry_after=60), OK, OK, failover=OTHER, timeouts=total)
    assert (shell.run().text, shell.now) == ("Hi", 0)
    shell.now = 35  # the first route is no longer passed over, but its pause goes on
    assert (shell.run().text, shell.now, models(shell)) == ("Hi", 35, ["m", "other", "other"])


@pytest.mark.parametrize("code", [400, 401, 403, 404, 413])
def test_a_bad_request_never_moves(code):
    shell = FakeTime(status(code), OK, failover=OTHER)
    assert (shell.error().status_code, models(shell)) == (code, ["m"])


def test_a_refusal_never_moves():
    shell = FakeTime(Answer([sse(*saying("No", stop_reason="refusal"))]), OK, failover=OTHER)
    assert (shell.run().stop_reason, models(shell)) == ("refusal", ["m"])


def test_a_call_that_may_have_been_billed_does_not_move():
    shell = FakeTime("read_timeout", OK, failover=OTHER)
    assert isinstance(shell.error(streamed=False), rillet.APITimeoutError)


def test_max_retries_of_0_raises_at_once():
    shell = FakeTime(status(402), OK, failover=OTHER, max_retries=0)
    assert len(shell.error().attempts) == 1


def test_the_last_route_gets_all_the_retries():
    shell = FakeTime(*[status(529)] * 9, failover=[Route(model="b"), Route(model="c")])
    assert isinstance(shell.error(), rillet.OverloadedError)
    assert "".join(models(shell)) == "mmbbcccc"


def test_other_calls_pass_over_a_failed_route_for_30_seconds():
    shell = FakeTime(status(402), OK, OK, OK, failover=OTHER)
    for shell.now in (0, 29, 31):
        shell.run()
    assert models(shell) == ["m", "other", "other", "m"]


def test_a_route_that_is_passed_over_is_still_the_last_resort():
    shell = FakeTime(status(402), OK, status(402), OK, failover=OTHER)
    shell.run()
    assert (shell.run().text, models(shell)[2:]) == ("Hi", ["other", "m"])


def test_two_failures_do_not_send_a_call_back_to_a_route_that_has_just_failed():
    shell = FakeTime(status(402), OK, *[status(529)] * 3, OK, failover=OTHER)
    shell.run()
    assert (shell.run().text, models(shell)[2:]) == ("Hi", ["other"] * 4)


def test_an_answer_goes_on_at_the_next_route_without_the_first_models_thinking(connect, server):
    server.add(Cut(after="counties"), Status(529), Reply(Thinking("Hm."), STORY))
    with connect(failover=OTHER).messages.stream(**ASK | THINKS) as stream:
        assert "".join(stream.text_stream) == STORY
        message = stream.get_final_message()
    assert [request.body["model"] for request in server.requests] == ["m", "m", "other"]
    assert [thoughts(request) for request in server.requests] == [[], ["Hm."], []]
    assert "counties" in json.dumps(server.requests[2].body), "it was continued, not restarted"
    assert (message.model, message.content[0].thinking) == ("other", "Hm.")


def test_a_spend_limit_in_mid_answer_does_not_repeat_the_text(server):
    spent = Status(429, error_code="enforced_spend_limit_reached")
    server.add(Cut(after="counties"), spent, Reply(STORY))
    with server.client(failover=OTHER).messages.stream(**ASK) as stream:
        assert "".join(stream.text_stream) == STORY


def test_in_a_tool_loop_each_model_gets_only_its_own_thinking(server):
    client = server.client(failover=OTHER)
    skipped = [0]
    clock = client._settings.clock
    client._settings.clock = clock._replace(now=lambda: clock.now() - skipped[0])
    skipped[0] = 100

    @rillet.tool
    def wait(seconds: int) -> str:
        """Lets time pass."""
        skipped[0] -= seconds
        return "Done"

    server.add(Reply(Thinking("First."), ToolCall("wait", {"seconds": 0})), *DOWN)
    server.add(Reply(Thinking("Second."), ToolCall("wait", {"seconds": 0})))
    server.add(Reply(Thinking("Third."), ToolCall("wait", {"seconds": 31})), Reply("The end."))
    with client.messages.run_tools(**ASK, tools=[wait], thinking={"type": "adaptive"}) as run:
        assert run.get_final_message().text == "The end."
    assert [(request.body["model"], thoughts(request)) for request in server.requests[2:]] == [
        ("m", ["First."]),
        ("other", []),
        ("other", ["Second."]),
        ("m", ["First."]),
    ]


def test_a_tool_loop_that_has_lost_its_thinking_goes_on_without_any(server):
    client = server.client(failover=OTHER)
    server.add(Reply(Thinking("Hm."), ToolCall("look", {})), *DOWN, Reply("Seen."))
    first = client.messages.create(**ASK | THINKS)
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": "A river"}
    history = [*ASK["messages"], first, {"role": "user", "content": [result]}]
    assert client.messages.create(**ASK | THINKS | {"messages": history}).text == "Seen."
    assert ["thinking" in request.body for request in server.requests] == [True] * 3 + [False]


def test_thinking_from_elsewhere_is_taken_to_be_the_asked_models(server, second):
    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": "A"},
    ]
    history = [*ASK["messages"], {"role": "assistant", "content": said}, *ASK["messages"]]
    second.add(*DOWN)
    server.add(*DOWN, Reply("Hi"))
    routes = [Route(base_url=second.url), *OTHER]
    server.client(failover=routes).messages.create(**ASK | {"messages": history})
    assert (thoughts(second.requests[0]), thoughts(server.requests[2])) == (["Hm."], [])


@pytest.mark.parametrize("own", [{}, {"api_key": "its-own"}, {"auth_token": "its-own"}])
@pytest.mark.parametrize("given", [{}, {"api_key": "secret-1"}, {"auth_token": "secret-2"}])
def test_no_credential_goes_to_another_host(server, second, monkeypatch, own, given):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret-3")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "Gateway-Token: secret-4")
    server.add(*DOWN)
    client = rillet.Client(
        base_url=f"{server.url}?token=secret-5",
        default_headers={"X-Gateway-Key": "secret-6", "x-team": "rivers"},
        default_query={"api_key": "secret-7"},
        retry=rillet.Retry(status_delay=0),
        failover=[Route(base_url=second.url, **own)],
        **given,
    )
    extras = {"extra_headers": {"Authorization": "secret-8"}, "extra_query": {"key": "secret-9"}}
    with client:
        message = client.messages.create(**ASK, **extras, betas=["new"])
    assert [attempt.base_url for attempt in message.attempts] == [server.url] * 2 + [second.url]
    [request] = second.requests
    assert "secret" not in repr(request)
    assert ("its-own" in repr(request)) == bool(own)
    assert (request.headers["x-team"], request.headers["anthropic-beta"]) == ("rivers", "new")


def test_the_same_host_keeps_its_credentials_unless_the_route_has_its_own(server):
    server.add(*DOWN * 2, Reply("Hi"))
    routes = [Route(model="other", base_url=f"{server.url}/"), Route(api_key="spare")]
    client = server.client(api_key="usual", failover=routes, default_headers={"gate-token": "g"})
    client.messages.create(**ASK, extra_headers={"authorization": "Bearer usual"})
    sent = [(r.headers["x-api-key"], r.headers.get("authorization")) for r in server.requests]
    assert sent == [("usual", "Bearer usual")] * 4 + [("spare", None)]
    assert server.requests[-1].headers["gate-token"] == "g"


def test_a_route_to_a_platform_and_back(server):
    with PlatformServer(Reply("From the cloud"), *DOWN) as cloud:
        server.add(*DOWN, Reply("From home"))
        there = Route(platform=platform("Vertex"), base_url=cloud.url)
        client = server.client(api_key="secret-1", failover=[there])
        assert client.messages.create(**ASK).text == "From the cloud"
        assert "secret" not in repr(cloud.requests)
        back = cloud.client(platform=platform("Vertex"), failover=[Route(base_url=server.url)])
        assert back.messages.create(**ASK).text == "From home"
        assert not {"authorization", "x-api-key"} & server.requests[-1].headers.keys()


def test_tokens_are_never_counted_by_another_model(server, second):
    server.add(*DOWN)
    client = server.client(failover=[*OTHER, Route(base_url=second.url)])
    second.add(Status(400))
    with pytest.raises(rillet.BadRequestError):
        client.messages.count_tokens(model="m", messages=ASK["messages"])
    assert {request.body["model"] for request in server.requests + second.requests} == {"m"}


def test_a_route_without_a_key_is_found_out_before_any_outage(server):
    client = server.client(failover=[Route(base_url="https://gateway.invalid")])
    with pytest.raises(rillet.CredentialsError, match=r"gateway\.invalid"):
        client.messages.create(**ASK)
    assert server.requests == []


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Route(), "needs a model"),
        (lambda: Route(model=""), "not empty"),
        (lambda: rillet.Client(failover=["other"]), "list of routes"),
        (lambda: rillet.Client(failover=Route(model="other")), "list of routes"),
        (lambda: rillet.Client(failover=[Route(base_url="nowhere")]), "base URL"),
    ],
)
def test_a_bad_route_is_named(make, words):
    with pytest.raises(rillet.UsageError, match=words):
        make()


def test_with_options_keeps_the_routes_or_drops_them(server):
    server.add(*DOWN, Reply("Hi"), Reply("Hi"))
    client = server.client(failover=OTHER)
    assert client.with_options(max_retries=5).messages.create(**ASK).attempts[-1].model == "other"
    assert client.with_options(failover=[]).messages.create(**ASK).attempts[-1].model == "m"
