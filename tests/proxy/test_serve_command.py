"""How `rillet serve` starts and stops."""

import io
import logging
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import click
import httpx2
import pytest
from proxy_harness import STREAMED, command, read_stream, text_in
from support import wire
from support.shells import eventually, in_thread
from support.wire import ASK, STORY

import rillet
from rillet._cli import serve_log
from rillet._cli.commands.serve import serve
from rillet._cli.errors import CommandError
from rillet._proxy.server import choose_upstream, listen
from rillet.testing import Raw, Reply, Stall


@pytest.fixture
def listener():
    with listen("127.0.0.1", 0) as listener:
        yield listener


@pytest.fixture
def start(monkeypatch):
    """Runs the command up to where it would begin to serve, and gives what it would serve with."""
    given = []
    monkeypatch.setattr("rillet._proxy.server.run", lambda *arguments: given.extend(arguments))
    monkeypatch.setattr("rillet._cli.commands.serve.log_to_stderr", lambda log: None)

    def start(flags):
        serve.main(["--port", "0", *flags.split()], standalone_mode=False)
        return given[-1]

    return start


def test_the_flags_reach_the_calls(start):
    upstream, settings, origins, budget, grace, *_ = start(
        "--upstream http://127.0.0.1:1/v1/ --hold all --recovery off --max-retries 0 --timeout 7 "
        "--max-requests 5 --max-wait 6 --total-timeout 8 --rerun-server-tools --grace 9 "
        "--allow-origin HTTPS://App.test:443/ --allow-origin http://[::1]:8080 --body-budget 3"
    )
    assert (upstream, grace) == ("http://127.0.0.1:1", 9)
    assert (origins, budget) == (("https://app.test", "http://[::1]:8080"), 3 << 20)
    assert (settings.hold, settings.recovery) == ("all", "off")
    assert settings.retry == rillet.Retry(0, max_requests=5, max_wait=6, rerun_server_tools=True)
    assert (settings.timeouts.read, settings.timeouts.total) == (7, 8)


def test_every_flag_has_a_variable_that_does_the_same(monkeypatch):
    numbers = "port body-budget max-retries max-requests max-wait timeout total-timeout grace"
    values = dict.fromkeys([*numbers.split(), "requests-per-minute"], "7")
    values |= dict.fromkeys(["tls-cert", "tls-key"], __file__)
    values |= dict.fromkeys(["host", "upstream", "failover", "redis"], "word")
    values |= {"hold": "all", "recovery": "off", "log-format": "json", "allow-origin": "*"}
    values |= {"rerun-server-tools": "true"}
    defaults = serve.make_context("serve", []).params
    for option in serve.params:
        flag = option.opts[0]
        value = values[flag[2:]]
        by_flag = serve.make_context("serve", [flag] if option.is_flag else [flag, value]).params
        with monkeypatch.context() as patch:
            patch.setenv(f"RILLET_{option.name.upper()}", value)
            assert serve.make_context("serve", []).params == by_flag != defaults


def test_a_variable_may_hold_a_list_and_a_flag_beats_it(start, monkeypatch):
    monkeypatch.setenv("RILLET_ALLOW_ORIGIN", "https://a.test, https://b.test")
    monkeypatch.setenv("RILLET_FAILOVER", "one,two three")
    monkeypatch.setenv("RILLET_RERUN_SERVER_TOOLS", "false")
    monkeypatch.setenv("RILLET_GRACE", "1")
    monkeypatch.setenv("RILLET_HOLD", "")
    options = start("--grace 2")
    assert options.allowed_origins == ("https://a.test", "https://b.test")
    assert [route.model for route in options.policy.routes] == ["one", "two", "three"]
    assert (options.grace, options.policy.hold) == (2, "auto")
    assert not options.policy.retry.rerun_server_tools


def test_a_bad_variable_is_named(start, monkeypatch):
    monkeypatch.setenv("RILLET_MAX_RETRIES", "many")
    with pytest.raises(click.BadParameter) as raised:
        start("")
    assert "RILLET_MAX_RETRIES" in raised.value.format_message()


def test_the_address_that_kubernetes_puts_in_the_ports_variable_is_ignored(start, monkeypatch):
    monkeypatch.setenv("RILLET_PORT", "tcp://127.0.0.1:80")
    assert serve.make_context("serve", []).params["port"] == 7455


def test_a_tls_file_that_is_missing_is_named(start, tmp_path):
    with pytest.raises(click.BadParameter, match=r"none\.pem.* does not exist"):
        start(f"--tls-cert {tmp_path}/none.pem --tls-key {__file__}")


def test_the_page_lists_every_flag():
    page = (Path(__file__).parents[2] / "docs/proxy.md").read_text()
    listed = re.findall(r"^\| `(--[a-z-]+)", page, re.MULTILINE)
    assert sorted(listed) == sorted(option.opts[0] for option in serve.params)


def test_the_defaults_are_the_librarys(start):
    upstream, settings, origins, *_ = start("")
    assert (upstream, origins) == ("https://api.anthropic.com", ())
    assert (settings.retry, settings.timeouts) == (rillet.Retry(), rillet.Timeouts())


@pytest.mark.parametrize("origin", ["app.test", "https://app.test/page", "null", "https://*.test"])
def test_an_origin_that_no_browser_would_send_is_refused(start, origin):
    with pytest.raises(click.BadParameter, match="is not an origin"):
        start(f"--allow-origin {origin}")


@pytest.mark.parametrize("package", ["aiohttp", "prometheus_client"])
def test_without_the_extra_the_install_command_is_given(start, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(CommandError, match=r'pip install "rillet\[serve\]"'):
        start("")


def test_a_port_in_use_is_named(start, listener):
    port = listener.getsockname()[1]
    with pytest.raises(rillet.UsageError, match=f"Port {port} is already in use"):
        start(f"--port {port}")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "0.0.0.0"])
