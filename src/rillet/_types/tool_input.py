"""A tool call's input: the verdict on it, and a preview while it arrives.

The preview says what each fragment adds, in time linear in the input. It never invents: a string
shows as far as it has come, while a key, a number, a literal or an escape shows only once it is
whole.
"""

import json
import math
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, NamedTuple, cast

from .._json import MAX_INPUT_DEPTH, Json, nests_deeper

Status = Literal["complete", "truncated", "invalid"]
_Expected = Literal["an object", "a key", "a colon", "a value", "a comma", "the end"]

# Outside a string, a token is a word or one character. At the end of the text it may be empty.
_TOKEN = re.compile(r"[ \t\r\n]*+(?P<token>(?P<word>[-+.\w]+)|.?)", re.ASCII)
# The text ends inside an escape, or after the first half of a surrogate pair.
_CUT_ESCAPE = re.compile(r"(?:\\u[dD][89abAB][0-9a-fA-F]{2})?(?:\\(?:u[0-9a-fA-F]{0,3})?)?\Z")
_ESCAPE = r'\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}'
_STRING_RUN = re.compile(rf'(?:[^"\\\x00-\x1f]++|(?!{_CUT_ESCAPE.pattern})(?:{_ESCAPE}))*+')
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_LITERALS = ("true", "false", "null")
# Python refuses longer integers, and the bound keeps re-reading a cut number cheap.
_MAX_NUMBER_LENGTH = 4300
_EXCERPT_LENGTH = 200
# A whole input is read in slices, so that its changes never pile up.
_SLICE = 1 << 16


class Change(NamedTuple):
    """`set` puts `value` at `path`; `append` adds `value` to the string that is there."""

    op: Literal["set", "append"]
    path: tuple[str | int, ...]
    value: Any


class InputPreview:
    """A tool call's input while it arrives. For display: run only a complete call's `input`."""

    def __init__(self) -> None:
        self.problem: str | None = None
        """Why the text is not a JSON object, once that is certain. The preview stops there."""
        self._root: Json | None = None
        self._open: list[Any] = []  # the containers not yet closed, outermost first
        self._path: list[str | int] = []  # the current key or position in each
        self._string: list[str] | None = None  # the pieces of an open string
        self._undecided = ""  # a cut number, literal or escape
        self._changes: list[Change] = []
        self._expected: _Expected = "an object"  # after the open string, if there is one

    def feed(self, fragment: str) -> list[Change]:
        """Read the next fragment and return what it changed. Never raises on bad JSON."""
        changes = self._changes = []
        text, self._undecided = self._undecided + fragment, ""
        position = 0
        try:
            while position < len(text) and self.problem is None:
                if self._string is None:
                    position = self._read_token(text, position)
                else:
                    position = self._read_string(self._string, text, position)
        except ValueError as malformed:
            self.problem = str(malformed)
        return changes

    @property
    def value(self) -> Json | None:
        """The input so far, or `None` before its first brace.

        Later fragments do not change a value that was handed out. Its finished parts are shared
        with later values, so copy it before changing it.
        """
        inner: Any = None
        if self._string is not None and self._expected != "a colon":
            self._string[:] = [inner := "".join(self._string)]
        for container, key in zip(reversed(self._open), reversed(self._path), strict=True):
            outer = container.copy()
            if inner is not None:
                outer[key] = inner
            inner = outer
        return inner if self._open else self._root

    def _read_token(self, text: str, at: int) -> int:
        found = _match(_TOKEN, text, at)
        token = found["token"]
        match self._expected, token:
            case _, "":
                pass
            case "a key", '"':
                self._string, self._expected = [], "a colon"
            case "a colon", ":":
                self._expected = "a value"
            case "a comma", ",":
                self._expect_member()
            case "a value", '"':
                self._put("")
                self._string = []
            case "a value", _ if found["word"]:
                self._read_word(token, may_be_cut=found.end() == len(text))
            case ("an object", "{") | ("a value", "{" | "["):
                self._begin({} if token == "{" else [])
            case _ if self._closes(token):
                self._open.pop()
                self._path.pop()
                self._expected = "a comma" if self._open else "the end"
            case _:
                raise self._misplaced(token)
        return found.end()

    def _misplaced(self, token: str) -> ValueError:
        return ValueError(f"{token[:20]!r} stands where {self._expected} should")

    def _expect_member(self) -> None:
        self._expected = "a key" if isinstance(self._open[-1], dict) else "a value"

    def _begin(self, container: Any) -> None:
        if len(self._open) == MAX_INPUT_DEPTH:
            raise ValueError(f"it is nested deeper than {MAX_INPUT_DEPTH} levels")
        self._put(container)
        self._open.append(container)
        self._path.append(0)
        self._expect_member()

    def _closes(self, token: str) -> bool:
        """A container may end after a member, or in place of its first."""
        if not self._open:
            return False
        inner = self._open[-1]
        closer, member = ("}", "a key") if isinstance(inner, dict) else ("]", "a value")
        is_at_start = self._expected == member and not inner
        return token == closer and (is_at_start or self._expected == "a comma")

    def _read_word(self, word: str, may_be_cut: bool) -> None:
        if len(word) > _MAX_NUMBER_LENGTH:
            raise ValueError(f"a bare value is longer than {_MAX_NUMBER_LENGTH} characters")
        if may_be_cut and _could_go_on(word):
            self._undecided = word
        elif word in _LITERALS or _NUMBER.fullmatch(word):
            self._put(_parse(word))
        else:
            raise self._misplaced(word)

    def _read_string(self, pieces: list[str], text: str, at: int) -> int:
        end = _match(_STRING_RUN, text, at).end()
        is_key = self._expected == "a colon"
        if run := text[at:end]:
            piece = _parse(f'"{run}"') if "\\" in run else run
            pieces.append(piece)
            if not is_key:
                self._changes.append(Change("append", tuple(self._path), piece))
        if text.startswith('"', end):
            if is_key:
                self._path[-1] = "".join(pieces)
            else:
                self._open[-1][self._path[-1]] = "".join(pieces)
            self._string = None
            return end + 1
        if not _CUT_ESCAPE.match(text, end):
            what = "a bad escape" if text[end] == "\\" else f"an unescaped {text[end]!r}"
            raise ValueError(f"a string holds {what}")
        self._undecided = text[end:]
        return len(text)

    def _put(self, value: Any) -> None:
        if not self._open:
            self._root = value
        elif isinstance(parent := self._open[-1], dict):
            parent[self._path[-1]] = value
        else:
            self._path[-1] = len(parent)
            parent.append(value)
        own_copy = value.copy() if isinstance(value, dict | list) else value
        self._changes.append(Change("set", tuple(self._path), own_copy))
        self._expected = "a comma"


