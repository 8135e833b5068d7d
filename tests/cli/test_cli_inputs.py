"""Prompts, attachments, request files and conversations, as people save them."""

import base64
import json
from codecs import BOM_UTF8

import pytest
from cli_harness import PATIENCE, Stepped

from rillet.testing import Cut, Reply, Status, ToolCall

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
PDF = b"%PDF-1.7\r\n\xff\xfe"
QUESTION = {"role": "user", "content": "café?"}


def from_windows(text):
    return BOM_UTF8 + text.replace("\n", "\r\n").encode()


def said(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def sent(server):
    return server.requests[-1].body["messages"][-1]["content"]


def media(kind, media_type, data):
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": kind, "source": source}


@pytest.mark.slow
@pytest.mark.parametrize(
    "piped", ["一\ntwo\n".encode(), from_windows("一\ntwo\n"), "一\r\ntwo\r\n".encode("utf-16")]
)
def test_piped_input_comes_before_the_prompt(server, run, piped):
    server.add(Reply("ok"))
    run("Why?", stdin=piped)
    assert sent(server) == "一\ntwo\n\nWhy?"


def test_files_from_powershell_are_read(server, run, tmp_path):
    server.add(Reply("A"), Reply("B"))
    (tmp_path / "a.txt").write_text("é\r\n", encoding="utf-16")
    (tmp_path / "r.json").write_text('{"top_k": 3}', encoding="utf-16")
    lines = "上\r\ntwo\r\n".encode("utf-16")  # one of the bytes of 上 is that of a line feed
    done = run("chat", "-a", "a.txt", "--request", "r.json", stdin=lines)
    assert (done.stdout, done.stderr) == ("A\n\nB\n", "")
    body = server.requests[-1].body
    first, _, second = (message["content"] for message in body["messages"])
    assert [block["text"] for block in first] == ['<file name="a.txt">\né\n</file>', "上"]
    assert (second, body["top_k"]) == ("two", 3)


@pytest.mark.parametrize("command", [(), ("chat",)])
@pytest.mark.parametrize("text", ["一二三", pytest.param("aé", marks=pytest.mark.slow)])
def test_a_pipe_cut_inside_a_character_is_read_with_a_warning(server, run, command, text):
    server.add(Reply("ok"))
    done = run(*command, stdin=text.encode()[:-1])
    assert (done.returncode, sent(server)) == (0, text[:-1])
    assert "middle of a character" in done.stderr


def test_a_pattern_after_attach_draws_a_warning(server, run, tmp_path):
    server.add(Reply("ok"))
    for name in ("a.py", "b.py", "c.py"):
        (tmp_path / name).write_text("pass")
    done = run(shell="{} -a *.py review")
    assert done.stderr.endswith(": b.py, c.py\n") and "not attached" in done.stderr
    assert sent(server)[-1]["text"] == "b.py c.py review"


@pytest.mark.slow
def test_piped_input_can_be_left_unread(server, run):
    server.add(Reply("ok"))
    run("-n", "Why?", stdin=b"for another program")
    assert sent(server) == "Why?"


def test_attachments_are_known_by_their_content(server, run, tmp_path):
    server.add(Reply("ok"))
    (tmp_path / "A.JPG").write_bytes(PNG)
    (tmp_path / "B.PDF").write_bytes(PDF)
    (tmp_path / "C.TXT").write_bytes(from_windows("é\nb\n"))
    run("-a", "A.JPG", "-a", "B.PDF", "-a", "C.TXT", "Look", stdin=PNG)
    assert sent(server) == [
        media("image", "image/png", PNG),
        media("document", "application/pdf", PDF),
        {"type": "text", "text": '<file name="C.TXT">\né\nb\n</file>'},
        media("image", "image/png", PNG),
        {"type": "text", "text": "Look"},
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "name", "data", "cause"),
    [
        ("-a", "gone\x1b[2J", None, "gone cannot be read: no such file"),
        ("-a", "/dev/zero", None, "over the limit of 128 MiB"),
        ("-a", "f", b"", "is empty"),
        ("-a", "f", "hi".encode("utf-16-le"), "NUL bytes"),
        ("-a", "f", "a\ncafé".encode("cp1252"), "byte 0xE9 on line 2"),
        ("-a", "f.HEIC", b"ftyp", "does not hold a PNG"),
        ("--request", "f", b'{\r\n"a": 1\r\n"b": 2}', "expecting ',' delimiter at line 3"),
        ("--request", "f", b'{\n// why\n"a": 1}', "a comment at line 2"),
        ("--request", "f", b'{"max_tokens": NaN}', "NaN is not a JSON value"),
        ("--request", "f", b"[]", "must be a JSON object"),
        ("--conversation", "f", b'{"messages": [', "not valid JSON"),
        ("--conversation", "f", b'{"name": "some other file"}', 'no "messages"'),
        ("--conversation", "nowhere/f", None, "cannot be written"),
        ("--read", "f", b"text", "needs a directory"),
    ],
)
def test_a_bad_file_is_one_sentence_and_is_left_alone(
    server, run, tmp_path, option, name, data, cause
):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    done = run("hi", option, name)
    assert (done.returncode, server.requests) == (2, [])
    assert cause in done.stderr and done.stderr.removesuffix("\n").isprintable()
    assert data is None or (tmp_path / name).read_bytes() == data


