"""`rillet doctor`, against a sound server and against one with each defect."""

import json
import os
import re
import signal
import socket
from datetime import date, timedelta

import pytest
from cli_harness import KEY, PATIENCE, eventually
from support.platforms import ARN, PlatformServer
from support.wire import saying, sse

from rillet.testing import Cut, FakeServer, Raw, Reply, Stall, Status, ToolCall

MODEL = "claude-sonnet-4-6"
LONG = " ".join(f"word{number}" for number in range(200))
CALL = Reply("I will write it.", ToolCall("write_file", {"path": "fib.py", "content": LONG}))
PACED = Reply(LONG[:400], delta_size=20, delay=0.03)
STARTS_OVER = Reply("Sorry, I was cut off. " + LONG)
CHECKS = ["model", "stream", "protocol", "retirement", "tool", "cache", "text", "call"]
slow = pytest.mark.slow


def kind_of(request):
    if "/models" in request.path:
        return "list"
    body = request.body
    if "system" in body:
        return "cache"
    if body["messages"][-1]["role"] == "assistant":
        return "prefill"
    if "tools" in body:
        return "call again" if len(body["messages"]) > 1 else "tool"
    return "anchor" if len(body["messages"]) > 1 else "text"


def listing(**fields):
    return Raw(json.dumps({"data": [{"id": "other"}, {"id": MODEL} | fields]}).encode())


@pytest.fixture
def answers():
    """What the server says to each kind of request. A list is used up, but for its last."""
    return {
        "list": listing(lifecycle="active"),
        "cache": [Reply("OK"), Reply("OK", usage={"cache_read_input_tokens": 4500})],
        "text": [PACED, Reply(LONG)],
        "anchor": Reply(LONG),
        "prefill": Reply(LONG),
        "tool": CALL,
        "call again": CALL,
    }


@pytest.fixture
def server(answers, request):
    def respond(request):
        answer = answers[kind_of(request)]
        if isinstance(answer, list):
            return answer.pop(0) if len(answer) > 1 else answer[0]
        return answer

    with getattr(request, "param", FakeServer)(respond=respond) as fake:
        yield fake


@pytest.fixture
def doctor(server, run):
    """Every run is also held to the number of requests that it announced."""

    def doctor(*arguments, code=0, **env):
        done = run("doctor", "--yes", "--json", "--trials", "2", *arguments, **env)
        assert done.returncode == code, done.stderr
        report = json.loads(done.stdout)
        done.most = int(re.search(r"at most (\d+) requests", done.stderr)[1])
        assert len(server.requests) <= report["requests"] <= done.most
        done.report = report
        done.status = {name: check["status"] for name, check in report["checks"].items()}
        done.summary = {name: check["summary"] for name, check in report["checks"].items()}
        done.not_ok = {name: status for name, status in done.status.items() if status != "ok"}
        return done

    return doctor


def test_a_sound_server_passes_every_check(server, doctor):
    done = doctor()
    assert done.status == dict.fromkeys(CHECKS, "ok")
    assert done.report["recommended"] == {}
    assert done.report["cuts"]["text"] == {"continued": 2, "missed": 0, "not_counted": 0}
    assert list(map(kind_of, server.requests)) == [
        *("text", "list", "tool", "cache", "cache"),
        *("text", "anchor", "text", "anchor", "tool", "call again"),
    ]
    first, second = (request.body for request in server.requests[3:5])
    assert first == second and first["system"][0]["cache_control"] == {"type": "ephemeral"}
    assert len(first["system"][0]["text"].split()) > 4096
    joins = re.findall(r"text \d, continued: '(.{30})' \+ '(.{30})'", done.stderr)
    assert len(joins) == 2 and all(before + after in LONG for before, after in joins)
    assert (done.report["requests"], done.most) == (11, 16)
    assert 0 < done.report["cost"] < float(re.search(r"cost \$([\d.]+)", done.stderr)[1])


def test_without_a_terminal_or_yes_nothing_is_sent(server, run):
    done = run("doctor", "-m", "local", stdin=b"y\n")
    assert (done.returncode, done.stdout, server.requests) == (2, "", [])
    assert "at most 32 requests" in done.stderr and "price is not known" in done.stderr


@slow
@pytest.mark.parametrize("keys", ["\n", "no\n", "\x04"])
def test_anything_but_yes_sends_nothing(server, on_terminal, keys):
    terminal = on_terminal("doctor")
    terminal.expect("[y/N]")
    terminal.type(keys)
    assert (terminal.finish(), server.requests) == (1, [])


