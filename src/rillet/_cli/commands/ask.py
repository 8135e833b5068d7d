"""`rillet PROMPT`: one question, one answer."""

from typing import Any

import click

import rillet

from ..._json import Json
from ..answering import Answerer
from ..conversation import Conversation
from ..display import Display
from ..errors import CommandError
from ..inputs import STDIN, decode, media_block, name_of, prompt_text, read_piped
from ..options import (
    Options,
    display_options,
    endpoint_options,
    flag,
    json_options,
    request_options,
)
from ..reporter import error_event

_EPILOG = """\b
Other commands, each with its own --help:
  rillet chat         Have a conversation.
  rillet history      List, show, search and delete conversations.
  rillet demo         See it work, with no key and no network.
  rillet doctor       Check your server and model.
  rillet replay FILE  Play a recorded stream.
  rillet models       List the server's models.
  rillet serve        Run a proxy that gives any client recovery.

\b
The key comes from ANTHROPIC_API_KEY. Exit codes: 1 failed, 2 usage,
3 authentication, 4 rate limit, 5 network, 6 server, 130 Ctrl-C."""


def _command_names(context: click.Context, _: click.Parameter, begun: str) -> list[str]:
    """For shell completion. `main.py` passes the names as the context's object."""
    names = () if context.params.get("words") else context.obj
    return [name for name in names if name.startswith(begun)]


@click.command(epilog=_EPILOG)
@click.argument("words", metavar="[PROMPT]", nargs=-1, shell_complete=_command_names)
@request_options
@flag("-n", "--no-stdin", help="Do not read standard input.")
@flag("--dry-run", help="Print the request as JSON, and send nothing.")
@json_options
@display_options
@endpoint_options
@click.version_option(rillet.__version__, message="rillet %(version)s")
def ask(words: tuple[str, ...], **given: Any) -> None:
    """Ask Claude, and print the answer as it is written. Piped input comes before PROMPT."""
    options = Options(**given)
    with error_event(options):
        conversation = Conversation(options)
        messages = _messages(conversation, options, prompt_text(words, options.attach))
        if options.dry_run:
            stream = {"stream": True} if options.streams else {}
            Display().json(conversation.request(messages) | stream, spread=True)
            return
        with Answerer(options, conversation) as answerer:
            answerer.answer(messages)


def _messages(conversation: Conversation, options: Options, text: str) -> list[Json]:
    piped = b"" if options.no_stdin else read_piped()
    if media := media_block(piped):
        conversation.attachments.append(media)
    elif (before := decode(piped, name_of(STDIN), may_be_cut=True)).strip():
        text = before.rstrip("\n") + f"\n\n{text}" if text.strip() else before
    if conversation.attachments or text.strip():
        return conversation.with_question(text)

    messages = conversation.history
    is_saved = options.conversation or options.continue_last or options.resume
    if not messages or (is_saved and messages[-1]["role"] == "assistant"):
        raise CommandError('There is no prompt. Try rillet "Hello", rillet demo or rillet --help.')
    return messages
