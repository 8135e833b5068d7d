"""Moving to another route: when, with which credentials, and with whose thinking."""

import json

import pytest
from support.fake_time import Answer, FakeTime, status
from support.platforms import PlatformServer, platform
from support.wire import ASK, STORY, of_type, saying, sse

import rillet
from rillet import Route
from rillet.testing import Cut, FakeServer, Reply, Status, Thinking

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
    assert (shell.run().text, shell.now, models(shell)) == ("Hi", 0, ["m", "other", "other"])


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


def test_a_call_fails_only_when_every_route_has_used_its_retries():
    shell = FakeTime(*[status(529)] * 12, failover=[Route(model="b"), Route(model="c")])
    assert isinstance(shell.error(), rillet.OverloadedError)
    assert "".join(models(shell)) == "mmbbccmbcmbc"


@pytest.mark.parametrize("refusal", [400, 401, 403, 404, 413])
def test_a_fallback_that_refuses_is_the_one_to_pass_over(refusal):
    shell = FakeTime(status(529), status(529), status(refusal), OK, OK, failover=OTHER)
    assert (shell.run().text, shell.run().text) == ("Hi", "Hi")
    assert (models(shell), shell.sent_at) == (["m", "m", "other", "m", "m"], [0, 2, 2, 6, 6])


def test_nobody_waits_long_for_a_fallback():
    shell = FakeTime(status(529), status(529), status(429, retry_after=200), OK, failover=OTHER)
    assert (shell.run().text, shell.now) == ("Hi", 6)


def test_a_fallback_that_refuses_to_continue_does_not_make_the_answer_restart(server):
    server.add(Cut(after="counties"), Status(529), Status(400), Reply(STORY))
    server.client(failover=OTHER).messages.stream(**ASK).until_done()
    last = server.requests[-1].body
    assert (last["model"], len(last["messages"])) == ("m", 3)


def test_the_error_names_the_first_routes_failure_too():
    error = FakeTime(status(402), status(404), failover=OTHER).error()
    assert "HTTP 404" in str(error) and "HTTP 402" in str(error)


@pytest.mark.parametrize(
    ("code", "words", "headers"),
    [
        (400, "You have reached your specified workspace API usage limits.", {}),
        (400, "You are out of extra usage.", {}),
        (429, "That would exceed your organization's monthly spend limit.", {}),
        (429, "Spending limit reached for this hour.", {"retry-after": "20"}),
    ],
)
def test_every_spend_limit_moves_the_call(code, words, headers):
    spent = Answer([json.dumps({"error": {"message": words}}).encode()], code, headers)
    shell = FakeTime(spent, OK, failover=OTHER)
    assert (shell.run().text, models(shell), shell.now) == ("Hi", ["m", "other"], 0)


def test_one_customers_spend_limit_moves_no_other_call():
    spent = status(402, error_code="linked_organization_spend_limit_reached")
    shell = FakeTime(spent, OK, OK, failover=OTHER)
    assert (shell.run().text, shell.run().text, models(shell)) == ("Hi", "Hi", ["m", "other", "m"])


def test_other_calls_pass_over_a_failed_route_for_30_seconds():
    shell = FakeTime(status(402), OK, OK, OK, failover=OTHER)
    for shell.now in (0, 29, 31):
        shell.run()
    assert models(shell) == ["m", "other", "other", "m"]


def test_a_route_that_is_passed_over_is_still_the_last_resort():
    shell = FakeTime(status(402), OK, status(402), OK, failover=OTHER)
    shell.run()
    assert (shell.run().text, models(shell)[2:]) == ("Hi", ["other", "m"])


def test_two_failures_send_a_call_to_a_route_that_is_passed_over():
    shell = FakeTime(status(402), OK, *[status(529)] * 2, OK, failover=OTHER)
    shell.run()
    assert (shell.run().text, models(shell)[2:]) == ("Hi", ["other", "other", "m"])


def test_an_answer_goes_on_at_the_next_route_with_its_thinking(connect, server):
    server.add(Cut(after="counties"), Status(529), Reply(Thinking("Hm."), STORY))
    with connect(failover=OTHER).messages.stream(**ASK | THINKS) as stream:
        assert "".join(stream.text_stream) == STORY
        message = stream.get_final_message()
    assert [request.body["model"] for request in server.requests] == ["m", "m", "other"]
    assert [thoughts(request) for request in server.requests] == [[], ["Hm."], ["Hm."]]
    assert "counties" in json.dumps(server.requests[2].body), "it was continued, not restarted"
    assert (message.model, message.content[0].thinking) == ("other", "Hm.")


def test_a_spend_limit_in_mid_answer_does_not_repeat_the_text(server):
    spent = Status(429, error_code="enforced_spend_limit_reached")
    server.add(Cut(after="counties"), spent, Reply(STORY))
    with server.client(failover=OTHER).messages.stream(**ASK) as stream:
        assert "".join(stream.text_stream) == STORY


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


@pytest.mark.parametrize("key", ["api_key", "auth_token"])
def test_a_routes_key_stays_with_the_host_that_it_was_given_for(server, second, key):
    server.add(*DOWN)
    client = second.client(failover=[Route(**{key: "spare-key"})])
    client.with_options(base_url=server.url, api_key="other").messages.create(**ASK)
    assert "spare-key" not in repr(server.requests) and "spare-key" in repr(second.requests)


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
    assert client.messages.count_tokens(model="m", messages=ASK["messages"]).input_tokens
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
