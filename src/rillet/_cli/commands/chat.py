"""`rillet chat`: question after question, over one history."""

import sys
from typing import Any

import click

import rillet

from ..conversation import Conversation, Watcher
from ..errors import CommandError, ExitCode, exit_code, sentence
from ..input.conversation_file import with_question
from ..input.files import STDIN, read_lines
from ..options import Options, display_options, endpoint_options, request_options
from ..output.display import say, write_stderr
from ..output.sanitize import one_line
from ..signals import interrupt_once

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
        raise CommandError("A chat reads its questions from standard input, so - cannot be a file.")
    with Conversation(options) as conversation:
        if sys.stdin.isatty():
            _talk(conversation)
        else:
            _answer_lines(conversation)


def _answer_lines(conversation: Conversation) -> None:
    """The first failure ends it, since later questions may build on the missing answer."""
    asked = False
    for question in filter(str.strip, read_lines()):
        if asked:
            print(flush=True)
        conversation.answer(with_question(conversation.history, conversation.attachments, question))
        asked = True
    if not asked:
        raise CommandError("There is no question on standard input.")


def _talk(conversation: Conversation) -> None:
    from ..input.editor import Editor

    editor = Editor(conversation.history)
    earlier = f", {len(conversation.history)} earlier messages" if conversation.history else ""
    write_stderr(f"{one_line(conversation.body['model'])}{earlier}\n")
    write_stderr("Space pauses an answer, Ctrl-C stops it, Ctrl-D leaves.\n")
    while (question := editor.ask()) is not None and question.strip() not in _FAREWELLS:
        _answer(conversation, question, editor.watch)


def _answer(conversation: Conversation, question: str, watch: Watcher) -> None:
    before = len(conversation.history)
    interrupt_once()
    try:
        conversation.answer(
            with_question(conversation.history, conversation.attachments, question), watch
        )
    except KeyboardInterrupt:
        say("Stopped.")
    except (rillet.Error, CommandError) as error:
        if exit_code(error) == ExitCode.AUTHENTICATION:  # no later question would fare better
            raise
        say(sentence(error))
    if len(conversation.history) == before:
        say("That question is not part of the conversation; Up brings it back.")