def test_on_a_terminal_it_asks_shows_progress_and_ends_with_a_table(server, answers, on_terminal):
    answers["anchor"] = STARTS_OVER
    answers["tool"] = Status(400, "\x1b]0;title\x07No [bold]tools[/bold] :smile: here")
    terminal = on_terminal("doctor", "--trials", "1", columns=200)
    terminal.expect("[y/N]")
    assert server.requests == []
    terminal.type("y\n")
    assert terminal.finish() == 0 and terminal.is_as_found
    assert "━".encode() in terminal.raw and "━" not in terminal.text
    assert "No [bold]tools[/bold] :smile:" in terminal.text and b"\x1b]0" not in terminal.raw
    assert [line.split()[0] for line in terminal.lines[-11:-2]] == [*CHECKS, "prefill"]
    assert terminal.lines[-1] == 'Recommended settings: recovery="prefill"'


@pytest.mark.parametrize(("status", "code"), [(401, 3), pytest.param(404, 1, marks=slow)])
def test_a_bad_key_or_an_unknown_model_ends_it_at_once(server, answers, doctor, status, code):
    answers["text"] = Status(status)
    done = doctor(code=code)
    assert (done.status, len(server.requests)) == ({"model": "failed"}, 1)
    assert f"HTTP {status}" in done.summary["model"] and "Check the" in done.stderr


@slow
def test_a_missing_key_is_said_before_the_question(run):
    done = run("doctor", ANTHROPIC_API_KEY="", ANTHROPIC_BASE_URL="")
    assert done.returncode == 3 and "at most" not in done.stderr


@slow
def test_a_server_that_is_down_is_a_network_error(doctor):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done = doctor("--base-url", url, "--max-retries", "0", code=5)
    assert done.not_ok == {"model": "failed"} and "127.0.0.1" not in done.stdout


SOON, LATE = (date.today() + timedelta(days) for days in (30, 400))


@pytest.mark.parametrize(
    ("answer", "status", "said"),
    [
        (listing(lifecycle="active", retires_at=f"{SOON}T00:00:00Z"), "warning", str(SOON)),
        pytest.param(listing(retires_at=f"{LATE}T00:00:00Z"), "ok", str(LATE), marks=slow),
        pytest.param(listing(lifecycle="deprecated"), "warning", "deprecated", marks=slow),
        pytest.param(listing(id="another"), "unknown", "not in", marks=slow),
        pytest.param(Status(404), "unknown", "no list", marks=slow),
        pytest.param(Status(401), "unknown", "no list", marks=slow),
        pytest.param(Raw(b"<html>"), "unknown", "no list", marks=slow),
    ],
)
def test_retirement(answers, doctor, answer, status, said):
    answers["list"] = answer
    done = doctor("--trials", "0")
    assert done.status["retirement"] == status and said in done.summary["retirement"]
    assert done.status["cache"] == "ok"


@slow
def test_an_alias_is_looked_up_as_the_model_that_answered(answers, doctor):
    answers["text"], answers["list"] = Reply("Hi", model=MODEL), listing(lifecycle="deprecated")
    done = doctor("--trials", "0", "-m", "alias")
    assert done.not_ok == {"retirement": "warning", "stream": "unknown"}


def test_a_buffering_gateway_is_found_out_and_its_answers_can_still_be_cut(answers, doctor):
    answers["text"] = Raw(sse(*saying(*re.findall(".{1,30}", LONG))))
    done = doctor()
    assert (done.not_ok, done.report["recommended"]) == ({"stream": "warning"}, {"timeout": 900})
    assert done.report["cuts"]["text"]["continued"] == 2


@slow
def test_departures_from_the_protocol_are_listed(answers, doctor):
    answers["cache"] = [Raw(sse(*saying("OK")[1:-1])), Reply("OK")]
    answers["tool"] = [(Cut(at=10), CALL), CALL]
    done = doctor("--trials", "0")
    assert done.report["departures"] == ["cut", "no_message_start", "no_message_stop"]
    assert done.status["protocol"] == "warning" and "no message_stop" in done.summary["protocol"]


@slow
@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (Reply("I would rather not."), "no call"),
        (Reply(ToolCall("write_file", '{"path": ')), "cannot be run"),
        (Reply(ToolCall("other", {"path": "a"})), "cannot be run"),
        (Status(400, "It does not support tools"), "refused"),
    ],
)
def test_without_a_tool_call_none_is_cut(server, answers, doctor, answer, said):
    answers["tool"] = answer
    done = doctor()
    assert done.not_ok == {"tool": "warning", "call": "unknown"} and said in done.summary["tool"]
    assert list(map(kind_of, server.requests)).count("tool") == 1


