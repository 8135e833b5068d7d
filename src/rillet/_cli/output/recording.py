"""Where `--record` writes: a file, or stdout."""

import codecs
import sys
from collections.abc import Callable
from contextlib import suppress

import click

from ..errors import CommandError, ExitCode, reason
from .display import say
from .sanitize import ControlFilter


class RecordingFile:
    """The answer is worth more than its recording, so a failed write is only a warning."""

    def __init__(self, path: str) -> None:
        self.warn: Callable[[str], None] = say
        self._path = path
        self._has_failed = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._controls = ControlFilter()
        try:
            self._file = None if path == "-" else open(path, "wb")  # noqa: SIM115
        except OSError as error:
            raise CommandError(f"{path} cannot be written: {reason(error)}.") from None

    def write(self, data: bytes) -> None:
        if self._file is None:
            self._print(data)
        elif not self._has_failed:
            try:
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                self._has_failed = True
                self.warn(f"The recording in {self._path} is incomplete: {reason(error)}.")

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # `write` has reported it
                self._file.close()

    def _print(self, data: bytes) -> None:
        """On stdout the recording takes the answer's place, so a failure does end the command."""
        try:
            if sys.stdout.isatty():
                sys.stdout.write(self._controls.feed(self._decoder.decode(data)))
            else:
                sys.stdout.buffer.write(data)
            sys.stdout.flush()
        except BrokenPipeError:
            raise click.exceptions.Exit(ExitCode.PIPE_CLOSED) from None
        except OSError as error:
            sentence = f"The output cannot be written: {reason(error)}."
            raise CommandError(sentence, ExitCode.FAILED) from None
