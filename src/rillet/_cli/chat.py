"""`rillet chat`: question after question, over one history."""

import sys
from typing import Any

import click

import rillet

from .controls import one_line
from .conversation import with_question
from .dialogue import Dialogue, Watcher
from .display import say, write_stderr
from .failure import Exit, Failure, exit_code, sentence
from .files import STDIN, read_lines
from .options import Options, display_options, endpoint_options, request_options
from .signals import interrupt_once

_FAREWELLS = ("exit", "quit", "/exit", "/quit")


@click.command()
@request_options
@display_options
@endpoint_options
def chat(**given: Any) -> None:
    """Talk with Claude, turn by turn.

    Enter sends, Alt-Enter starts a new line, and Ctrl-D leaves. During an answer, Space pauses
    and resumes, and Ctrl-C stops it and keeps what arrived. From a pipe, each line is a question.
    """
    options = Options(**given)
    if STDIN in (options.request, *options.attach):
        raise Failure("A chat reads its questions from standard input, so - cannot be a file.")
    with Dialogue(options) as dialogue:
        if sys.stdin.isatty():
            _talk(dialogue)
        else:
            _answer_lines(dialogue)


def _answer_lines(dialogue: Dialogue) -> None:
    """The first failure ends it, since later questions may build on the missing answer."""
    asked = False
    for question in filter(str.strip, read_lines()):
        if asked:
            print(flush=True)
        dialogue.answer(with_question(dialogue.history, dialogue.attachments, question))
        asked = True
    if not asked:
        raise Failure("There is no question on standard input.")


def _talk(dialogue: Dialogue) -> None:
    from .terminal.editor import Editor

    editor = Editor(dialogue.history)
    earlier = f", {len(dialogue.history)} earlier messages" if dialogue.history else ""
    write_stderr(f"{one_line(dialogue.body['model'])}{earlier}\n")
    write_stderr("Space pauses an answer, Ctrl-C stops it, Ctrl-D leaves.\n")
    while (question := editor.ask()) is not None and question.strip() not in _FAREWELLS:
        _answer(dialogue, question, editor.watch)


def _answer(dialogue: Dialogue, question: str, watch: Watcher) -> None:
    before = len(dialogue.history)
    interrupt_once()
    try:
        dialogue.answer(with_question(dialogue.history, dialogue.attachments, question), watch)
    except KeyboardInterrupt:
        say("Stopped.")
    except (rillet.Error, Failure) as error:
        if exit_code(error) == Exit.AUTHENTICATION:  # no later question would fare better
            raise
        say(sentence(error))
    if len(dialogue.history) == before:
        say("That question is not part of the conversation; Up brings it back.")
