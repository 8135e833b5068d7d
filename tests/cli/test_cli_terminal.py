"""One answer on a pseudo-terminal."""

import re
import signal

import pytest
from cli_harness import Stepped, fickle_server

from rillet.testing import Cut, Reply, Stall, Status, Thinking, ToolCall

MARKDOWN = "# Title\n\nSome **bold** and `code`.\n\n```python\nreturn 'text'\n```\n"
SENTENCE = "The river runs past an old mill and under two stone bridges before it meets the sea."
HOSTILE = "a\x1b]0;pwned\x07b\x1b[2Jc\x9b31md\x1b]52;c;eA==\x1b\\e\x08\r\u202ef&#x202e;g"


def test_markdown_is_rendered_and_code_highlighted(server, on_terminal):
    server.add(Reply(MARKDOWN))
    terminal = on_terminal("hi", columns=21)
    assert terminal.finish() == 0
    assert terminal.lines == [
        "Title",
        "",
        "Some bold and code.",
        "",
        "── python ──────────",
        "return 'text'",
        "────────────────────",
    ]
    assert terminal.look_of("bold").bold and not terminal.look_of("Some").bold
    assert (terminal.look_of("return").fg, terminal.look_of("text").fg) == ("magenta", "green")
    assert terminal.is_as_found


def test_formulas_paths_and_code_in_a_list_are_shown_as_written(server, on_terminal):
    line = r"2*r*h, $x_1*y_1$ and C:\Users\me\.config"
    server.add(Reply(f"{line}\n- Run:\n  ```py\n  if a:\n      b\n  ```", delta_size=3))
    terminal = on_terminal("hi")
    terminal.finish()
    assert (terminal.lines[0], *terminal.lines[3:5]) == (line, "if a:", "    b")


@pytest.mark.slow
def test_no_color(server, on_terminal):
    server.add(Status(500, retry_after=0.01), Reply(MARKDOWN))
    terminal = on_terminal("hi", NO_COLOR="1")
    terminal.finish()
    assert "Some bold and `code`." in terminal.lines
    styles = b";".join(re.findall(rb"\x1b\[([\d;]*)m", terminal.raw))
    assert set(styles.split(b";")) == {b"0", b"1", b"2", b"4"}


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "env"), [(["--plain"], {}), ([], {"TERM": "dumb"})])
def test_plain_text_on_a_terminal(server, on_terminal, arguments, env):
    server.add(Reply(MARKDOWN))
    terminal = on_terminal("hi", *arguments, **env)
    terminal.finish()
    assert terminal.lines == MARKDOWN.splitlines()
    assert arguments or b"\x1b" not in terminal.raw


@pytest.mark.slow
def test_no_delta_waits_for_the_next(server, on_terminal):
    answer = Stepped(server, "Some **bo", "ld**\n```sh\nech", "o\n```\n| a | b |\n|-|-|\n| cel")
    terminal = on_terminal("hi")
    for shown in ("Some bo", "ech", "cel"):
        terminal.expect(shown)
        answer.step()
    assert terminal.finish() == 0


@pytest.mark.slow
@pytest.mark.parametrize("columns", [40, 80])
def test_an_answer_longer_than_the_screen_is_there_once(server, on_terminal, columns):
    shapes = [("", "w{} "), ("\n\n", "字字字w{}"), ("\n\n", "- w{}\n"), ("\n```py\n", "w{} = 1\n")]
    shapes += [("", "w{}; "), ("\n```\n|a|b|\n|-|-|\n", "| 字 | w{} |\n")]
    text = "".join(
        opening + "".join(item.format(f"{part}{number:03}") for number in range(120))
        for part, (opening, item) in enumerate(shapes)
    )
    server.add(Reply(text, delta_size=20, delay=0.002))
    terminal = on_terminal("hi", columns=columns, rows=8)
    terminal.finish()
    assert re.findall(r"w\d+", "".join(terminal.lines)) == re.findall(r"w\d+", text)
    assert not re.search(rb"\x1b\[(2J|H)", terminal.raw)


@pytest.mark.slow
def test_typing_and_resizing_double_nothing(server, on_terminal):
    answer = Stepped(server, "First words", " and " + SENTENCE)
    terminal = on_terminal("hi")
    terminal.expect("First words")
    terminal.type("keys\r\r")
    terminal.resize(40)
    answer.step(2)
    terminal.finish()
    assert terminal.lines == [
        "First words and The river runs past an",
        "old mill and under two stone bridges",
        "before it meets the sea.",
    ]