@slow
@pytest.mark.parametrize(
    ("answer", "recommended"),
    [
        (Raw(sse(*saying("OK"))), {}),
        (Status(400, "cache_control: Extra inputs are not permitted"), {"cache_control": None}),
        (Status(400, "prompt is too long"), {}),
    ],
)
def test_no_cache(answers, doctor, answer, recommended):
    answers["cache"] = answer
    done = doctor("--trials", "0")
    assert (done.not_ok, done.report["recommended"]) == ({"cache": "warning"}, recommended)


@pytest.mark.parametrize(
    ("anchor", "prefill", "recovery"),
    [
        (STARTS_OVER, Status(400, "This model does not support prefill"), "restart"),
        pytest.param(STARTS_OVER, Reply(LONG), "prefill", marks=slow),
        pytest.param(STARTS_OVER, Reply("Sure! Here is another."), "restart", marks=slow),
        pytest.param(Reply(stop_reason="refusal"), Reply(LONG), "prefill", marks=slow),
        pytest.param(Status(400), Reply(LONG), "prefill", marks=slow),
    ],
)
def test_a_model_that_disobeys_the_anchor(server, answers, doctor, anchor, prefill, recovery):
    answers["anchor"], answers["prefill"] = anchor, prefill
    done = doctor("--skip", "call")
    assert done.report["recommended"] == {"recovery": recovery}
    assert (done.status["text"], done.report["cuts"]["text"]["continued"]) == ("warning", 0)
    trials = list(map(kind_of, server.requests[5:]))
    assert trials == ["text", "anchor"] * (len(trials) // 2 - 1) + ["text", "prefill"]


@slow
def test_one_miss_in_two_and_a_call_that_is_not_made_again(answers, doctor):
    answers["anchor"], answers["call again"] = [STARTS_OVER, Reply(LONG)], Reply("One moment.")
    done = doctor()
    assert (done.not_ok, done.report["recommended"]) == ({"text": "warning", "call": "warning"}, {})
    assert "1 of 2" in done.summary["text"] and "0 of 1" in done.summary["call"]


@slow
def test_a_trial_that_tests_nothing_is_not_counted(server, answers, doctor):
    answers["text"] = [PACED, Reply("Short."), Reply("ha" * 300, delta_size=400)]
    answers["tool"] = Reply(CALL.content[1])
    done = doctor()
    assert (done.not_ok, len(server.requests)) == ({"text": "unknown", "call": "unknown"}, 9)
    assert done.report["cuts"]["text"] == {"continued": 0, "missed": 0, "not_counted": 2}


@slow
def test_a_retry_within_a_trial_is_not_the_models_miss(answers, doctor):
    answers["anchor"] = [Status(429, retry_after=0.01), Reply(LONG)]
    done = doctor()
    assert (done.not_ok, done.report["requests"]) == ({}, 12)


@pytest.mark.parametrize("retries", ["3", pytest.param("0", marks=slow)])
def test_retries_never_take_it_past_what_it_announced(server, answers, doctor, retries):
    pages = [{"data": [{"id": str(number)}], "has_more": True} for number in range(50)]
    answers["list"] = [Raw(json.dumps(page).encode()) for page in pages]
    for kind in ("tool", "cache", "anchor"):
        answers[kind] = Status(529, retry_after=0.01)
    done = doctor("--max-retries", retries, "--skip", "prefill", code=6 if retries == "0" else 1)
    assert done.most == 11 + int(retries)
    assert done.report["requests"] == len(server.requests)
    assert list(map(kind_of, server.requests)).count("list") == 1 + int(retries)
    assert {done.status[name] for name in ("tool", "cache", "text")} == {"failed"}


def test_the_json_holds_nothing_private_whatever_the_server_echoes(server, answers, doctor, home):
    private = [KEY, "127.0.0.1", str(home), "tenant-secret", "upstream.internal", "hunter2"]
    echo = " ".join(private)
    answers["text"] = [Reply(echo, model=echo), Reply(f"{echo} {LONG}")]
    answers["anchor"] = Status(403, echo, error_code=echo, headers={"request-id": KEY})
    answers["list"] = listing(id=echo, lifecycle=echo, retires_at=echo)
    answers["tool"] = Reply(ToolCall(echo, {echo: echo}), stop_reason=echo)
    answers["cache"] = Status(400, echo)
    done = doctor(
        *("-m", f"{home}/models/small.gguf"),
        code=3,
        ANTHROPIC_BASE_URL=server.url.replace("//", "//me:hunter2@"),
        ANTHROPIC_CUSTOM_HEADERS="x-tenant: tenant-secret",
    )
    assert (done.report["model"], done.status["text"]) == ("small.gguf", "failed")
    assert [word for word in private if word in done.stdout] == []
    assert "upstream.internal" in done.stderr and KEY not in done.stderr


@slow
@pytest.mark.parametrize("server", [PlatformServer], indirect=True)
def test_on_bedrock(server, doctor):
    aws = {"AWS_REGION": "r", "AWS_ACCESS_KEY_ID": "KEY", "AWS_SECRET_ACCESS_KEY": "secret"}
    done = doctor("--platform", "bedrock", "-m", ARN, ANTHROPIC_BEDROCK_BASE_URL=server.url, **aws)
    assert [done.status[name] for name in ("retirement", "text", "call")] == ["unknown", "ok", "ok"]
    assert "123456789012" not in done.stdout


@slow
def test_ctrl_c_reports_what_was_found(server, answers, start):
    answers["tool"] = (Stall(), CALL)
    process = start("doctor", "--yes")
    eventually(lambda: len(server.requests) == 3)
    process.send_signal(signal.SIGINT)
    table = process.communicate(timeout=PATIENCE)[0].decode()
    assert (process.returncode, len(server.requests)) == (-signal.SIGINT, 3)
    assert re.search(r"^retirement +ok", table, re.MULTILINE) and "Recommended" not in table


@slow
@pytest.mark.skipif(
    "RILLET_OLLAMA_URL" not in os.environ,
    reason="no Ollama server: run the tests under .ci/with-ollama",
)
def test_a_real_ollama_server(start):
    """So small a model takes minutes to read the long prompt, and its words vary."""
    url, model = os.environ["RILLET_OLLAMA_URL"], os.environ["RILLET_OLLAMA_MODEL"]
    short = ["--trials", "1", "--max-tokens", "48", "--skip", "cache"]
    process = start("doctor", "--yes", "--json", "--base-url", url, "-m", model, *short)
    said, notes = (output.decode() for output in process.communicate())
    assert process.returncode == 0, notes
    report = json.loads(said)
    status = {name: check["status"] for name, check in report["checks"].items()}
    assert [status[name] for name in ("model", "protocol", "retirement")] == ["ok"] * 3
    assert status["stream"] != "warning" and status["tool"] == "warning"
    tally = report["cuts"]["text"]
    assert sum(tally.values()) == 1 and ("recovery" in report["recommended"]) == tally["missed"]
    assert report["requests"] <= 12 and "127.0.0.1" not in said


@slow
@pytest.mark.parametrize("size", [10_000, 40])
def test_a_cut_after_the_last_word_is_not_the_models_miss(answers, doctor, size):
    answers["text"] = Reply(LONG if size > 40 else f"{LONG[:61]}.", delta_size=size)
    done = doctor("--skip", "call")
    assert (done.status["text"], done.report["cuts"]["text"]["missed"]) == ("unknown", 0)
    assert "recovery" not in done.report["recommended"]


@slow
@pytest.mark.parametrize("opening", ["```python\n", "| a | b |\n", "长江", "\n\n", "> "])
def test_a_fresh_answer_is_no_continuation_of_a_prefill(answers, doctor, opening):
    answers["anchor"], answers["prefill"] = STARTS_OVER, Reply(f"{opening}Something else")
    assert doctor("--skip", "call").report["recommended"] == {"recovery": "restart"}


@slow
def test_a_model_that_writes_nothing_does_not_pass(answers, doctor):
    answers["text"] = Reply(stop_reason="max_tokens")
    done = doctor("--trials", "0")
    assert done.status["model"] == "warning" and "--max-tokens" in done.summary["model"]


@slow
def test_a_refusal_in_a_later_trial_keeps_the_recommendation(answers, doctor):
    answers["anchor"], answers["text"] = STARTS_OVER, [PACED, PACED, Status(400), PACED]
    assert doctor("--skip", "call").report["recommended"] == {"recovery": "prefill"}


@slow
def test_credit_that_runs_out_is_a_failure(answers, doctor):
    answers["tool"] = Status(400, "Your credit balance is too low")
    assert doctor("--trials", "0", code=1).status["tool"] == "failed"


@slow
def test_credit_that_runs_out_after_a_cut_is_not_blamed_on_the_model(answers, doctor):
    answers["anchor"] = Status(400, "Your credit balance is too low")
    done = doctor(code=1)
    assert done.status["text"] == "failed" and not done.report["recommended"]