def _match(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    """For a pattern that may match nothing, and so always matches."""
    return cast("re.Match[str]", pattern.match(text, at))


def _could_go_on(word: str) -> bool:
    starts_number = _NUMBER.fullmatch(word) or _NUMBER.fullmatch(word + "0")
    starts_literal = any(literal.startswith(word) for literal in _LITERALS)
    return bool(starts_number or starts_literal) and word not in _LITERALS


class ToolInput:
    """A parsed input. `input` is set only where `status` is "complete"."""

    def __init__(self, raw_input: str, value: Json | None = None) -> None:
        """Without `value`, the text is only examined when someone asks what is wrong with it."""
        self.raw_input = raw_input
        self.input = value

    @cached_property
    def _examined(self) -> tuple[Json | None, str | None]:
        preview = InputPreview()
        for start in range(0, len(self.raw_input), _SLICE):
            preview.feed(self.raw_input[start : start + _SLICE])
        return preview.value, preview.problem

    @property
    def status(self) -> Status:
        if self.input is not None:
            return "complete"
        return "invalid" if self._examined[1] else "truncated"

    @property
    def repaired_input(self) -> Json | None:
        """For a truncated input, what closing its open strings and brackets gives."""
        return self._examined[0] if self.status == "truncated" else None

    @property
    def reason(self) -> str | None:
        """Why the input is not complete."""
        if self.input is not None:
            return None
        return self._examined[1] or "it was cut off before its end"

    @property
    def excerpt(self) -> str | None:
        """The first 200 characters of an input that is not complete, for a log."""
        return self.raw_input[:_EXCERPT_LENGTH] if self.input is None else None

    def __repr__(self) -> str:
        shown = self.excerpt if self.input is None else self.input
        return f"<ToolInput {self.status}: {shown!r}>"


def parse_tool_input(fragments: Iterable[str]) -> ToolInput:
    """Join the fragments of a finished call and parse them strictly. Never raises on bad JSON.

    No text at all is a call without arguments.
    """
    raw = fragments if isinstance(fragments, str) else "".join(fragments)
    if not raw.strip(" \t\r\n"):
        return ToolInput(raw, {})
    try:
        value = _parse(raw)
    except (ValueError, RecursionError):
        return ToolInput(raw)
    acceptable = isinstance(value, dict) and not nests_deeper(value, MAX_INPUT_DEPTH)
    return ToolInput(raw, value if acceptable else None)


def _finite(text: str) -> float:
    """An infinity, such as 1e999 would become, could not be sent back in the history."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"the number {text[:20]} is out of range")
    return number


_parse = json.JSONDecoder(parse_constant=_finite, parse_float=_finite).decode
