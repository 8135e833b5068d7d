"""Reading what the user hands over: files, standard input and arguments."""

import io
import json
import select
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NoReturn

from ..errors import CommandError
from ..output.display import say

STDIN = "-"
# The API takes no larger request, and it keeps a device such as /dev/zero from filling memory.
MAX_INPUT_BYTES = 128 << 20
_QUIET_STDIN_SECONDS = 2.0


def name_of(path: str) -> str:
    return "Standard input" if path == STDIN else path


def read_bytes(path: str) -> bytes:
    try:
        if path == STDIN:
            return _read_limited(sys.stdin.buffer, path)
        with open(path, "rb") as file:
            return _read_limited(file, path)
    except OSError as error:
        raise CommandError(f"{name_of(path)} cannot be read: {reason(error)}.") from None


def _read_limited(file: BinaryIO, path: str) -> bytes:
    data = bytearray()
    while chunk := file.read(1 << 20):
        data += chunk
        if len(data) > MAX_INPUT_BYTES:
            raise CommandError(f"{name_of(path)} is over the limit of {MAX_INPUT_BYTES >> 20} MiB.")
    return bytes(data)


def read_piped() -> bytes:
    """All of standard input, unless it is a terminal.

    A slow producer looks just like a pipe that nobody will ever write to. Going on without it
    would answer, and bill, the wrong question, so this waits and says what for.
    """
    if sys.stdin.isatty():
        return b""
    with suppress(OSError):  # Windows cannot select on a pipe
        if not select.select([sys.stdin], [], [], _QUIET_STDIN_SECONDS)[0]:
            say("Waiting for standard input; pass -n if there is none.")
    return read_bytes(STDIN)


def read_lines() -> Iterator[str]:
    """Each line of standard input, as soon as it is there."""
    for number, line in enumerate(iter(lambda: sys.stdin.buffer.readline(MAX_INPUT_BYTES), b""), 1):
        name = f"Line {number} of standard input"
        if len(line) == MAX_INPUT_BYTES:
            raise CommandError(f"{name} is over the limit of {MAX_INPUT_BYTES >> 20} MiB.")
        yield from decode(line, name).split("\n")


def reason(error: OSError) -> str:
    return (error.strerror or str(error)).lower()


def refuse_utf16(data: bytes, name: str) -> None:
    if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise CommandError(f"{name} is UTF-16; save it as UTF-8.")


def decode(data: bytes, name: str) -> str:
    """Without a byte order mark, and with line feeds for line ends."""
    refuse_utf16(data, name)
    if b"\0" in data:
        raise CommandError(
            f"{name} is not UTF-8 text: it has NUL bytes, as binary and UTF-16 files do."
        )
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        byte = error.object[error.start]
        raise CommandError(
            f"{name} is not UTF-8 text (byte 0x{byte:02X} on line {line}); save it as UTF-8."
        ) from None


def argument_text(value: str, name: str) -> str:
    """Python smuggles the bytes that the locale cannot decode into an argument as surrogates."""
    return decode(value.encode(errors="surrogateescape"), name)


def parse_json(data: bytes, name: str) -> Any:
    def refuse_constant(word: str) -> NoReturn:
        raise ValueError(f"{word} is not a JSON value")

    text = decode(data, name)
    if not text.strip():
        raise CommandError(f"{name} is empty.")
    try:
        return json.loads(text, parse_constant=refuse_constant)
    except json.JSONDecodeError as error:
        cause = f"{_json_slip(error)} at line {error.lineno}, column {error.colno}"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = str(error)
    raise CommandError(f"{name} is not valid JSON: {cause}.")


def _json_slip(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if rest.startswith(("//", "/*", "#")):
        return "a comment"
    if rest.startswith("```"):
        return "a Markdown fence"
    if before.endswith(",") and rest.startswith(("]", "}")):
        return "a comma before the bracket"
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at")
