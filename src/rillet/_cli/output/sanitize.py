"""Text from a model, a server or a file, made harmless for a terminal."""

import json
import re

# Each part is bounded, so that a sequence which never ends cannot swallow the text after it.
_CSI = r"(?:\x1b\[|\x9b)[0-?]{0,64}[ -/]{0,4}"
_STRING = r"(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x9c\n]{0,512}"
_ESCAPE = r"\x1b[ -/]{0,4}"
# C0 but for tab and line feed, DEL, C1, and the overrides that reorder what is displayed.
_CHARACTER = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"

_ANY_CHARACTER = re.compile(_CHARACTER)
_CONTROL = re.compile(rf"{_CSI}[@-~]|{_STRING}(?:\x07|\x1b\\|\x9c)|{_ESCAPE}[0-~]|{_CHARACTER}")
_UNFINISHED = re.compile(rf"(?:{_CSI}|{_STRING}\x1b?|{_ESCAPE})\Z")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def strip_controls(text: str) -> str:
    return _CONTROL.sub("", text) if _ANY_CHARACTER.search(text) else text


def one_line(text: object, limit: int = 2000) -> str:
    """For a name or a message, which must not pass for several lines of ours."""
    whole = str(text)
    line = " ".join(strip_controls(whole[: limit * 4]).split())
    return line[:limit] + "..." if len(line) > limit or len(whole) > limit * 4 else line


def json_text(value: object, indent: int | None = None) -> str:
    """JSON that loses nothing, with an escape for each character that is unsafe to print."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    for unsafe in (_ANY_CHARACTER, _SURROGATE):
        text = unsafe.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return text


class ControlFilter:
    """`strip_controls` for text that arrives in pieces, which may split a sequence."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, piece: str) -> str:
        text = self._held + piece
        unfinished = _UNFINISHED.search(text)
        end = unfinished.start() if unfinished else len(text)
        self._held = text[end:]
        return strip_controls(text[:end])

    def flush(self) -> str:
        held, self._held = self._held, ""
        return strip_controls(held)
