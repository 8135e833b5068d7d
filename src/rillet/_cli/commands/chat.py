"""`rillet chat`: question after question, over one history."""

import os
import re
import shlex
import sys
from contextlib import suppress
from itertools import chain
from typing import Any

import click

import rillet

from ..._json import Json
from ..answering import Answerer
from ..conversation import Conversation, is_question, last_question, question_text, texts_of
from ..display import one_line, say, strip_controls, write_stderr
from ..errors import CommandError, ExitCode, exit_code, sentence
from ..inputs import STDIN, attachment, prompt_text, read_lines
from ..options import Options, display_options, endpoint_options, request_options
from ..reporter import open_display, usage_line
from ..signals import interrupt_once

_FAREWELLS = ("exit", "quit", "/exit", "/quit")
_COMMAND = re.compile(r"/([a-z]+)(?: +(.*?))? *")
_HELP = """\
/model [NAME]  Show the model, or change it.
/attach FILE   Send FILE with the next question.
/retry         Ask the last question again, for a new answer.
/undo          Remove the last question and its answer.
/clear         Start a new conversation.
/save FILE     Save the conversation to FILE, now and after each answer.
/usage         Show the tokens that this chat has used, and their cost.
/exit          Leave. So does Ctrl-D.

Enter sends, Alt-Enter starts a new line, and Ctrl-X Ctrl-E opens your editor.
During an answer, Space pauses and resumes it, and Ctrl-C stops it.
"""


@click.command(epilog="\b\n" + _HELP.replace("\n\n", "\n\n\b\n"))
@click.argument("words", metavar="[QUESTION]", nargs=-1)
@request_options
@display_options
@endpoint_options
def chat(words: tuple[str, ...], **given: Any) -> None:
    """Have a conversation with Claude, starting with QUESTION if there is one.

    If standard input is a pipe or a file, each of its lines is a question.
    """
    options = Options(**given)
    if STDIN in (options.request, options.schema, *options.attach):
        raise CommandError("A chat reads its questions from standard input, so - cannot be a file.")
    conversation, first = Conversation(options), prompt_text(words, options.attach)
    with Answerer(options, conversation, caches=True) as answerer:
        answerer.check_credentials()
        if sys.stdin.isatty():
            _Chat(conversation, answerer).run(first, options.markdown)
        else:
            _answer_lines(conversation, answerer, first)


def _answer_lines(conversation: Conversation, answerer: Answerer, first: str) -> None:
    """The first failure ends it, since later questions may build on the missing answer."""
    asked = False
    for question in filter(str.strip, chain([first], read_lines())):
        if asked:
            print(flush=True)
        answerer.answer(conversation.with_question(question))
        asked = True
    if not asked:
        raise CommandError("There is no question on standard input.")


