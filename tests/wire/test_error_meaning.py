"""An error is acted on for what it means, however it is labelled or wrapped."""

import json

import pytest
from support.fake_time import Answer, FakeTime
from support.wire import START, saying, sse

import rillet

IN_STREAM = 200


def report(kind, message, **fields):
    return {"type": "error", "error": {"type": kind, "message": message, **fields}}


def wrapped(inner, **fields):
    outer = {"message": "Provider returned error", "metadata": {"raw": json.dumps(inner)}}
    return {"error": outer | fields}


def answer(status, body, **headers):
    raw = (body if isinstance(body, str) else json.dumps(body)).encode()
    return Answer(
        [sse(START) + b"data: %s\n\n" % raw if status == IN_STREAM else raw], status, headers
    )


OVERFLOWS = [
    (400, report("invalid_request_error", "prompt is too long: 210000 tokens > 200000 maximum")),
    (400, report("invalid_request_error", "input length and `max_tokens` exceed context limit")),
    (400, {"message": "Input is too long for requested model."}),
    (400, report("invalid_request_error", "No", code="context_length_exceeded")),
    (400, [{"error": {"message": "The input token count (9) exceeds the maximum allowed (8)"}}]),
    (400, {"error": {"message": "prompt token count of 9 exceeds the limit of 8"}}),
    (413, {"detail": "This model's maximum context length is 8192 tokens."}),
    (429, report("rate_limit_error", "The input exceeds the context window of this model")),
    (500, report("exceed_context_size_error", "No", code=500)),
    (500, {"error": "the input length exceeds the context length"}),
    (502, wrapped(report("invalid_request_error", "prompt is too long"))),
    (IN_STREAM, report("api_error", "ContextWindowExceededError: context window exceeded")),
]


@pytest.mark.parametrize(("status", "body"), OVERFLOWS)
def test_an_overflowing_context_is_final_and_has_its_own_class(status, body):
    error = FakeTime(answer(status, body)).error()
    assert type(error) is rillet.ContextOverflowError
    assert isinstance(error, rillet.BadRequestError)
    assert (error.status_code, error.response.status_code) == (400, status)
    assert error.body == json.loads(error.response.text) == body
    assert "Shorten the conversation" in str(error)


FINAL = [
    (IN_STREAM, report("content_filter", "Held"), 400, "content filter"),
    (IN_STREAM, report("api_error", "Output blocked by content filtering policy"), 400, "filter"),
    (500, report("api_error", "No", code="content_policy_violation"), 500, "content filter"),
    (429, report("rate_limit_error", "[1113][Insufficient balance]"), 429, "billing"),
    (429, report("insufficient_quota", "You exceeded your current quota"), 429, "billing"),
    (400, report("invalid_request_error", "Your credit balance is too low"), 400, "billing"),
    (
        IN_STREAM,
        report("None", "Unknown field", code="400"),
        400,
        "field",
    ),
    (IN_STREAM, report("api_error", "Bad key", status=401), 401, "Bad key"),
    (500, report("invalid_request_error", "Bad field"), 400, "HTTP 500"),
    (502, wrapped(report("authentication_error", "Bad key")), 401, "returned error: Bad key"),
    (400, report("api_error", "Bad field"), 400, "Bad field"),
    (400, report("invalid_request_error", "tools.0: get_rate_limit is invalid"), 400, "tools.0"),
    (400, report("invalid_request_error", "Unknown tool rate_limit_status"), 400, "Unknown tool"),
    (400, report("invalid_request_error", "system.0: 'too many requests'"), 400, "system.0"),
    (429, report("rate_limit_error", "Over your monthly spend limit."), 429, "raise it"),
    (400, report("invalid_request_error", "Too many images"), 400, "Too many images"),
    (400, report("invalid_request_error", 'Bad input {"a": 1} here'), 400, '{"a": 1} here'),
    (413, report("request_too_large", "Over 128 MB"), 413, "smaller request"),
    (422, {"detail": [{"msg": "Field required"}]}, 422, "Field required"),
]


@pytest.mark.parametrize(("status", "body", "meant", "shown"), FINAL)
def test_what_another_try_cannot_cure_is_raised_at_once(status, body, meant, shown):
    error = FakeTime(answer(status, body)).error()
    assert not isinstance(error, rillet.ContextOverflowError)
    assert (error.status_code, error.body) == (meant, body)
    assert shown in str(error)


RETRIED = [
    (IN_STREAM, report("invalid_request_error", '{"message": "Too many requests"}'), 429),
    (400, {"message": "Too many tokens, please wait before trying again."}, 429),
    (403, report("permission_error", "No", code="Throttling.RateQuota"), 429),
    (400, wrapped(report("overloaded_error", "Overloaded"), code=400), 529),
    (429, report("rate_limit_error", "Over the limit. Reduce the prompt length."), 429),
    (429, report("rate_limit_error", "Quota exceeded for tokens per minute"), 429),
    (500, report("api_error", "context deadline exceeded"), 500),
    (503, report("api_error", "Insufficient capacity behind the load balancer"), 503),
    (503, report("invalid_request_error", "The content filter is unavailable"), 503),
    (IN_STREAM, report("invalid_request_error", "Upstream down", code="503"), 503),
    (IN_STREAM, report("novel_error", "Ended early"), 500),
]


@pytest.mark.parametrize(("status", "body", "meant"), RETRIED)
def test_what_may_pass_is_retried(status, body, meant):
    message = FakeTime(answer(status, body), Answer([sse(*saying("a"))])).run()
    assert [attempt.outcome for attempt in message.attempts] == [f"status_{meant}", "complete"]


def test_the_innermost_cause_is_shown_however_long_its_wrappers_are():
    inner = json.dumps(report("invalid_request_error", "messages.2: one picture at most"))
    body = report("None", "Gateway says " + "blah " * 400 + f"- {inner}. Model group: x")
    assert "one picture at most" in str(FakeTime(answer(400, wrapped(body))).error())


@pytest.mark.parametrize(
    ("status", "body", "headers", "shown"),
    [
        (
            502,
            "<html><title>Bad &amp; gone</title>nginx",
            {},
            "502 from a proxy (nginx): Bad & gone.",
        ),
        (503, "no healthy upstream", {"server": "envoy"}, "from a proxy (envoy): no healthy"),
        (403, "<html><h1>Blocked</h1>", {}, "403 from a proxy: Blocked. Check the gateway"),
        (407, "", {}, "407 from a proxy. Check the proxy"),
        (
            529,
            report("overloaded_error", "Busy"),
            {"server": "cloudflare"},
            "overloaded_error: Busy",
        ),
    ],
)
def test_a_proxy_is_named_where_it_answered_in_the_apis_place(status, body, headers, shown):
    error = FakeTime(answer(status, body, **headers), max_retries=0).error()
    assert shown in str(error)
    assert error.body == body
