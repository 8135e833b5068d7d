"""A fenced block of code, highlighted line by line."""

from functools import lru_cache
from typing import NamedTuple

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound

from ..terminal.rows import (
    BLUE,
    BOLD,
    COLOURED,
    CYAN,
    DIM,
    GREEN,
    MAGENTA,
    RED,
    YELLOW,
    Row,
    text_of,
)

_STYLES = {
    Comment: DIM,
    Comment.Preproc: MAGENTA,
    Generic.Deleted: RED,
    Generic.Heading: BOLD,
    Generic.Inserted: GREEN,
    Generic.Prompt: DIM,
    Generic.Subheading: CYAN,
    Keyword: MAGENTA,
    Keyword.Type: CYAN,
    Name.Attribute: CYAN,
    Name.Builtin: CYAN,
    Name.Class: BLUE + BOLD,
    Name.Decorator: YELLOW,
    Name.Function: BLUE + BOLD,
    Name.Tag: BLUE + BOLD,
    Name.Variable: CYAN,
    Number: YELLOW,
    Operator.Word: MAGENTA,
    String: GREEN,
}
# A lexer cannot be resumed, so it is given the latest lines again: this many characters at most.
_CONTEXT = 1200


class _Line(NamedTuple):
    text: str
    starts_afresh: bool
    """Whether it begins outside any string or comment."""


class Highlighter:
    def __init__(self, language: str) -> None:
        self._lexer = _lexer(language.lower()) if COLOURED and language else None
        self._context: tuple[_Line, ...] = ()

    def rows(self, lines: list[str]) -> list[Row]:
        """The block's next lines."""
        plain = [[(line, "")] for line in lines]
        if not (self._lexer and lines) or max(map(len, lines)) > _CONTEXT:
            return plain
        source = [*(line.text for line in self._context), *lines]
        rows, afresh = _lex(self._lexer, source)
        if list(map(text_of, rows)) != source:  # a few lexers rewrite their input
            return plain
        self._context = _shortened(tuple(map(_Line, source, afresh)))
        return rows[-len(lines) :]


def _lex(lexer: Lexer, lines: list[str]) -> tuple[list[Row], list[bool]]:
    rows: list[Row] = [[]]
    afresh = [True]
    for kind, text in lexer.get_tokens("\n".join(lines) + "\n"):
        lineage = kind.split()
        style = next((_STYLES[part] for part in reversed(lineage) if part in _STYLES), "")
        first, *others = text.split("\n")
        rows[-1].append((first, style))
        rows += [[(other, style)] for other in others]
        afresh += [String not in lineage and Comment.Multiline not in lineage] * len(others)
    return rows[:-1], afresh[:-1]


def _shortened(lines: tuple[_Line, ...]) -> tuple[_Line, ...]:
    if _size(lines) > _CONTEXT:
        lines = lines[max(at for at, line in enumerate(lines) if line.starts_afresh) :]
    # In a very long string or comment, what matters is the line that opened it.
    return (lines[0], lines[-1]) if _size(lines) > _CONTEXT and len(lines) > 2 else lines


def _size(lines: tuple[_Line, ...]) -> int:
    return sum(len(line.text) + 1 for line in lines)


@lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, startinline=True)
    except ClassNotFound:
        return None
