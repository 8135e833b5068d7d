import copy

import httpx2
import pytest
from support.wire import ASK, saying, sse

import rillet
from rillet.testing import Reply


def sent(server, client, **fields):
    server.add(Reply("Hi"))
    with client:
        client.messages.create(**ASK | fields)
    return server.requests[-1]


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/messages", " \n"])
@pytest.mark.parametrize("prefix", ["", "/gateway/claude"])
def test_a_base_url_works_however_it_ends(server, prefix, tail):
    request = sent(server, rillet.Client(base_url=server.url + prefix + tail))
    assert request.path == prefix + "/v1/messages"


@pytest.mark.parametrize(
    "url", ["localhost:8080", "ftp://host", "http://", "http://a b", "http://h:x"]
)
def test_a_bad_base_url_is_named(url):
    with pytest.raises(rillet.UsageError, match="base URL"):
        rillet.Client(base_url=url)


def test_the_default_url_and_headers_without_connecting():
    seen = []

    def answer(request):
        seen.append(request)
        return httpx2.Response(200, content=sse(*saying("Hi")))

    with httpx2.Client(transport=httpx2.MockTransport(answer)) as http:
        with rillet.Client(api_key="dummy", http_client=http) as client:
            assert client.messages.create(**ASK).text == "Hi"
        assert not http.is_closed
    assert seen[0].url == "https://api.anthropic.com/v1/messages"
    assert seen[0].headers["x-api-key"] == "dummy"
    assert seen[0].headers["anthropic-version"] == "2023-06-01"
    assert seen[0].extensions["timeout"] == {"connect": 30, "read": 600, "write": 30, "pool": 30}


def test_a_missing_key_is_an_error_before_any_request():
    transport = httpx2.MockTransport(lambda _: pytest.fail("a request was sent"))
    client = rillet.Client(http_client=httpx2.Client(transport=transport))
    with pytest.raises(rillet.CredentialsError, match="ANTHROPIC_API_KEY"):
        client.messages.stream(**ASK)


@pytest.mark.parametrize("key", ["dummy\n", "  dummy ", "dummy\r\n", "\ufeffdummy"])
def test_a_pasted_key_is_trimmed(server, key):
    assert sent(server, server.client(api_key=key)).headers["x-api-key"] == "dummy"


def test_a_key_with_a_break_inside_is_refused_and_not_shown():
    with pytest.raises(rillet.CredentialsError) as caught:
        rillet.Client(api_key="first-half\nsecond-half")
    assert "half" not in str(caught.value)


@pytest.mark.parametrize(
    ("variables", "arguments", "key", "authorization"),
    [
        ({}, {}, None, None),
        ({"API_KEY": "k", "AUTH_TOKEN": "t"}, {}, "k", None),
        ({"API_KEY": " ", "AUTH_TOKEN": "t"}, {}, None, "Bearer t"),
        ({"API_KEY": "k"}, {"auth_token": "mine"}, None, "Bearer mine"),
        ({"AUTH_TOKEN": "t"}, {"api_key": "mine"}, "mine", None),
    ],
)
def test_which_credential_is_sent(server, monkeypatch, variables, arguments, key, authorization):
    for name, value in (variables | {"BASE_URL": server.url}).items():
        monkeypatch.setenv(f"ANTHROPIC_{name}", value)
    headers = sent(server, rillet.Client(**arguments)).headers
    assert (headers.get("x-api-key"), headers.get("authorization")) == (key, authorization)


def test_a_request_carries_every_option_and_unknown_field(server, connect):
    request = sent(
        server,
        connect(default_headers={"X-Team": "a", "Anthropic-Version": "2026-10-21"}),
        system="Be brief",
        brand_new={"x": 1},
        temperature=rillet.NOT_GIVEN,
        betas=["one", "two"],
        extra_headers={"x-team": "b"},
        extra_query={"beta": True},
        extra_body={"max_tokens": 5},
        timeout=10,
    )
    assert request.body == ASK | {"system": "Be brief", "brand_new": {"x": 1}, "max_tokens": 5}
    assert request.path == "/v1/messages?beta=true"
    assert request.headers["anthropic-beta"] == "one,two"
    assert request.headers["anthropic-version"] == "2026-10-21"
    assert request.headers["x-team"] == "b"


def test_a_header_cannot_hold_a_line_break(server):
    with pytest.raises(rillet.UsageError, match="x-name"):
        server.client().messages.create(**ASK, extra_headers={"x-name": "a\r\nx-more: b"})
    assert not server.requests


def test_a_lone_surrogate_is_replaced(server):
    request = sent(server, server.client(), system="a\ud83db \ud83d\ude00")
    assert request.body["system"] == "a\ufffdb 😀"


def test_the_request_is_copied_at_the_call(server, connect):
    server.add(Reply("Hi"))
    fields = copy.deepcopy(ASK)
    stream = connect().messages.stream(**fields)
    fields["messages"][0]["content"] = "Changed"
    with stream:
        stream.until_done()
    assert server.requests[0].body["messages"] == ASK["messages"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (ASK | {"output_format": {"type": "object"}}, "output_config"),
        (ASK | {"metadata": object()}, "JSON"),
        (ASK | {"temperature": float("nan")}, "JSON"),
        (ASK | {"metadata": {"n": 10**5000}}, "JSON.*digits"),
        ({"model": "m"}, "max_tokens and messages"),
    ],
)
def test_a_request_that_cannot_be_sent_says_why(server, fields, named):
    with pytest.raises(rillet.UsageError, match=named):
        server.client().messages.stream(**fields)


@pytest.mark.parametrize(
    "options",
    [{"recovery": "resume"}, {"retry": 3}, {"timeout": -1}, {"max_retries": -1}, {"apikey": "x"}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(rillet.UsageError, match=next(iter(options))):
        rillet.Client(**options)


def test_with_options_changes_only_the_copy(server):
    client = server.client()
    patient = client.with_options(max_retries=9, timeout=1000)
    assert (patient.max_retries, patient.timeouts.read) == (9, 1000)
    assert (client.max_retries, client.timeouts) == (3, rillet.Timeouts())
    assert sent(server, patient).headers["x-api-key"] == "fake-server-key"


def test_a_closed_client_says_so(connect):
    client = connect()
    client.close()
    with pytest.raises(rillet.UsageError, match="closed"):
        client.messages.create(**ASK)