class _Chat:
    def __init__(self, conversation: Conversation, answerer: Answerer) -> None:
        from ..editor import Editor

        self._conversation = conversation
        self._answerer = answerer
        self._editor = Editor(map(question_text, filter(is_question, conversation.history)))
        self._unanswered: str | None = None
        """The last question, if it got no answer and so is not in the history."""

    def run(self, first: str, markdown: bool) -> None:
        history = self._conversation.history
        earlier = f", {len(history)} earlier messages" if history else ""
        write_stderr(f"{one_line(self._conversation.body['model'])}{earlier}\n")
        write_stderr("/help lists the commands and keys. Ctrl-D leaves.\n")
        _show_last_exchange(history, markdown)
        line = self._editor.ask(first if first.strip() else "")
        while line is not None and line.strip() not in _FAREWELLS:
            self._take(line)
            line = self._editor.ask()

    def _take(self, line: str) -> None:
        interrupt_once()
        try:
            if command := _COMMAND.fullmatch(line):
                self._run_command(command[1], command[2] or "")
            else:
                self._ask(line)
        except KeyboardInterrupt:
            say("Stopped.")
        except (rillet.Error, CommandError) as error:
            if exit_code(error) == ExitCode.AUTHENTICATION:  # no later question would fare better
                raise
            say(sentence(error))
        if self._unanswered == line:
            say("That question was not kept. Up brings it back, or use /retry.")

    def _run_command(self, name: str, argument: str) -> None:
        conversation = self._conversation
        match name, argument:
            case "model", _:
                conversation.change_model(argument or conversation.body["model"])
                say(f"The model is {conversation.body['model']}.")
            case "attach", _:
                path = _path(argument, "/attach")
                conversation.attachments.append(attachment(path))
                say(f"{path} will be sent with the next question.")
            case "save", _:
                file = conversation.file
                path = file.name if file and not argument else _path(argument, "/save")
                conversation.save_as(path)
                say(f"Saved to {path}. Later answers are saved there too.")
            case "help", "":
                write_stderr(_HELP)
            case "usage", "":
                attempts = self._answerer.attempts
                say(usage_line(attempts) if attempts else "This chat has sent no request yet.")
            case "retry", "":
                self._retry()
            case "undo", "":
                self._undo()
            case "clear", "":
                self._clear()
            case _:
                typed = f"/{name} {argument}".strip()
                advice = "See /help, or put a space first to send it as a question."
                say(f"{one_line(typed, 50)} is not a command. {advice}")

    def _ask(self, question: str) -> None:
        messages = self._conversation.with_question(question)
        try:
            self._answerer.answer(messages, self._editor.pause_key)
        finally:
            is_kept = len(self._conversation.history) >= len(messages)
            self._unanswered = None if is_kept else question

    def _retry(self) -> None:
        """The old answer stays unless a whole new one arrives."""
        if self._unanswered:
            self._ask(self._unanswered)
            return
        waiting, history = self._conversation.attachments, self._conversation.history
        try:
            self._answerer.answer(history[: _last_question(history) + 1], self._editor.pause_key)
        finally:
            self._conversation.attachments = waiting

    def _undo(self) -> None:
        if question := self._unanswered:
            self._unanswered = None
            say(f'Removed "{one_line(question, 50)}", which had no answer.')
            return
        history = self._conversation.history
        at = _last_question(history)
        self._conversation.replace_history(history[:at])
        say(f'Removed "{one_line(question_text(history[at]), 50)}" and its answer.')

    def _clear(self) -> None:
        file = self._conversation.file
        self._conversation.start_over()
        self._unanswered = None
        left = f" {file.name} keeps the old one, and is no longer saved to." if file else ""
        say(f"This is a new conversation.{left}")


def _last_question(history: list[Json]) -> int:
    if (at := last_question(history)) is None:
        raise CommandError("There is no question in this conversation yet.")
    return at


def _path(argument: str, command: str) -> str:
    """As typed, or in the shell's quoting, which a terminal adds to a file dropped on it."""
    if argument in ("", STDIN):
        raise CommandError(f"{command} needs the name of a file.")
    if os.name == "posix" and not os.path.exists(argument):
        with suppress(ValueError):  # several words, or a lone quote, are taken as typed
            [argument] = shlex.split(argument)
    return os.path.expanduser(argument)


def _show_last_exchange(history: list[Json], markdown: bool) -> None:
    if (at := last_question(history)) is None:
        return
    lines = question_text(history[at]).splitlines()
    shown = lines if len(lines) <= 6 else [*lines[:2], "...", *lines[-2:]]
    write_stderr("\n> " + "\n  ".join(shown) + "\n\n")
    turns = ("".join(texts_of(turn)) for turn in history[at:] if turn["role"] == "assistant")
    answer = "\n\n".join(filter(None, turns))
    if sys.stdout.isatty():
        with open_display(markdown) as display:
            display.text(answer)
    else:  # a redirected stdout gets only the new answers
        write_stderr(strip_controls(answer) + "\n")