@pytest.mark.slow
def test_a_request_file_is_sent_whole(server, run, tmp_path):
    server.add(Reply("ok"))
    body = {"model": "m", "max_tokens": 9, "messages": [QUESTION], "timeout": 1, "stream": False}
    (tmp_path / "R.JSON").write_bytes(from_windows(json.dumps(body, indent=1, ensure_ascii=False)))
    assert run("--request", "R.JSON", "--max-tokens", "5").stdout == "ok\n"
    assert server.requests[0].body == body | {"max_tokens": 5, "stream": True}


@pytest.mark.slow
def test_a_conversation_goes_on_and_is_a_request_body(server, run, tmp_path):
    server.add(Reply("Oui."), Reply("Non."), Reply("Bon."))
    run("café?", "--conversation", "c.json", "-m", "mine", "-s", "In French.")
    run("thé?", "--conversation", "c.json")
    saved = json.loads((tmp_path / "c.json").read_bytes())
    assert saved == {
        "model": "mine",
        "max_tokens": 8192,
        "system": "In French.",
        "messages": [QUESTION, said("Oui."), {"role": "user", "content": "thé?"}, said("Non.")],
    }
    assert run("more", "--request", "c.json").stdout == "Bon.\n"
    assert server.requests[-1].body["messages"][:-1] == saved["messages"]
    assert [path.name for path in tmp_path.iterdir()] == ["c.json"]


@pytest.mark.slow
def test_a_conversation_keeps_a_partial_answer_but_no_unanswered_question(server, run, tmp_path):
    server.add(Status(400), Cut(after="Ou"), Reply("Oui.", delta_size=1))
    run("lost", "--conversation", "c.json")
    assert run("café?", "--conversation", "c.json", "--recovery", "off").returncode == 5
    assert json.loads((tmp_path / "c.json").read_bytes())["messages"] == [QUESTION, said("Ou")]


@pytest.mark.slow
def test_a_conversation_goes_on_past_a_call_that_nobody_ran(server, run):
    server.add(Reply(ToolCall("look")), Reply("ok"))
    run("one", "--conversation", "c.json")
    assert run("two", "--conversation", "c.json").stdout == "ok\n"
    assert [block["type"] for block in sent(server)] == ["tool_result", "text"]


def test_a_conversation_that_changes_meanwhile_is_not_overwritten(server, start, tmp_path):
    answer = Stepped(server, "Oui.")
    process = start("café?", "--conversation", "c.json")
    process.stdout.read(4)
    (tmp_path / "c.json").write_text("an edit")
    answer.step()
    assert process.wait(PATIENCE) == 1
    [ours] = tmp_path.glob("c.*.json")
    assert ours.name in process.stderr.read().decode()
    assert json.loads(ours.read_bytes())["messages"] == [QUESTION, said("Oui.")]
    assert (tmp_path / "c.json").read_text() == "an edit"


@pytest.mark.slow
def test_a_recording_cannot_replace_an_input(run, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert run("hi", "-a", "notes", "--record", "./notes").returncode == 2
    assert (tmp_path / "notes").read_text() == "mine"
