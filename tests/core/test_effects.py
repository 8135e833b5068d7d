"""A request that may have run a server-side tool with effects is not sent again."""

import pytest
from support.fake_time import Answer, FakeTime, status
from support.wire import ASK, START, saying, sse

import rillet

OK = Answer([sse(*saying("Hi"))])
BEGUN = Answer([sse(START), "dropped"])
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}
MAY_HAVE_RUN = [BEGUN, "dropped", "stale_connection", status(500), status(504)]
RAN_NOTHING = [status(429), status(529), "unreachable", "connect_timeout"]
DECLARED = [
    {"mcp_servers": [{"type": "url", "name": "bank", "url": "https://bank.invalid"}]},
    {"tools": [{"type": "code_execution_20260120", "name": "code_execution"}]},
]
PAYMENT = {"type": "mcp_tool_use", "id": "m", "name": "pay", "input": {}}
CODE = {"type": "server_tool_use", "id": "s", "name": "code_execution", "input": {}}
CALL = {"type": "tool_use", "id": "t", "name": "look", "input": {}}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t"}]}


def after(*blocks, then=()):
    return {"messages": [*ASK["messages"], {"role": "assistant", "content": blocks}, *then]}


RISKY = [
    *({"streamed": False} | fields for fields in DECLARED),
    after(PAYMENT),
    after(CODE, CALL, then=[RESULT]),
]


@pytest.mark.parametrize("fields", RISKY)
@pytest.mark.parametrize("failure", [*MAY_HAVE_RUN, Answer([sse(START, OVERLOADED)])])
def test_it_is_sent_once_even_if_there_is_a_fallback(fields, failure):
    error = FakeTime(failure, OK, failover=[rillet.Route(model="other")]).error(**fields)
    assert (len(error.attempts), error.remedy) == (1, "allow_server_tool_rerun")
    allowed = rillet.Retry(rerun_server_tools=True)
    assert FakeTime(failure, OK, retry=allowed).run(**fields).text == "Hi"


@pytest.mark.parametrize("fields", RISKY)
@pytest.mark.parametrize("failure", RAN_NOTHING)
def test_a_request_that_ran_nothing_is_sent_again(fields, failure):
    assert FakeTime(failure, OK).run(**fields).text == "Hi"


@pytest.mark.parametrize(
    "fields",
    [
        {"streamed": False, "tools": [{"type": "web_search_20260209"}, {"type": "bash_20250124"}]},
        DECLARED[0],
        after(CODE | {"name": "web_search"}),
        after(PAYMENT, {"type": "mcp_tool_result", "tool_use_id": "m"}, CALL, then=[RESULT]),
    ],
)
def test_a_request_that_can_have_had_no_effect_is_sent_again(fields):
    assert FakeTime(BEGUN, OK).run(**fields).text == "Hi"
