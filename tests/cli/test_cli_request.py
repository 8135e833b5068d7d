"""The options that shape the request, `--dry-run`, help and completion."""

import json

import pytest

from rillet.testing import Reply

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}


@pytest.fixture
def dry_run(server, run):
    def dry_run(*arguments):
        done = run(*arguments, "--dry-run")
        assert (done.returncode, done.stderr, server.requests) == (0, "", [])
        return json.loads(done.stdout)

    return dry_run


def test_dry_run_prints_what_would_be_sent_and_writes_nothing(server, run, dry_run, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    arguments = ["hi", "--thinking", "--schema", "s.json", "-o", "output_config.effort", "low"]
    arguments += ["--read", ".", "--conversation", "c.json", "--record", "r.sse"]
    printed = dry_run(*arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["s.json"]
    assert printed["thinking"] == {"type": "adaptive", "display": "summarized"}
    schema = {"type": "json_schema", "schema": SCHEMA}
    assert printed["output_config"] == {"effort": "low", "format": schema}
    server.add(Reply('{"n": 1}'))
    assert run(*arguments).stdout == '{"n": 1}\n'
    assert server.requests[0].body == printed | {"cache_control": {"type": "ephemeral"}}


def test_a_value_is_json_if_it_parses_and_otherwise_text(dry_run):
    given = {"a": "-3", "b": '["END"]', "c": "auto", "d": "NaN", "e": '"7"', "f": "null"}
    given |= {"g": "chat", "max_tokens": "5", "stream": "false"}
    body = dry_run(*(word for pair in given.items() for word in ("-o", *pair)), "hi")
    assert [body[name] for name in "abcdefg"] == [-3, ["END"], "auto", "NaN", "7", None, "chat"]
    assert body["max_tokens"] == 5 and "stream" not in body


@pytest.mark.slow
def test_an_older_model_gets_a_thinking_budget(dry_run):
    body = dry_run("hi", "--thinking", "-m", "claude-haiku-4-5")
    assert body["thinking"] == {"type": "enabled", "budget_tokens": 4096}


def test_a_request_file_sets_fields_of_a_conversation(server, run, tmp_path):
    example = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "one"}]
    (tmp_path / "r.json").write_text(json.dumps({"top_k": 3, "top_p": 1, "messages": example}))
    server.add(Reply("two"), Reply("three"))
    run("2", "--request", "r.json", "--conversation", "c.json")
    run("3", "--request", "r.json", "--conversation", "c.json", "-o", "top_p", "")
    body = server.requests[-1].body
    assert (body["top_k"], "top_p" in body, len(body["messages"])) == (3, False, 5)


@pytest.mark.slow
def test_json_for_a_schema_is_not_rendered_as_markdown(server, on_terminal, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    server.add(Reply('{"n": "*a*"}'))
    terminal = on_terminal("hi", "--schema", "s.json")
    assert (terminal.finish(), terminal.lines) == (0, ['{"n": "*a*"}'])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("-o", "messages", "text"), '"messages" must be a list'),
        (("-o", "", "1"), "name of a field"),
        (("-o", "top_k"), "requires 2 arguments"),
        (("-o", "stream", "false", "--events"), "cannot be used together"),
        (("-c", "--conversation", "c.json"), "cannot be used together"),
        (("--record", "-", "--json"), "cannot be used together"),
        (("--conversation", "-"), "needs a file"),
        (("--schema", "missing"), "cannot be read"),
    ],
)
def test_a_wrong_option_sends_nothing(server, run, arguments, cause):
    done = run("hi", *arguments)
    assert (done.returncode, done.stdout, server.requests) == (2, "", [])
    assert cause in done.stderr


def test_help_is_a_command_unless_a_prompt_follows(server, run):
    assert run("help").stdout.startswith("Usage: rillet [OPTIONS]")
    assert run("help", "chat").stdout.startswith("Usage: rillet chat")
    server.add(Reply("ok"))
    assert run("help", "me").stdout == "ok\n" and len(server.requests) == 1


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("rillet ch", "plain,chat"),
        ("rillet replay --ev", "plain,--events"),
        pytest.param("rillet chat --recovery pre", "plain,prefill", marks=pytest.mark.slow),
        pytest.param("rillet -a no", "file,no", marks=pytest.mark.slow),
    ],
)
def test_completion(run, line, offered):
    position = str(len(line.split()) - 1)
    done = run(_RILLET_COMPLETE="bash_complete", COMP_WORDS=line, COMP_CWORD=position)
    assert done.stdout == offered + "\n"
