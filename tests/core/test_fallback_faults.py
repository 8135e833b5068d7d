"""What a fallback is never sent, and whose error a call raises when a fallback is broken."""

import pytest
from support.fake_time import FakeTime, status
from support.wire import ASK

import rillet
from rillet.testing import FakeServer, Reply, Status

OTHER = [rillet.Route(model="other")]
KEY = "the-clients-own"
CREDENTIALS = {
    "x-jwt": "one",
    "x-goog-iap-jwt-assertion": "two",
    "sig": "three",
    "x-signature": "four",
    "x-session-id": "five",
    "x-upstream": f"anthropic {KEY}",
    "x-a": "Bearer six",
    "x-b": "sk-seven",
    "x-c": "eyJhbGciOiJub25lIn0.e30.",
    "x-d": '{"api_key": "eight"}',
    "x-e": "https://user:nine@gateway.invalid",
    "x-f": "9f86d081884c7d659a2feaa0c55ad015",
}
PLAIN = {
    "x-team": "rivers-and-lakes-2026-production",
    "x-model": "claude-haiku-4-5-20251001",
    "x-design": "basic plan",
    "x-request-id": "3f2b8c1e-9a4d-4e7f-b6a1-0c5d2e8f7a93",
    "traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
}


@pytest.mark.parametrize(
    "where", ["default_headers", "default_query", "extra_headers", "extra_query"]
)
def test_another_host_gets_no_credential_whatever_its_name(server, where):
    given = {where: CREDENTIALS | PLAIN}
    options, fields = (given, {}) if where.startswith("default") else ({}, given)
    server.add(Status(402))
    with FakeServer(Reply("Hi")) as second:
        routes = [rillet.Route(base_url=second.url)]
        server.client(api_key=KEY, failover=routes, **options).messages.create(**ASK, **fields)

    def names_in(request):
        query = request.path.partition("?")[2].split("&")
        return {*request.headers, *(pair.partition("=")[0] for pair in query)} & given[where].keys()

    assert names_in(server.requests[0]) == given[where].keys()
    assert names_in(second.requests[0]) == PLAIN.keys()


@pytest.mark.parametrize("refusal", [400, 401, 402, 404])
def test_a_fallbacks_refusal_is_only_mentioned(refusal):
    with FakeServer(respond=lambda r: Status(529 if r.body["model"] == "m" else refusal)) as server:
        client = server.client(failover=OTHER)
        for _ in range(3):  # later calls try the routes in another order
            with pytest.raises(
                rillet.OverloadedError, match=f"failed too: HTTP {refusal}"
            ) as raised:
                client.messages.create(**ASK)
            assert raised.value.remedy != "check_key"


def test_a_fallbacks_timeout_is_raised_since_it_may_have_been_billed():
    error = FakeTime(status(402), "read_timeout", failover=OTHER).error(streamed=False)
    assert isinstance(error, rillet.APITimeoutError) and "HTTP 402" in str(error)
