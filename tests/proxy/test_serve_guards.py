"""What the proxy keeps out: foreign web pages, and paths that leave the upstream's."""

import json
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from proxy_harness import STREAMED
from support.wire import ASK, STORY

from rillet._proxy import relay
from rillet.testing import Raw, Reply, Status

pytestmark = pytest.mark.parametrize("way", ["proxy"], indirect=True)

PAGE = "https://app.test"
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "x-api-key, anthropic-version",
}


def status_of(way, method, path):
    """httpx2 would tidy the path."""
    connection = HTTPConnection(urlsplit(way.url).netloc, timeout=30)
    connection.request(method, path, json.dumps(ASK) if method == "POST" else None)
    status = connection.getresponse().status
    connection.close()
    return status


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.test"},
        {"origin": "null"},
        {"origin": ""},
        {"origin": "http://localhost.other.test"},
        {"origin": "http://127.0.0.1.other.test"},
        {"origin": "http://app.test"},
        {"origin": "https://app.test:8443"},
        {"origin": "http://["},
        {"sec-fetch-site": "cross-site"},
    ],
    ids=str,
)
def test_a_foreign_page_is_refused_on_every_route(server, way, headers):
    http = way.http(origins=[PAGE])
    for response in (
        http.post("/v1/messages", json=ASK, headers=headers),
        http.options("/v1/messages", headers=headers | PREFLIGHT),
        http.get("/v1/models", headers=headers),
        http.get("/health", headers=headers),
    ):
        assert response.status_code == 403 and "--allow-origin" in response.text
        assert "access-control-allow-origin" not in response.headers
    assert not server.requests


@pytest.mark.parametrize(
    ("origin", "allowed"),
    [(PAGE, [PAGE]), (PAGE, ["*"]), ("http://localhost:5173", []), ("http://[::1]:3000", [])],
)
def test_a_welcome_page_can_read_every_response(server, way, origin, allowed):
    http = way.http(origins=allowed)
    http.headers.update({"origin": origin, "sec-fetch-site": "cross-site"})
    preflight = http.options("/v1/messages", headers=PREFLIGHT)
    assert preflight.status_code == 204 and not server.requests
    assert preflight.headers["access-control-allow-methods"] == "POST"
    assert preflight.headers["access-control-allow-headers"] == "x-api-key, anthropic-version"

    server.add(Reply(STORY, headers={"Access-Control-Allow-Origin": "*"}), Status(401))
    answer, refusal = (http.post("/v1/messages", json=STREAMED) for _ in range(2))
    own_error = http.post("/v1/messages", content=b"{")
    others = http.get("/v1/models"), http.get("/health")
    assert [each.status_code for each in (answer, refusal, own_error)] == [200, 401, 400]
    for response in (preflight, answer, refusal, own_error, *others):
        assert response.headers.get_list("access-control-allow-origin") == [origin]
        assert response.headers["vary"] == "origin"
    assert "request-id" in answer.headers["access-control-expose-headers"]
    assert "x-should-retry" in own_error.headers["access-control-expose-headers"]


def test_a_page_can_read_a_stream_that_begins_with_a_ping(server, way, monkeypatch):
    monkeypatch.setattr(relay, "PING_SECONDS", 0.01)
    server.add(Status(429, retry_after=0.3), Reply(STORY))
    response = way.http(origins=[PAGE]).post(
        "/v1/messages", json=STREAMED, headers={"origin": PAGE}
    )
    assert response.text.startswith("event: ping")
    assert response.headers["access-control-allow-origin"] == PAGE


def test_each_spelling_of_the_messages_route_has_recovery(server, way):
    way.http(f"{server.url}/team")
    for path in (
        "//v1/messages",
        "/v1//messages",
        "/v1/messages/",
        "//messages//",
        "/v1/./messages",
        "/v1/models/../messages",
        "/../v1/messages",
        "/%2e%2e/v1/messages",
        "/v1/%6Dessages",
        "/v1%2fmessages",
        "/v1\\messages",
    ):
        server.add(Status(529), Reply(STORY))
        assert status_of(way, "POST", f"{path}?beta=true") == 200, path
    assert {request.path for request in server.requests} == {"/team/v1/messages?beta=true"}


def test_no_path_leaves_the_upstreams(server, way):
    way.http(f"{server.url}/team")
    for path in (
        "/..",
        "/../admin",
        "//../admin",
        "/v1/messages/../../../admin",
        "/%2e%2E/admin",
        "/.%2e/admin",
        "/..%2fadmin",
        "/%252e%252e/admin",
        "/%2525252e%2525252e/admin",
        "/..\\admin",
        "/v1%5c..%5c..%5cadmin",
        "/..;/admin",
        "/.%09./admin",
        "/..#",
    ):
        assert [status_of(way, method, path) for method in ("GET", "POST")] == [400, 400], path
    assert not server.requests


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("/v1/files/a%2Fb..c/?x=/../%2e", "/team/v1/files/a%2Fb..c/?x=/../%2e"),
        ("//v1/files/1", "/team/v1/files/1"),
        ("/messages/batches/1", "/team/v1/messages/batches/1"),
        ("/", "/team/"),
    ],
)
def test_other_paths_keep_their_spelling(server, way, path, sent):
    server.add(Raw(b"{}"))
    way.http(f"{server.url}/team")
    assert status_of(way, "GET", path) == 200
    assert [request.path for request in server.requests] == [sent]
