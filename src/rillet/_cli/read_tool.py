"""The `Read` tool of `--read DIR`."""

import os
import stat
from pathlib import Path
from typing import Any

import rillet

from .errors import CommandError, reason
from .inputs import decode

# Some 65,000 tokens: a large source file, and still a small part of the context.
MAX_FILE_BYTES = 256 << 10
MAX_ENTRIES = 1000
# Saved conversations hold this text, and `is_read_tool` knows the tool by it.
_DESCRIPTION = (
    "Read a UTF-8 text file of up to 256 KiB in the user's project, or list a directory there."
)

# A FIFO must not block the open, and a link that appears after the check must not be followed.
_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)


class Refused(Exception):
    """The model is told why."""


def read_tool(directory: str) -> rillet.Tool[..., Any]:
    root = Path(os.path.realpath(directory))
    if not os.path.isdir(root):
        raise CommandError(f"--read needs a directory, and {directory} is not one.")

    def read(file_path: str) -> str:
        """Args:
        file_path: Relative to the project's root, which is ".".
        """
        try:
            target = _inside(root, file_path)
            return _listing(target) if target.is_dir() else _text(target, file_path)
        except OSError as error:  # its own text would tell the model where the directory is
            raise Refused(f"{file_path} cannot be read: {reason(error)}.") from None
        except CommandError as failure:
            raise Refused(str(failure)) from None

    return rillet.Tool(read, name="Read", description=_DESCRIPTION)


def is_read_tool(definition: dict[str, Any]) -> bool:
    """Whether a saved tool is this one, and not a user's own of the same name."""
    return (definition.get("name"), definition.get("description")) == ("Read", _DESCRIPTION)


def _inside(root: Path, name: str) -> Path:
    # First leniently, so that no error tells what exists outside. Then strictly, because the
    # lenient kind gives up at a loop of links and leaves the links after it unresolved.
    for strict in (False, True):
        target = Path(os.path.realpath(root / name, strict=strict))
        if not target.is_relative_to(root):
            raise Refused(f"{name} is outside the project; give a path relative to its root.")
    return target


def _listing(directory: Path) -> str:
    with os.scandir(directory) as entries:
        names = sorted(entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in entries)
    if len(names) > MAX_ENTRIES:
        names[MAX_ENTRIES:] = [f"(and {len(names) - MAX_ENTRIES} more)"]
    return "\n".join(names) or "(The directory is empty.)"


def _text(path: Path, name: str) -> str:
    if not stat.S_ISREG(path.lstat().st_mode):
        raise Refused(f"{name} is not a regular file.")
    with open(os.open(path, _FLAGS), "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise Refused(f"{name} is over the limit of {MAX_FILE_BYTES >> 10} KiB.")
    text = decode(data, name)
    return text if text.strip() else "(The file is empty.)"
