"""A tool call's input: the verdict on it, and a preview while it arrives.

The preview says what each fragment adds, in time linear in the input. It never invents: a string
shows as far as it has come, while a key, a number, a literal or an escape shows only once it is
whole.
"""

import json
import math
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Literal, NamedTuple

from .._json import MAX_INPUT_DEPTH, Json, nests_deeper

TOO_DEEP = f"it is nested deeper than {MAX_INPUT_DEPTH} levels"

_SPACE = re.compile(r"[ \t\r\n]*")
_STRING_RUN = re.compile(r'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_CUT_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{0,3})?\Z")
_WORD = re.compile(r"[-+.\w]*", re.ASCII)
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_LITERALS = {"true": True, "false": False, "null": None}
# Python refuses longer integers, and the bound keeps re-reading a cut number cheap.
_MAX_NUMBER_LENGTH = 4300


class Change(NamedTuple):
    """`set` puts `value` at `path`; `append` adds `value` to the string that is there."""

    op: Literal["set", "append"]
    path: tuple[str | int, ...]
    value: Any


class _Malformed(Exception):
    pass


class InputPreview:
    """A tool call's input while it arrives. For display: run only a complete call's `input`."""

    def __init__(self) -> None:
        self.problem: str | None = None
        """Why the text is not a JSON object, once that is certain. The preview stops there."""
        self._root: Json | None = None
        self._open: list[Any] = []  # the containers not yet closed, outermost first
        self._path: list[str | int] = []  # the current key or position in each
        self._string: list[str] | None = None  # the pieces of an open string
        self._string_is_key = False
        self._high_surrogate = ""
        self._undecided = ""  # a cut number, literal or escape
        self._changes: list[Change] = []
        self._expect: Callable[[str, int], int] = self._root_object

    def feed(self, fragment: str) -> list[Change]:
        """Read the next fragment and return what it changed. Never raises on bad JSON."""
        changes = self._changes = []
        if self.problem is None:
            text, self._undecided = self._undecided + fragment, ""
            position, end = 0, len(text)
            try:
                while position < end:
                    if self._string is not None:
                        position = self._string_content(self._string, text, position)
                    elif text[position] in " \t\r\n":
                        position = _match_end(_SPACE, text, position)
                    else:
                        position = self._expect(text, position)
            except _Malformed as malformed:
                self.problem = str(malformed)
        return changes

    @property
    def value(self) -> Json | None:
        """The input so far, or `None` before its first brace.

        Later fragments do not change a value that was handed out. Its finished parts are shared
        with later values, so copy it before changing it.
        """
        inner: Any = None
        if self._string is not None and not self._string_is_key:
            self._string[:] = [inner := "".join(self._string)]
        for container, key in zip(reversed(self._open), reversed(self._path), strict=True):
            copy = container.copy()
            if inner is not None:
                copy[key] = inner
            inner = copy
        return inner if self._open else self._root

    def _root_object(self, text: str, at: int) -> int:
        if text[at] != "{":
            raise _Malformed("it is not a JSON object")
        return self._value(text, at)

    def _value(self, text: str, at: int) -> int:
        char = text[at]
        if char == '"':
            self._put("", "")
            self._string, self._string_is_key = [], False
        elif char in "{[":
            if len(self._open) == MAX_INPUT_DEPTH:
                raise _Malformed(TOO_DEEP)
            container: Any = {} if char == "{" else []
            self._put(container, container.copy())
            self._open.append(container)
            self._path.append(0)
            self._expect = self._first_member
        else:
            return self._word(text, at)
        return at + 1

    def _word(self, text: str, at: int) -> int:
        end = _match_end(_WORD, text, at)
        word = text[at:end]
        if len(word) > _MAX_NUMBER_LENGTH:
            raise _Malformed(f"a bare value is longer than {_MAX_NUMBER_LENGTH} characters")
        if word in _LITERALS:
            self._put(_LITERALS[word], _LITERALS[word])
        elif end == len(text) and _could_go_on(word):
            self._undecided = word
        elif _NUMBER.fullmatch(word):
            if (number := json.loads(word)) in (math.inf, -math.inf):
                raise _Malformed(f"the number {word[:20]} is out of range")
            self._put(number, number)
        else:
            raise _Malformed(f"{(word or text[at])[:20]!r} stands where a value should")
        return end

    def _first_member(self, text: str, at: int) -> int:
        if text[at] in "}]":
            return self._after_value(text, at)
        self._expect_member()
        return at

    def _expect_member(self) -> None:
        self._expect = self._key if isinstance(self._open[-1], dict) else self._value

    def _key(self, text: str, at: int) -> int:
        if text[at] != '"':
            raise _Malformed(f"{text[at]!r} stands where a key should")
        self._string, self._string_is_key = [], True
        self._expect = self._colon
        return at + 1

    def _colon(self, text: str, at: int) -> int:
        if text[at] != ":":
            raise _Malformed(f"{text[at]!r} stands where a colon should")
        self._expect = self._value
        return at + 1

    def _after_value(self, text: str, at: int) -> int:
        if not self._open:
            raise _Malformed("more text follows the object")
        closer = "}" if isinstance(self._open[-1], dict) else "]"
        if text[at] == ",":
            self._expect_member()
        elif text[at] == closer:
            self._open.pop()
            self._path.pop()
            self._expect = self._after_value
        else:
            raise _Malformed(f"{text[at]!r} stands where a comma or {closer!r} should")
        return at + 1

    def _string_content(self, pieces: list[str], text: str, at: int) -> int:
        end = _match_end(_STRING_RUN, text, at)
        closes = text.startswith('"', end)
        if piece := self._unescape(text[at:end], closes):
            pieces.append(piece)
            if not self._string_is_key:
                self._changes.append(Change("append", tuple(self._path), piece))
        if closes:
            if self._string_is_key:
                self._path[-1] = "".join(pieces)
            else:
                self._open[-1][self._path[-1]] = "".join(pieces)
            self._string = None
            return end + 1
        if end < len(text) and not _CUT_ESCAPE.match(text, end):
            what = "a bad escape" if text[end] == "\\" else f"an unescaped {text[end]!r}"
            raise _Malformed(f"a string holds {what}")
        self._undecided = text[end:]
        return len(text)

    def _unescape(self, run: str, closes: bool) -> str:
        run, self._high_surrogate = self._high_surrogate + run, ""
        if "\\" not in run:
            return run
        piece: str = json.loads(f'"{run}"')
        if not closes and "\ud800" <= piece[-1] <= "\udbff":  # its other half may follow
            self._high_surrogate = f"\\u{ord(piece[-1]):04x}"
            return piece[:-1]
        return piece

    def _put(self, value: Any, reported: Any) -> None:
        if not self._open:
            self._root = value
        elif isinstance(parent := self._open[-1], dict):
            parent[self._path[-1]] = value
        else:
            self._path[-1] = len(parent)
            parent.append(value)
        self._changes.append(Change("set", tuple(self._path), reported))
        self._expect = self._after_value


def _match_end(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _could_go_on(word: str) -> bool:
    starts_number = _NUMBER.fullmatch(word) or _NUMBER.fullmatch(word + "0")
    return bool(starts_number) or any(literal.startswith(word) for literal in _LITERALS)


Status = Literal["complete", "truncated", "invalid"]

_EXCERPT_LENGTH = 200
# Read in slices, so that the changes of a huge input never pile up.
_SLICE = 1 << 16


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
        if self.input is not None:
            return f"ToolInput(status='complete', input={self.input!r})"
        return (
            f"ToolInput(status={self.status!r}, reason={self.reason!r}, excerpt={self.excerpt!r})"
        )


def parse_tool_input(fragments: Iterable[str]) -> ToolInput:
    """Join the fragments of a finished call and parse them strictly. Never raises on bad JSON.

    No text at all is a call without arguments.
    """
    raw = fragments if isinstance(fragments, str) else "".join(fragments)
    if not raw.strip(" \t\r\n"):
        return ToolInput(raw, {})
    try:
        value = json.loads(raw, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError):
        return ToolInput(raw)
    acceptable = isinstance(value, dict) and not nests_deeper(value, MAX_INPUT_DEPTH)
    return ToolInput(raw, value if acceptable else None)


def _finite(text: str) -> float:
    """An infinity, such as 1e999 would become, could not be sent back in the history."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number
