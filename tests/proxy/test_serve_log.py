"""The proxy's log, in both formats, as its process writes it."""

import json
import re
from datetime import datetime

import httpx2
import pytest
from proxy_harness import KEY, STREAMED, command, read_stream
from support import wire
from support.shells import eventually
from support.wire import ASK, STORY

from rillet._proxy.report import fingerprint
from rillet.testing import Cut, FakeServer, Raw, Reply, Status

FORGERY = (
    'x outcome=ok caller=0 "}\n{"outcome": "ok"}\r\x1b[2K\x85\u2028\u202e\ud800 POST /v1/messages'
)


class Logged:
    def __init__(self, server, process, http):
        self.server, self.process, self.http = server, process, http

    def lines(self):
        return self.process.log().splitlines()  # which also splits at \r, \x85 and \u2028

    def line(self, ask=ASK, path="/v1/messages", headers=None):
        """Makes a call, which must add exactly one line."""
        before, headers = len(self.lines()), {"x-api-key": KEY} if headers is None else headers
        with self.http.stream("POST", path, content=json.dumps(ask), headers=headers) as response:
            read_stream(response) if ask.get("stream") else response.read()
        eventually(lambda: len(self.lines()) > before)
        (line,) = self.lines()[before:]
        assert line.isprintable() and KEY not in line
        return line


def logged(folder, *flags):
    with (
        FakeServer() as server,
        command(server.url, folder, *flags) as process,
        httpx2.Client(base_url=process.url, timeout=60, trust_env=False) as http,
    ):
        yield Logged(server, process, http)


@pytest.fixture(scope="module")
def text_log(tmp_path_factory):
    yield from logged(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def json_log(tmp_path_factory):
    yield from logged(tmp_path_factory.mktemp("json"), "--log-format", "json")


def pairs_in(line):
    pairs = [word.split("=") for word in line.split(" ")[3:]]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def test_an_object_tells_what_was_mended_and_for_whom(json_log):
    reply = Reply(STORY, usage={"input_tokens": 11}, headers={"request-id": "req_last"})
    json_log.server.add(Cut(after="mills"), reply)
    entry = json.loads(json_log.line(STREAMED | {"metadata": {"user_id": "Zoë 7"}}))
    expected = {"outcome": "recovered", "status": 200, "model": "m", "user_id": "Zoë 7"}
    expected |= {"requests": 2, "failures": ["dropped"], "request_id": "req_last"}
    assert expected.items() <= entry.items()
    assert (entry["input_tokens"], len(entry["request_ids"])) == (22, 2)
    assert re.fullmatch("[0-9a-f]{8}", entry["caller"])
    assert datetime.fromisoformat(entry["time"]).tzinfo
    assert "Listening" in json.loads(json_log.lines()[0])["message"]


def test_a_stream_that_fails_midway_is_logged_as_failed(text_log, json_log):
    for log, read in [(text_log, pairs_in), (json_log, json.loads)]:
        log.server.add(Raw(wire.sse(*wire.saying(STORY)[:3]), ending="drop"), Status(401))
        fields = read(log.line(STREAMED))
        assert (int(fields["status"]), fields["outcome"]) == (200, "failed")
        assert fields["ended"] == "AuthenticationError"


def test_a_key_has_one_fingerprint_in_any_header_and_any_process(text_log, json_log):
    def caller(headers):
        text_log.server.add(Reply("Hi"))
        return pairs_in(text_log.line(headers=headers))["caller"]

    json_log.server.add(Reply("Hi"))
    ours = json.loads(json_log.line())["caller"]
    assert caller({"x-api-key": KEY}) == caller({"authorization": f"Bearer {KEY}"}) == ours
    assert caller({"x-api-key": KEY, "cookie": "visit=12345678901234567"}) == ours
    assert caller({"x-api-key": f"{KEY}2"}) not in (ours, "none")
    assert caller({}) == "none"


@pytest.mark.parametrize("key", ["hunter2", "the-key-of-our-team", "Basic YW5uOmh1bnRlcjIwMjY="])
def test_a_guess_at_a_key_cannot_be_tested_against_the_log(text_log, key):
    text_log.server.add(Reply("Hi"), Reply("Hi"))
    first, second = (pairs_in(text_log.line(headers={"authorization": key})) for _ in range(2))
    assert first["caller"] == second["caller"] != fingerprint([key])


def test_a_fingerprint_follows_the_id_of_a_signature():
    def signed(key_id, day):
        header = f"AWS4-HMAC-SHA256 Credential={key_id}/{day}/bedrock, Signature={day}"
        return fingerprint([header])

    assert signed("DUMMY1", 1) == signed("DUMMY1", 2) != signed("DUMMY2", 1)


def test_a_callers_text_forges_no_line_and_no_field(text_log, json_log):
    ask = ASK | {"model": FORGERY, "metadata": {"user_id": FORGERY}}
    for log, read in [(text_log, pairs_in), (json_log, json.loads)]:
        for path in ["/v1/messages", "/v1/%0Aoutcome=ok%20caller=0"]:
            log.server.add(Status(404, headers={"request-id": "req outcome=ok"}))
            fields = read(log.line(ask, path))
            assert fields["outcome"] == "failed" and len(fields["caller"]) == 8


@pytest.mark.parametrize(
    "headers",
    [{"x-api-key": KEY}, {"authorization": f"Bearer {KEY}"}, {"x-api-key": KEY, "host": "a.test"}],
    ids=["key", "bearer", "refused"],
)
def test_the_key_is_not_logged_wherever_it_is_repeated(text_log, json_log, headers):
    ask = ASK | {"model": KEY, "metadata": {"user_id": "x" * 245 + KEY}}
    for log in (text_log, json_log):
        for path in [f"/v1/messages?key={KEY}", f"/v1/files/{KEY}"]:
            if "host" not in headers:
                log.server.add(Status(401, f"{KEY} is wrong", headers={"request-id": KEY}))
            assert KEY[:9] not in log.line(ask, path, headers)


@pytest.mark.parametrize("metadata", [None, "me", {"user_id": {"outcome": "ok"}}, {}], ids=str)
def test_a_user_id_that_is_no_text_is_null(json_log, metadata):
    json_log.server.add(Status(400))
    assert json.loads(json_log.line(ASK | {"metadata": metadata}))["user_id"] is None


def test_a_line_stays_short(json_log):
    json_log.server.add(Status(400))
    long = "x" * 100_000
    assert len(json_log.line(ASK | {"model": long, "metadata": {"user_id": long}})) < 2000