@pytest.mark.parametrize("flags", [(), ("--plain",), ("--json",), ("--events",)])
def test_control_sequences_never_reach_the_terminal(server, on_terminal, flags):
    text = f"{HOSTILE}\n```{HOSTILE}\n{HOSTILE}"
    reply = Reply(Thinking(HOSTILE), text, ToolCall(HOSTILE, HOSTILE), delta_size=3)
    server.add(Status(500, HOSTILE, retry_after=0.01), reply)
    terminal = on_terminal("hi", *flags)
    assert terminal.finish() == 0
    ours = r"\x1b\[([\d;]*m|K|J|\d+A|\?(7|25|2026)[hl])|\r?\n|\r"
    assert re.sub(ours, "", terminal.raw.decode()).isprintable()
    assert "abcdef" in terminal.text


@pytest.mark.slow
@pytest.mark.parametrize("shell", [None, "{} > answer.txt", "{} | cat"])
def test_a_sign_of_life_and_a_countdown_leave_no_trace(server, on_terminal, shell, tmp_path):
    server.add(Status(429, retry_after=20))
    terminal = on_terminal("hi", shell=shell)
    terminal.until(lambda: len(set(re.findall(rb"retrying in (\d+) s", terminal.raw))) > 1)
    terminal.type("\x03")
    terminal.finish()
    assert "retry 1 in" in terminal.text and "retrying" not in terminal.text
    assert terminal.is_as_found


@pytest.mark.slow
def test_a_stall_shows_a_sign_of_life_and_ctrl_c_keeps_the_text(server, on_terminal):
    server.add(Stall(after="one"), Reply("one two", delta_size=3))
    terminal = on_terminal("hi")
    terminal.until(lambda: re.match(r"one\n. waiting", terminal.text))
    terminal.type("\x03")
    assert terminal.finish() == -signal.SIGINT
    assert terminal.lines == ["one"]


@pytest.mark.slow
def test_a_mended_sentence_is_not_split_by_its_note(server, on_terminal):
    server.add(Cut(after="two stone"), Reply(SENTENCE + "\nNext."))
    terminal = on_terminal("hi", columns=200)
    terminal.finish()
    sentence, note, after = filter(None, terminal.lines)
    assert (sentence, note[:7], after) == (SENTENCE, "retry 1", "Next.")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--plain",)])
def test_a_restart_is_marked(on_terminal, flags):
    with fickle_server() as fickle:
        terminal = on_terminal("hi", "--recovery", "restart", "--base-url", fickle.url, *flags)
        assert terminal.finish() == 0
    assert re.fullmatch(r"First\n.*answer restarted.*\nSecond try", terminal.text, re.DOTALL)


@pytest.mark.slow
def test_notes_follow_stderr(server, on_terminal, tmp_path):
    server.add(Reply(Thinking("Hmm."), "**Yes.**"))
    terminal = on_terminal("hi", shell="{} 2> notes")
    terminal.finish()
    assert (terminal.lines, (tmp_path / "notes").read_text()) == (["Yes."], "thinking: Hmm.\n")


@pytest.mark.slow
def test_the_terminal_is_restored_on_termination(server, on_terminal):
    server.add(Stall(after="one"), Reply("one two", delta_size=3))
    terminal = on_terminal("hi")
    terminal.expect("one")
    assert not terminal.is_as_found
    terminal.process.terminate()
    assert terminal.finish() == 128 + signal.SIGTERM
    assert terminal.is_as_found and terminal.lines == ["one"]


@pytest.mark.slow
def test_ctrl_z_hands_the_terminal_back_and_fg_goes_on(server, on_terminal):
    answer = Stepped(server, "one", " two")
    terminal = on_terminal("hi", shell="set -m; {}; echo shell; read; fg > /dev/null")
    terminal.expect("one")
    terminal.type("\x1a")
    terminal.expect("shell")
    assert terminal.is_as_found
    terminal.type("\r")
    answer.step(2)
    assert terminal.finish() == 0
    assert terminal.lines[-1] == "one two" and "one" not in terminal.lines
