"""The schedule of retries and the three clocks, on a fake clock."""

import math

import pytest
from support.fake_time import Answer, FakeTime, status
from support.wire import PING, START, of_type, saying, sse, start, text

import rillet

OK = Answer([sse(*saying("Hi"))])
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}
LIMITED = {"type": "error", "error": {"type": "rate_limit_error", "message": "No"}}


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    ("failure", "waits"),
    [
        *[(kind, [1, 2, 4, 8, 10]) for kind in ("unreachable", "dropped", "connect_timeout")],
        (Answer([sse(START)]), [1, 2, 4, 8, 10]),
        *[(status(code), [2, 4, 8, 10, 10]) for code in (408, 409, 429, 500, 529)],
        (Answer([sse(OVERLOADED)]), [2, 4, 8, 10, 10]),
        (status(400, x_should_retry="true"), [2, 4, 8, 10, 10]),
    ],
)
def test_waits_double_up_to_the_cap(failure, waits, streamed):
    shell = FakeTime(*[failure] * 5, OK, max_retries=5)
    assert shell.run(streamed=streamed).text == "Hi"
    assert shell.sent_at == [sum(waits[:count]) for count in range(6)]
    retries = [(event.attempt, event.delay) for event in of_type(shell.events, "retry")]
    assert retries == list(enumerate(waits, 1))


def test_jitter_is_not_clipped_at_the_cap():
    shell = FakeTime(*[status(529)] * 5, OK, max_retries=5, jitter=1)
    shell.run()
    assert [event.delay for event in of_type(shell.events, "retry")] == [2.5, 5, 10, 12, 12]


def test_three_retries_by_default():
    error = FakeTime(*[status(503)] * 9).error()
    assert (len(error.attempts), error.status_code) == (4, 503)


@pytest.mark.parametrize(
    "failure",
    [
        *[status(code) for code in (400, 401, 402, 403, 404, 413)],
        status(429, error_code="enforced_spend_limit_reached"),
        status(429, error_code="contract_spend_limit_reached"),
        status(429, retry_after=301),
        status(500, x_should_retry="false"),
        "certificate",
    ],
)
def test_what_cannot_succeed_is_raised_at_once(failure):
    shell = FakeTime(failure, OK)
    assert (len(shell.error().attempts), shell.now) == (1, 0)


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry_after": 45}, 45),
        ({"retry_after": 45, "retry_after_ms": 250}, 0.25),
        ({"retry_after": "Fri, 15 Jan 2027 08:00:30 GMT"}, 30),
        *[({"retry_after": nonsense}, 2) for nonsense in ("soon", "-5", "nan", "")],
    ],
)
def test_the_servers_wait_is_kept_and_jitter_only_lengthens_it(headers, wait):
    exact, jittered = (FakeTime(status(429, **headers), OK, jitter=share) for share in (0, 1))
    exact.run()
    jittered.run()
    assert wait == exact.sent_at[1] < jittered.sent_at[1] <= wait * 1.25


@pytest.mark.parametrize(("refused", "model", "sent_at"), [(2, "m", 0), (3, "m", 30), (3, "n", 0)])
@pytest.mark.usefixtures("no_probes")
def test_only_several_429s_hold_back_other_requests_for_that_model(refused, model, sent_at):
    shell = FakeTime(*[status(429, retry_after=30)] * refused, OK)
    shell.get_refused(refused)
    shell.run(model=model)
    assert shell.sent_at[-1] == sent_at


def test_a_limit_on_compiling_schemas_holds_back_no_other_call():
    code = "schema_compilation_rate_limit_exceeded"
    shell = FakeTime(*[status(429, error_code=code, retry_after=30)] * 5, OK)
    shell.get_refused(5)
    assert (shell.run().text, shell.now) == ("Hi", 0)


@pytest.mark.parametrize(
    ("options", "seconds"), [({}, 600), ({"timeout": 300}, 300), ({"timeout": 5}, 5)]
)
def test_a_call_that_is_not_streamed_may_be_silent_for_longer(options, seconds):
    shell = FakeTime(Answer([math.inf]), **options)
    assert (type(shell.error(streamed=False)), shell.now) == (rillet.APITimeoutError, seconds)


