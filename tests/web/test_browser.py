"""examples/chat in Chromium. `.ci/run` installs the browser and Playwright."""

import shutil
import socket
import threading
from contextlib import suppress
from importlib.util import find_spec

import pytest
from support.journals import HALF
from support.wire import STORY, saying, sse
from workers import CHAT, Workers, require

from rillet.testing import Cut, FakeServer, Raw, Reply, Stall, Status, ToolCall

pytestmark = pytest.mark.slow

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def chromium():
    require(path := shutil.which("chromium"), "Chromium")
    require(find_spec("playwright"), "Playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture(scope="module")
def upstream():
    with FakeServer() as server:
        yield server


@pytest.fixture(scope="module")
def workers(chromium, upstream, tmp_path_factory):
    with Workers(tmp_path_factory.mktemp("chat"), CHAT, "app:app", upstream) as workers:
        yield workers.start()


@pytest.fixture
def server(upstream):
    upstream.requests.clear()
    return upstream


@pytest.fixture
def page(chromium, workers):
    errors = []
    with chromium.new_context() as context:
        context.on("weberror", lambda error: errors.append(error.error))
        page = context.new_page()
        page.goto(workers.url)
        yield page
    assert not errors


@pytest.fixture
def go_on(server):
    """The model says half of the story, and the rest once this is called."""
    may_go_on = threading.Event()
    events = saying(HALF, STORY.removeprefix(HALF))

    def body():
        yield sse(*events[:3])
        may_go_on.wait(60)
        yield sse(*events[3:])

    server.add(Raw(body()))
    yield may_go_on.set
    may_go_on.set()


def ask(page, question="Tell me a story."):
    page.fill("textarea", question)
    page.click("#send")


def shows(page, text):
    page.locator(".text", has_text=text).last.wait_for()


def texts_once(page, state):
    page.wait_for_selector(f"body[data-state={state}]")
    return page.locator(".text").all_text_contents()


def test_a_reload_in_mid_answer(server, page, go_on):
    ask(page)
    shows(page, HALF)
    page.reload()
    shows(page, HALF)
    go_on()
    assert (texts_once(page, "done"), len(server.requests)) == ([STORY], 1)


class Network:
    """Stands between the browser and the worker, and can be cut."""

    def __init__(self, port):
        self.is_up, self._port, self._sockets = True, port, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                if not self.is_up:
                    near.close()
                    continue
                self._sockets += (
                    ends := [near, socket.create_connection(("127.0.0.1", self._port))]
                )
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def cut(self):
        self.is_up = False
        for end in self._sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        for end in [self._listener, *self._sockets]:
            end.close()


@pytest.fixture
def network(page, workers):
    page.goto((network := Network(workers.port)).url)
    yield network
    network.close()


# It is never closed, and so must be stopped by the server.
EVENT_SOURCE = """() => {
  window.heard = "";
  window.source = new EventSource(`/api${location.pathname}/stream`);
  source.onmessage = ({ data }) => {
    const chunk = data === "[DONE]" ? {} : JSON.parse(data);
    heard += chunk.delta ?? chunk.errorText ?? "";
  };
}"""


def heard_by_event_source(page):
    page.wait_for_function("() => source.readyState === EventSource.CLOSED")
    return page.evaluate("heard")


def test_the_network_drops(server, page, network, go_on):
    ask(page)
    shows(page, HALF)
    page.evaluate(EVENT_SOURCE)
    page.wait_for_function("() => heard")
    network.cut()
    assert texts_once(page, "reconnecting") == [HALF]
    assert page.text_content("#status") == "Reconnecting…"
    go_on()
    network.is_up = True
    assert (texts_once(page, "done"), heard_by_event_source(page)) == ([STORY], STORY)
    assert len(server.requests) == 1


def test_two_tabs_and_another_browser(server, chromium, page, go_on):
    (early := page.context.new_page()).goto(page.url)
    early.wait_for_selector("#welcome")
    ask(page)
    shows(page, HALF)
    (late := page.context.new_page()).goto(page.url)
    shows(late, HALF)
    with chromium.new_page() as stranger:
        stranger.goto(page.url)
        stranger.wait_for_selector("#welcome")
        assert stranger.locator("article").count() == 0
    go_on()
    assert [texts_once(tab, "done") for tab in (page, early, late)] == [[STORY]] * 3
    assert len(server.requests) == 1


def test_stop_and_then_a_reload(server, page, go_on):
    ask(page)
    shows(page, HALF)
    page.click("#stop")
    assert texts_once(page, "stopped") == [HALF]
    go_on()
    page.reload()
    assert (texts_once(page, "stopped"), page.text_content(".note")) == ([HALF], "Stopped")

    server.add(Reply("It had no name."))
    ask(page, "And then?")
    assert texts_once(page, "done") == [HALF, "It had no name."]
    _, second = server.requests
    said = [turn["content"] for turn in second.body["messages"]]
    assert (said[0], said[1][0]["text"]) == ("Tell me a story.", HALF)


def test_a_double_click_on_send_does_not_press_stop(server, page, go_on):
    page.clock.install()
    page.fill("textarea", "Tell me a story.")
    page.clock.pause_at("2100-01-01")
    page.click("#send")
    shows(page, HALF)
    assert page.is_visible("#stop") and page.is_disabled("#stop")
    page.clock.run_for(500)
    assert page.is_enabled("#stop")


def test_an_approval_after_a_restart(server, workers, page):
    markup = "<img src=x onerror=alert(1)><b>Hi</b>"
    server.add(Reply(markup, ToolCall("send_postcard", {"to": markup, "message": "Hello"})))
    server.add(Reply("It is sent."))
    ask(page, markup)
    assert texts_once(page, "asking") == [markup]
    workers.kill()
    workers.start()
    page.reload()
    page.click("text=Allow")
    assert texts_once(page, "done") == [markup, "It is sent."]
    assert page.text_content(".output") == f"The postcard to {markup} is on its way."
    assert page.locator("main img, main b").count() == 0
    assert (workers.log.count("A postcard to"), len(server.requests)) == (1, 2)


def test_a_restarted_answer(server, page):
    wayward = Reply(STORY, on_continue=Reply("Sorry, what?"), on_restart=Reply("Another story."))
    server.add(Cut(after=HALF), wayward)
    ask(page)
    shows(page, HALF)
    assert texts_once(page, "done") == ["Another story."]
    page.reload()
    assert texts_once(page, "done") == ["Another story."]


def test_the_worker_is_killed(server, workers, page):
    server.add(Stall(after=HALF), Reply(STORY))
    ask(page)
    shows(page, HALF)
    workers.kill()
    assert texts_once(page, "reconnecting") == [HALF]
    workers.start()
    assert (texts_once(page, "done"), len(server.requests)) == ([STORY], 2)


def test_a_failure_is_tried_again_only_when_the_user_asks(server, page):
    server.add(Status(401), Status(401), Reply(STORY))
    (other := page.context.new_page()).goto(page.url)
    other.wait_for_selector("#welcome")
    ask(page)
    assert [texts_once(tab, "failed") for tab in (page, other)] == [[], []]
    assert page.text_content("#status") == "The answer could not be finished."
    assert len(server.requests) == 1

    page.evaluate(EVENT_SOURCE)
    assert heard_by_event_source(page) == "The answer could not be finished."
    assert len(server.requests) == 2

    page.click("#retry")
    assert [texts_once(tab, "done") for tab in (page, other)] == [[STORY]] * 2
