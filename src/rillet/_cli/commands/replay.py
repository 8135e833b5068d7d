"""`rillet replay`: a recorded stream, through the real core."""

from typing import Any

import click

import rillet

from ..errors import CommandError, ExitCode, cause, exit_code
from ..input.files import as_utf8, name_of, read_bytes
from ..options import PATH, Options, display_options, json_options
from ..output.choose import open_display
from ..output.display import say
from ..output.error_event import error_event
from ..output.reporter import Reporter


@click.command()
@click.argument("file", type=PATH)
@json_options
@display_options
def replay(file: str, **given: Any) -> ExitCode:
    """Play a stream that --record or curl saved, and list each notice.

    A notice says how the server broke the protocol. It needs no key. FILE may be - for
    standard input.
    """
    import rillet.testing

    options, code = Options(**given), ExitCode.OK
    for stream in rillet.testing.replay(_read_recording(file)):
        try:
            _play(stream, options)
        except rillet.Error as error:  # a chat goes on after a failed call, and so may its record
            say(cause(error))
            code = exit_code(error)
    return code


def _read_recording(path: str) -> bytes:
    # Not decoded here: a stream that was cut may well end inside a character.
    data, name = as_utf8(read_bytes(path)), name_of(path)
    is_from_bedrock = b":message-type" in data[:256]
    if b"\0" in data[:64] and not is_from_bedrock:
        raise CommandError(f"{name} is binary or compressed, and a recording is text.")
    if not data.strip():
        raise CommandError(f"{name} is empty.")
    return data


def _play(stream: rillet.Stream, options: Options) -> None:
    with error_event(options.output), open_display(options.markdown) as display:
        reporter = Reporter(display, options.output, counts_fragments=True)
        with reporter.usage_at_end(options.usage):
            reporter.follow(stream)