@pytest.mark.parametrize("failure", ["connect_timeout", "read_timeout", "write_timeout"])
def test_the_system_may_time_out_where_no_timeout_is_set(failure):
    error = FakeTime(*[failure] * 4, timeout=None).error()
    assert "the system's own timeout" in str(error)


def test_a_429_after_some_progress_counts_once():
    begun = Answer([sse(START, start(0), text(0, "x"), LIMITED)])
    shell = FakeTime(begun, status(429), "dropped", OK, recovery="restart")
    assert len(shell.run().attempts) == 4


@pytest.mark.parametrize("ending", [[], [LIMITED], [OVERLOADED]])
def test_progress_renews_the_retries_that_429s_have_used(ending):
    script = [*[status(429)] * 3, Answer([sse(START, start(0), text(0, "x"), *ending)])]
    assert len(FakeTime(*script, *[status(429)] * 2, OK, recovery="restart").run().attempts) == 7
    assert len(FakeTime(*script, *[status(429)] * 9, recovery="restart").error().attempts) == 7


def test_progress_renews_the_retries_but_twenty_requests_end_it():
    further = [Answer([sse(START, start(0), text(0, "x" * count))]) for count in range(1, 30)]
    shell = FakeTime(*further, recovery="restart")
    assert len(shell.error().attempts) == 20
    assert shell.sent_at == list(range(20))


def test_a_call_that_is_not_streamed_is_not_sent_again_after_silence():
    error = FakeTime("read_timeout", OK).error(streamed=False)
    assert isinstance(error, rillet.APITimeoutError)
    assert "stream()" in str(error)


def thinking_for(seconds):
    first, *rest = saying("Hi")
    return Answer([sse(first), *[20, sse(PING)] * (seconds // 20), sse(*rest)])


@pytest.mark.parametrize(
    ("answer", "timeouts", "limit", "seconds"),
    [
        (Answer([sse(START), math.inf]), {}, "read", 300),
        (thinking_for(2000), {}, "progress", 900),
        (thinking_for(2000), {"total": 50}, "total", 50),
    ],
)
def test_each_clock_ends_the_call_and_is_named(answer, timeouts, limit, seconds):
    shell = FakeTime(answer, max_retries=0, timeouts=rillet.Timeouts(**timeouts))
    error = shell.error()
    assert isinstance(error, rillet.APITimeoutError)
    assert f"{limit} timeout of {seconds} s" in str(error)
    assert shell.now == seconds


def test_a_long_think_with_pings_is_no_fault():
    assert len(FakeTime(thinking_for(840)).run().attempts) == 1


def test_a_slow_reader_counts_toward_no_idle_limit():
    chunks = [sse(event) for said in saying("a", "b") for event in (said, PING)]
    assert FakeTime(Answer(chunks)).run(seconds_per_event=5000).text == "ab"


def test_a_wait_past_the_total_is_not_begun():
    shell = FakeTime(status(429, retry_after=60), timeouts=rillet.Timeouts(total=30))
    assert isinstance(shell.error(), rillet.APITimeoutError)
    assert shell.now == 0


def test_the_total_runs_out_while_data_flows():
    flowing = [sse(START, start(0)), *[part for _ in range(99) for part in (1, sse(text(0, "x")))]]
    shell = FakeTime(Answer(flowing), timeouts=rillet.Timeouts(total=10.5))
    error = shell.error()
    assert "total timeout" in str(error)
    assert (shell.now, error.partial.text, len(error.attempts)) == (10.5, "x" * 10, 1)


def test_the_total_runs_out_though_no_read_ever_waits():
    flowing = [sse(START, start(0)), *[sse(text(0, "x"))] * 99]
    shell = FakeTime(Answer(flowing), timeouts=rillet.Timeouts(total=10.5))
    error = shell.error(seconds_per_event=1)
    assert ("total timeout" in str(error), error.partial.text) == (True, "x" * 10)


def test_a_stale_connection_is_retried_at_once_and_not_counted():
    shell = FakeTime("stale_connection", OK, max_retries=0)
    assert (shell.run().text, shell.sent_at) == ("Hi", [0, 0])
