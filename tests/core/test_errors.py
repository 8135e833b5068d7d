import copy
import io
import logging
import traceback
from typing import get_args

import pytest
from support.wire import ASK, START, STORY, sse, start, text

import rillet
from rillet._types.errors import ADVICE, Remedy
from rillet.testing import Cut, ErrorEvent, Raw, Reply, Status, Thinking, ToolCall

KEY = "sk-dummy/very-secret"


@pytest.mark.parametrize(
    ("code", "kind", "remedy"),
    [
        (400, rillet.BadRequestError, "Correct the request"),
        (401, rillet.AuthenticationError, "Check the API key"),
        (404, rillet.NotFoundError, "/v1/messages"),
        (429, rillet.RateLimitError, "again later"),
        (502, rillet.InternalServerError, "again later"),
    ],
)
def test_a_final_error_is_raised_on_entering_and_says_what_to_do(
    server, connect, code, kind, remedy
):
    server.add(Status(code, "The reason", error_code="why", headers={"x-note": "n"}))
    with pytest.raises(kind, match=f"The reason.*{remedy}") as caught:
        connect(max_retries=0).messages.stream(**ASK).__enter__()
    error = caught.value
    assert (error.status_code, error.error_code, error.headers["X-Note"]) == (code, "why", "n")
    assert (error.request_id, error.partial, len(error.attempts)) == ("req_fake_1", None, 1)
    assert error.type == error.body["error"]["type"]


def test_an_error_in_a_stream_has_the_class_of_its_status(server, connect):
    server.add(ErrorEvent("permission_error", after="hills"), Reply(STORY, delta_size=1))
    with pytest.raises(rillet.PermissionDeniedError) as caught:
        connect().messages.stream(**ASK).until_done()
    assert caught.value.partial.text == "The river left the hills"


@pytest.mark.parametrize("after", ["Let me", "think.", "Reading", '{"pa'])
def test_a_partial_message_can_be_sent_back(server, after):
    reply = Reply(Thinking("Let me think."), "Reading it.", ToolCall("Read", {"path": "a"}))
    server.add(Cut(after=after), reply)
    client = server.client(max_retries=0)
    with pytest.raises(rillet.APIConnectionError) as caught:
        client.messages.stream(**ASK).until_done()
    history = [*ASK["messages"], caught.value.partial.to_param(), *ASK["messages"]]
    assert client.messages.create(**ASK | {"messages": history}).text == "Reading it."


def test_retries_rewinds_and_notices_are_logged(server, caplog):
    server.add(Raw(sse(START, text(0, "One"))), Reply("Two"))
    with caplog.at_level(logging.INFO, "rillet"):
        server.client(recovery="restart").messages.stream(**ASK).until_done()
    assert [record.name for record in caplog.records] == ["rillet"] * 3
    for record, word in zip(caplog.records, ["notice", "retry", "rewind"], strict=True):
        assert word in record.getMessage()


@pytest.mark.parametrize(
    "echo",
    [
        Status(500, f"Bad key {KEY}", headers={"x-echo": KEY}),
        Raw(f"<p>{KEY}</p>".encode()),
        Raw(sse(START, start(0), {"type": "error", "error": {"message": KEY}})),
        Raw([sse(START) + b"data: {" + KEY[:9].encode(), KEY[9:].encode() + b"\n\n"]),
    ],
)
def test_an_echoed_key_shows_nowhere(server, connect, caplog, echo):
    server.add(echo, echo)
    client, recording = connect(api_key=KEY, max_retries=1), io.BytesIO()
    with pytest.raises(rillet.Error) as caught:
        client.messages.stream(**ASK, recorder=rillet.Recorder(recording)).until_done()
    error = caught.value
    shown = [*traceback.format_exception(error), repr(vars(error)), caplog.text, repr(client)]
    assert b"[redacted]" in recording.getvalue()
    assert "very-secret" not in "".join(shown) + recording.getvalue().decode()


def test_an_error_keeps_its_cause_and_its_remedy_apart(server):
    server.add(Status(503, "Down"), Status(503, "Down"))
    with pytest.raises(rillet.APIStatusError) as caught:
        server.client(max_retries=1).messages.create(**ASK)
    for error in (caught.value, copy.copy(caught.value)):
        assert error.cause == "HTTP 503 api_error: Down. Gave up after 2 requests."
        assert error.remedy == "server_fault"
        assert str(error) == f"{error.cause} The fault is the server's; try again later."
    assert set(ADVICE) == set(get_args(Remedy))