def test_the_proxy_is_not_its_own_upstream(listener, monkeypatch, host):
    itself = f"http://{host}:{listener.getsockname()[1]}/v1"
    monkeypatch.setenv("ANTHROPIC_BASE_URL", itself)
    assert choose_upstream(None, listener) == "https://api.anthropic.com"
    with pytest.raises(rillet.UsageError, match="is the proxy itself"):
        choose_upstream(itself, listener)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
def test_a_proxy_on_every_address_is_not_its_own_upstream_on_any(host):
    with socket.socket() as everywhere:
        everywhere.bind(("0.0.0.0", 0))  # it does not listen, so nothing can reach it
        with pytest.raises(rillet.UsageError, match="is the proxy itself"):
            choose_upstream(f"http://{host}:{everywhere.getsockname()[1]}", everywhere)


def test_the_upstream_comes_from_the_environment(listener, monkeypatch):
    neighbour = f"http://127.0.0.2:{listener.getsockname()[1]}"
    monkeypatch.setenv("ANTHROPIC_BASE_URL", neighbour)
    assert choose_upstream(None, listener) == neighbour


@pytest.mark.parametrize(
    "url", ["", "127.0.0.1:1", "http://me:secret@[::1]", "http://[::1]?secret"]
)
def test_an_upstream_that_is_no_url_or_has_a_credential_is_refused(listener, url):
    with pytest.raises(rillet.UsageError, match="--upstream") as raised:
        choose_upstream(url, listener)
    assert "secret" not in str(raised.value)


def test_after_sigterm_open_calls_finish_and_a_second_signal_ends_the_rest(server, tmp_path):
    def slow_answer():
        events = wire.saying("Before. ", "After.")
        yield wire.sse(*events[:3])
        eventually(lambda: "Stopping" in proxy.log())
        yield wire.sse(*events[3:])

    server.add(Raw(slow_answer()), Stall(after="hills"), Stall(before_headers=True), Reply(STORY))
    with (
        command(server.url, tmp_path, "--grace", "600") as proxy,
        httpx2.Client(base_url=proxy.url, timeout=60) as http,
        http.stream("POST", "/v1/messages", json=STREAMED) as finishing,
        http.stream("POST", "/v1/messages", json=STREAMED) as stalled,
    ):
        plain = in_thread(lambda: http.post("/v1/messages", json=ASK))
        eventually(lambda: len(server.requests) == 3)
        proxy.terminate()
        events, is_whole = read_stream(finishing)
        assert is_whole and text_in(events) == "Before. After."
        assert http.get("/health").status_code == 503
        proxy.terminate()
        events, is_whole = read_stream(stalled)
        assert not is_whole and "shutting down" in events[-1]["error"]["message"]
        assert plain.result().status_code == 503 and "x-should-retry" not in plain.result().headers
        assert proxy.wait(30) == 0
    assert "Traceback" not in proxy.log()


@pytest.mark.parametrize("way", ["proxy"], indirect=True)
def test_the_grace_period_runs_out(server, way):
    server.add(Stall(after="hills"), Reply(STORY))
    url = way.start_proxy(server.url)
    with httpx2.stream("POST", f"{url}/v1/messages", json=STREAMED) as stalled:
        way.stop()
        events, is_whole = read_stream(stalled)
    assert not is_whole and events[-1]["type"] == "error"


@pytest.mark.parametrize("way", ["proxy"], indirect=True)
def test_a_call_that_may_have_run_a_server_tool_is_not_to_be_retried_after_a_stop(server, way):
    server.add(Stall(before_headers=True), Reply(STORY))
    url = way.start_proxy(server.url)
    ask = ASK | {"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]}
    call = in_thread(lambda: httpx2.post(f"{url}/v1/messages", json=ask, timeout=60))
    eventually(lambda: server.requests)
    way.stop()
    assert (call.result().status_code, call.result().headers["x-should-retry"]) == (503, "false")


@pytest.mark.parametrize("value", ['"a,b"', "'a b'", '["a", "b"]', "[a, b]"])
def test_quotes_in_a_variable_are_no_part_of_a_model(monkeypatch, value):
    monkeypatch.setenv("RILLET_FAILOVER", value)
    assert serve.make_context("serve", []).params["failover"] == ("a", "b")


def test_a_log_that_nobody_reads_stalls_neither_calls_nor_the_exit(server):
    arguments = [sys.executable, "-m", "rillet", "serve", "--port", "0", "--upstream", server.url]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, pipesize=4096) as proxy:
        try:
            url = re.search(r"http://[\d.:]+", proxy.stderr.readline())[0]
            with httpx2.Client(base_url=url, timeout=20) as http:
                for _ in range(60):
                    assert http.get(f"/a/%2e%2e/{'x' * 200}").status_code == 400
            proxy.terminate()
            assert proxy.wait(30) == 0
        finally:
            proxy.kill()


def test_the_log_says_how_many_lines_it_dropped(monkeypatch):
    monkeypatch.setattr(serve_log, "MAX_WAITING_LINES", 2)
    writing, read, stream = threading.Event(), threading.Event(), io.StringIO()
    stream.flush = lambda: (writing.set(), read.wait())
    handler = serve_log.QueuedHandler(stream)
    for line in "abcde":
        handler.emit(logging.makeLogRecord({"msg": line}))
        writing.wait()
    read.set()
    handler.flush()
    handler.emit(logging.makeLogRecord({"msg": "f"}))
    handler.flush()
    handler.close()
    loss = "2 lines were dropped while nothing read the log."
    assert stream.getvalue().splitlines() == ["a", "b", "c", loss, "f"]
