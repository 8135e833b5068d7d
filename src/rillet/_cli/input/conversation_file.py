"""The files that keep a conversation: one that the user names, and the last conversation."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from ..errors import CommandError, ExitCode, reason
from ..history import Json
from ..output.sanitize import json_text
from .files import read_bytes
from .request_file import parse_conversation


class ConversationFile:
    def __init__(self, path: str) -> None:
        self.name = path
        # Through a symbolic link, so that saving does not replace the link.
        self.path = Path(os.path.realpath(path))
        self._known = b""

    def load(self) -> Json:
        """Also makes sure, before an answer is paid for, that it can be saved."""
        if os.path.exists(self.path):
            if not self.path.is_file():
                raise CommandError(f"{self.name} is not a regular file.")
            if not os.access(self.path, os.W_OK):
                raise CommandError(f"{self.name} cannot be written: permission denied.")
            self._known = read_bytes(str(self.path))
        body = parse_conversation(self._known, self.name)
        try:
            tempfile.TemporaryFile(dir=self.path.parent).close()
        except OSError as error:
            raise CommandError(f"{self.name} cannot be written: {reason(error)}.") from None
        return body

    def save(self, body: Json) -> None:
        data = _encode(body)
        try:
            draft = _write_beside(self.path, data)
            with suppress(OSError):  # a new file stays private to its owner
                shutil.copymode(self.path, draft)
            if self.path.exists() and self.path.read_bytes() != self._known:
                self.path, self._known = draft, data
                changed, self.name = self.name, str(draft)
                raise CommandError(
                    f"{changed} was changed by another program, so the conversation is now "
                    f"saved as {draft}.",
                    ExitCode.FAILED,
                )
            os.replace(draft, self.path)
        except OSError as error:
            sentence = f"{self.name} cannot be saved: {reason(error)}."
            raise CommandError(sentence, ExitCode.FAILED) from None
        self._known = data


def last_conversation_path() -> Path:
    import platformdirs  # here, as a run in a pipeline has no use for it

    return platformdirs.user_data_path("rillet", appauthor=False) / "last-conversation.json"


def load_last_conversation() -> Json:
    path = str(last_conversation_path())
    return parse_conversation(read_bytes(path), path) if os.path.exists(path) else {}


def save_last_conversation(body: Json) -> None:
    """Replaces whatever was there. Raises `OSError`."""
    path = last_conversation_path()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.replace(_write_beside(path, _encode(body)), path)


def _encode(body: Json) -> bytes:
    return (json_text(body, indent=2) + "\n").encode()


def _write_beside(path: Path, data: bytes) -> Path:
    """A new file, readable by its owner alone."""
    descriptor, draft = tempfile.mkstemp(path.suffix, f"{path.stem}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
    except BaseException:
        os.unlink(draft)
        raise
    return Path(draft)
