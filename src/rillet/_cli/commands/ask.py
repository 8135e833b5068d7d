"""`rillet PROMPT`: one question, one answer."""

from typing import Any

import click

import rillet

from ..conversation import Conversation
from ..errors import CommandError
from ..input.attachments import media_block
from ..input.conversation_file import with_question
from ..input.files import STDIN, argument_text, decode, name_of, read_piped
from ..options import (
    Options,
    display_options,
    endpoint_options,
    flag,
    json_options,
    request_options,
)

_EPILOG = """\b
Other commands, each with its own --help:
  rillet chat         Talk, turn by turn.
  rillet demo         See it work, with no key and no network.
  rillet replay FILE  Play a recorded stream.
  rillet models       List the endpoint's models.

\b
The key comes from ANTHROPIC_API_KEY. ExitCode codes: 1 failed, 2 usage,
3 authentication, 4 rate limit, 5 network, 6 server, 130 Ctrl-C."""


@click.command(epilog=_EPILOG)
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@request_options
@flag("-n", "--no-stdin", help="Do not read standard input.")
@json_options
@display_options
@endpoint_options
@click.version_option(rillet.__version__, message="rillet %(version)s")
def ask(words: tuple[str, ...], **given: Any) -> None:
    """Ask Claude, and print the answer as it is written. Piped input comes before PROMPT."""
    options = Options(**given)
    with Conversation(options) as conversation:
        blocks, text = conversation.attachments, argument_text(" ".join(words), "The prompt")
        piped = b"" if options.no_stdin else read_piped()
        if media := media_block(piped):
            blocks = [*blocks, media]
        elif (before := decode(piped, name_of(STDIN))).strip():
            text = before.rstrip("\n") + f"\n\n{text}" if text.strip() else before

        messages = conversation.history
        if blocks or text.strip():
            messages = with_question(messages, blocks, text)
        elif not messages or (options.conversation and messages[-1]["role"] == "assistant"):
            raise CommandError(
                'There is no prompt; try rillet "Hello", rillet demo or rillet --help.'
            )
        conversation.answer(messages)
