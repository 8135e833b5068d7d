"""Keys and files leave the machine only where the caller meant them to."""

import base64
import io
from datetime import date

import anthropic
import httpx2
import pytest
from support.wire import ASK, saying, sse

import rillet
from rillet.testing import Reply

KEY = "sk-ant-api03-dummy"


def headers_sent(**options):
    """No socket is opened."""
    seen = []

    def answer(request):
        seen.extend(request.headers.values())
        return httpx2.Response(200, content=sse(*saying("Hi")))

    with httpx2.Client(transport=httpx2.MockTransport(answer)) as http:
        rillet.Client(http_client=http, **options).messages.create(**ASK)
    return " ".join(seen)


@pytest.fixture(params=["API_KEY", "AUTH_TOKEN", "CUSTOM_HEADERS"])
def key_in_environment(request, monkeypatch):
    value = f"x-api-key: {KEY}" if request.param == "CUSTOM_HEADERS" else KEY
    monkeypatch.setenv(f"ANTHROPIC_{request.param}", value)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://own.invalid/claude")


@pytest.mark.parametrize(
    "url",
    [None, "https://api.anthropic.com", "https://own.invalid/other", "http://localhost:1"],
)
def test_anthropics_key_goes_to_its_api_the_environments_url_and_loopback(key_in_environment, url):
    assert KEY in headers_sent(base_url=url)


@pytest.mark.parametrize(
    "url",
    ["https://gateway.invalid", "https://api.anthropic.com.invalid", "http://api.anthropic.com"],
)
def test_it_goes_to_another_host_only_if_it_is_passed(key_in_environment, url):
    with pytest.raises(rillet.CredentialsError, match=r"api_key=.*ANTHROPIC_BASE_URL"):
        headers_sent(base_url=url)
    assert KEY not in headers_sent(base_url=url, default_headers={"x-gateway-key": "dummy"})
    assert KEY in headers_sent(base_url=url, api_key=KEY)


def test_a_gateways_own_key_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "gateway-dummy")
    assert "gateway-dummy" in headers_sent(base_url="https://gateway.invalid")


@pytest.fixture(params=["path", "file"])
def private(request, tmp_path):
    (tmp_path / "private.txt").write_text("private words")
    return tmp_path / "private.txt" if request.param == "path" else io.BytesIO(b"private words")


def asking(content):
    return ASK | {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    "place",
    [
        lambda file: asking(file),
        lambda file: asking([{"type": "text", "text": file}]),
        lambda file: asking([{"type": "document", "source": {"type": "text", "data": file}}]),
        lambda file: ASK | {"metadata": {"user_id": file}},
        lambda file: ASK | {"system": file},
    ],
)
def test_a_file_in_any_other_place_than_a_base64_source_is_refused(server, private, place):
    with pytest.raises(rillet.UsageError, match="only as the data of a base64 source"):
        server.client().messages.create(**place(private))
    assert server.requests == []


def test_a_file_is_read_as_the_data_of_a_base64_source(server, private):
    server.add(Reply("Hi"))
    source = {"type": "base64", "media_type": "application/pdf", "data": private}
    server.client().messages.create(**asking([{"type": "document", "source": source}]))
    [block] = server.requests[0].body["messages"][0]["content"]
    assert base64.b64decode(block["source"]["data"]) == b"private words"


@pytest.mark.parametrize(
    ("header", "is_blanked"),
    [
        *[(name, False) for name in ("x-author", "x-authority", "x-keywords", "x-cache-key")],
        *[(name, True) for name in ("x-auth", "proxy-authorization", "apikey", "x-access-token")],
    ],
)
def test_only_a_credential_is_blanked_out_of_a_recording(server, header, is_blanked):
    server.add(Reply("Written by Tolstoy.", delta_size=99))
    recorder = rillet.Recorder(file := io.BytesIO())
    server.client().messages.create(**ASK, extra_headers={header: "Tolstoy"}, recorder=recorder)
    assert (b"Tolstoy" not in file.getvalue()) == is_blanked


@pytest.mark.parametrize("odd", [float("inf"), b"bytes", {b"key": 1}, {(1, 2): 3}, object()])
def test_what_json_cannot_hold_is_refused_at_any_depth_of_the_history(odd):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {"rows": [[1.5, {"cell": odd}]]}}
    messages = [*ASK["messages"], {"role": "assistant", "content": [call]}]

    with pytest.raises(rillet.UsageError, match="JSON"):
        rillet.Client(api_key="dummy").messages.stream(**ASK | {"messages": messages})


def test_dates_and_omitted_fields_go_as_the_official_sdk_sends_them(server):
    said = {"type": "text", "text": "Hi", "cache_control": anthropic.omit}
    request = ASK | {"messages": [{"role": "user", "content": [said]}], "system": "Be brief."}
    request["extra_body"] = {"system": anthropic.omit, "extra": {"day": date(2026, 1, 2)}}
    server.add(Reply("One."), Reply("Two."))

    server.client().messages.create(**request)
    with anthropic.Anthropic(api_key="dummy", base_url=server.url) as official:
        official.messages.create(**request)

    ours, theirs = (sent.body for sent in server.requests)
    assert ours == theirs
