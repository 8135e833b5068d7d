"""What the user hands over, read and checked: files, standard input and arguments."""

import base64
import json
import os
import re
import select
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from io import IncrementalNewlineDecoder
from typing import Any, NoReturn

import webencodings

from .._json import Json
from .._tools.results import media_type_of
from .display import say
from .errors import CommandError, file_errors

STDIN = "-"
# The API takes no larger request, and it keeps a device such as /dev/zero from filling memory.
MAX_INPUT_BYTES = 128 << 20
_QUIET_STDIN_SECONDS = 2.0
# Readers of PDF pass over these, and some programs write them.
_PADDED_PDF = re.compile(rb"(?:\xef\xbb\xbf)?\s*%PDF-")
_NOT_TEXT = re.compile(r".*\.(png|jpe?g|gif|webp|pdf|bmp|heic|tiff?|docx?|xlsx?|zip)", re.I)


def name_of(path: str) -> str:
    return "Standard input" if path == STDIN else path


def read_bytes(path: str) -> bytes:
    name, data = name_of(path), bytearray()
    with (
        file_errors(f"{name} cannot be read"),
        nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as file,
    ):
        while chunk := file.read(1 << 20):
            data += chunk
            _check_size(len(data), name)
    return bytes(data)


def _check_size(size: int, name: str) -> None:
    if size > MAX_INPUT_BYTES:
        raise CommandError(f"{name} is over the limit of {MAX_INPUT_BYTES >> 20} MiB.")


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
    chunks, begun = iter(partial(sys.stdin.buffer.readline, MAX_INPUT_BYTES + 1), b""), ""
    for text in _decoded(chunks, name_of(STDIN), may_be_cut=True):
        _check_size(len(begun) + len(text), "A line of standard input")
        *endings, rest = text.split("\n")
        for ending in endings:
            yield begun + ending
            begun = ""
        begun += rest
    yield begun


def decode(data: bytes, name: str, *, may_be_cut: bool = False) -> str:
    return "".join(_decoded([data], name, may_be_cut))


def _decoded(chunks: Iterable[bytes], name: str, may_be_cut: bool) -> Iterator[str]:
    """UTF-8, or the UTF-16 that a byte order mark announces. Line ends become line feeds."""
    line_ends, line = IncrementalNewlineDecoder(None, translate=True), 1
    try:
        for text in webencodings.iter_decode(chunks, "utf-8", "strict")[0]:
            if "\0" in text:
                raise CommandError(f"{name} is not UTF-8 text: it has NUL bytes, like binary data.")
            line += text.count("\n")
            yield line_ends.decode(text)
    except UnicodeDecodeError as error:
        if not (may_be_cut and error.reason in ("unexpected end of data", "truncated data")):
            line += error.object.count(b"\n", 0, error.start)
            raise CommandError(
                f"{name} is not {error.encoding.upper()} text "
                f"(byte 0x{error.object[error.start]:02X} on line {line}); save it as UTF-8."
            ) from None
        say(f"{name} ends in the middle of a character, which was left out.")
        yield line_ends.decode(error.object[: error.start].decode(error.encoding))
    yield line_ends.decode("", final=True)


def prompt_text(words: tuple[str, ...], attached: tuple[str, ...]) -> str:
    """The shell turns `-a *.py` into `-a a.py b.py c.py`, which makes the others the prompt."""
    files = [word for word in words if attached and word not in attached and os.path.isfile(word)]
    if files:
        say(
            "Each file needs its own -a. These are not attached, and only their names are in the "
            f"prompt: {', '.join(files)}"
        )
    return argument_text(" ".join(words), "The prompt")


def argument_text(value: str, name: str) -> str:
    """Python smuggles the bytes that the locale cannot decode into an argument as surrogates."""
    return decode(value.encode(errors="surrogateescape"), name)


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return text


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON value")


def read_object(path: str) -> Json:
    return parse_object(read_bytes(path), name_of(path))


def parse_object(data: bytes, name: str) -> Json:
    text = decode(data, name)
    if not text.strip():
        raise CommandError(f"{name} is empty.")
    try:
        if isinstance(value := json.loads(text, parse_constant=_refuse_constant), dict):
            return value
        raise CommandError(f"{name} must be a JSON object, in curly brackets.")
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


def media_block(data: bytes) -> Json | None:
    """The first bytes decide the kind, whatever a file's name says."""
    media_type = "application/pdf" if _PADDED_PDF.match(data) else media_type_of(data)
    if media_type is None:
        return None
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": "image" if media_type.startswith("image/") else "document", "source": source}


def attachment(path: str) -> Json:
    data, name = read_bytes(path), name_of(path)
    if not data:
        raise CommandError(f"{name} is empty.")
    if block := media_block(data):
        return block
    if _NOT_TEXT.fullmatch(path):
        raise CommandError(
            f"{name} does not hold a PNG, JPEG, GIF, WebP or PDF; convert it to one."
        )
    # A text block, since many gateways and local servers take no `document`.
    text = decode(data, name, may_be_cut=path == STDIN).removesuffix("\n")
    return {"type": "text", "text": f'<file name="{path}">\n{text}\n</file>'}


def checked_request(body: Json, name: str) -> Json:
    """Only what the command itself relies on is checked. The rest is for the server to judge."""

    def refuse(problem: str) -> NoReturn:
        raise CommandError(f"{name} is not a Messages request: {problem}.")

    if "role" in body and "messages" not in body:
        refuse('it is a single message, not an object with "messages"')
    for field in ("messages", "tools"):
        items = body.get(field, [])
        if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            refuse(f'"{field}" must be a list of objects')
    for number, message in enumerate(body.get("messages", []), 1):
        if "role" not in message or not isinstance(message.get("content"), str | list):
            refuse(f'message {number} needs a "role", and a string or a list as "content"')
    return body
