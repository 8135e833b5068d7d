"""The routes of examples/chat, with its scripted model."""

import uuid

import httpx2
import pytest
from ui_stream import chunks_of, frames_of, text_of
from workers import CHAT, Workers


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with Workers(tmp_path_factory.mktemp("chat"), CHAT, "app:app") as workers:
        yield workers.start()


@pytest.fixture
def browser(workers):
    with httpx2.Client(base_url=workers.url, timeout=30, follow_redirects=True) as http:
        assert "HttpOnly" in http.get("/").headers["set-cookie"]
        yield http


def ask(browser, text, turn=0, id="one", **options):
    earlier = [{"role": "user", "parts": [{"type": "text", "text": "Forged."}]}] * turn
    messages = [*earlier, {"role": "user", "parts": [{"type": "text", "text": text}]}]
    return browser.post("/api/chat", json={"id": id, "messages": messages}, **options)


def turns(browser):
    return [tuple(turn.values()) for turn in browser.get("/api/chat/one").json()["turns"]]


def test_a_chat_is_its_browsers_alone(workers, browser):
    request = chunks_of(ask(browser, "A postcard"))[-2]
    verdict = {"call_id": request["approvalId"], "approved": True}
    with httpx2.Client(base_url=workers.url, cookies={"browser": uuid.uuid4().hex}) as other:
        assert turns(other) == []
        assert other.get("/api/chat/one/stream").status_code == 204
        assert other.post("/api/chat/one/verdict", json=verdict).status_code == 409
        other.post("/api/chat/one/stop")
    assert httpx2.get(f"{workers.url}/api/chat/one").status_code == 401

    for foreign in ({"sec-fetch-site": "same-site"}, {"origin": "http://127.0.0.1:1"}):
        answers = [
            ask(browser, "Hello", turn=1, headers=foreign),
            browser.post("/api/chat/one/verdict", json=verdict, headers=foreign),
            browser.post("/api/chat/one/stop", headers=foreign),
            browser.get("/api/chat/one/stream", headers=foreign),
        ]
        assert [answer.status_code for answer in answers] == [403] * 4
    assert browser.get("/", headers={"host": "elsewhere.example"}).status_code == 400
    framed = httpx2.get(f"{workers.url}/chat/one", headers={"sec-fetch-dest": "iframe"})
    assert "set-cookie" not in framed.headers
    assert turns(browser) == [("A postcard", "waiting")]

    assert browser.post("/api/chat/one/verdict", json=verdict).status_code == 204
    assert "by Thursday" in text_of(frames_of(browser.get("/api/chat/one/stream")))


def test_each_turn_has_one_question(browser):
    first = frames_of(ask(browser, "A postcard"))
    assert frames_of(ask(browser, "A postcard")) == first
    assert ask(browser, "Something else").status_code == 409
    for bad in ({"text": " "}, {"text": "x" * 20_001}, {"text": "Hi", "id": "one/000000"}):
        assert ask(browser, **bad).status_code == 422
    assert browser.get("/api/chat/a.b").status_code == 422

    # useChat goes on counting the questions that were refused.
    assert chunks_of(ask(browser, "Another postcard", turn=4))[-1]["type"] == "finish"
    assert turns(browser) == [("A postcard", "cancelled"), ("Another postcard", "waiting")]
