"""A request body that grows by turns, and the file that keeps it."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import CommandError, ExitCode
from ..output.sanitize import json_text
from .files import name_of, parse_json, read_bytes, reason

Json = dict[str, Any]


def parse_body(data: bytes, path: str) -> Json:
    """Checks only what the command itself relies on. The rest is for the server to judge."""
    body = parse_json(data, name_of(path))
    if problem := _problem(body):
        raise CommandError(f"{name_of(path)} is not a Messages request: {problem}.")
    return dict(body)


def _problem(body: Any) -> str | None:
    if not isinstance(body, dict):
        return "it must be a JSON object"
    if "role" in body and "messages" not in body:
        return 'it is a single message, not an object with "messages"'
    if body and not body.keys() & {"messages", "model", "system", "max_tokens", "tools"}:
        return 'it has no "messages"'
    for field in ("messages", "tools"):
        items = body.get(field, [])
        if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            return f'"{field}" must be a list of objects'
    for number, message in enumerate(body.get("messages", []), 1):
        if "role" not in message or not isinstance(message.get("content"), str | list):
            return f'message {number} needs a "role", and a string or a list as "content"'
    return None


def with_question(history: list[Json], blocks: list[Json], text: str) -> list[Json]:
    """`history` and a new user turn. The API wants an answer to every call, even one not run."""
    unanswered = [
        {
            "type": "tool_result",
            "tool_use_id": block.get("id"),
            "content": "The call was not run.",
            "is_error": True,
        }
        for message in history[-1:]
        for block in message["content"]
        if isinstance(block, dict) and block.get("type") == "tool_use"
    ]
    blocks = [*unanswered, *blocks]
    if blocks and text.strip():
        blocks.append({"type": "text", "text": text})
    return [*history, {"role": "user", "content": blocks or text}]


class ConversationFile:
    def __init__(self, path: str) -> None:
        self._name = path
        # Through a symbolic link, so that saving does not replace the link.
        self._path = Path(os.path.realpath(path))
        self._known = b""

    def load(self) -> Json:
        """Also makes sure, before an answer is paid for, that it can be saved."""
        if os.path.exists(self._path):
            if not self._path.is_file():
                raise CommandError(f"{self._name} is not a regular file.")
            if not os.access(self._path, os.W_OK):
                raise CommandError(f"{self._name} cannot be written: permission denied.")
            self._known = read_bytes(str(self._path))
        body = parse_body(self._known, self._name) if self._known.strip() else {}
        try:
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise CommandError(f"{self._name} cannot be written: {reason(error)}.") from None
        return body

    def save(self, body: Json) -> None:
        data = (json_text(body, indent=2) + "\n").encode()
        try:
            draft = self._write_beside(data)
            if self._path.exists() and self._path.read_bytes() != self._known:
                self._path, self._known = draft, data
                changed, self._name = self._name, str(draft)
                raise CommandError(
                    f"{changed} was changed by another program, so the conversation is now "
                    f"saved as {draft}.",
                    ExitCode.FAILED,
                )
            os.replace(draft, self._path)
        except OSError as error:
            raise CommandError(
                f"{self._name} cannot be saved: {reason(error)}.", ExitCode.FAILED
            ) from None
        self._known = data

    def _write_beside(self, data: bytes) -> Path:
        path = self._path
        descriptor, draft = tempfile.mkstemp(path.suffix, f"{path.stem}.", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
        except BaseException:
            os.unlink(draft)
            raise
        with suppress(OSError):  # a new file stays private to its owner
            shutil.copymode(path, draft)
        return Path(draft)
