"""Markdown's prose, tables and code, each as styled rows."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound

from .display import strip_controls
from .terminal import (
    BLUE,
    BOLD,
    COLOURED,
    CYAN,
    DIM,
    GREEN,
    ITALIC,
    MAGENTA,
    RED,
    STRUCK,
    UNDERLINE,
    YELLOW,
    Row,
    text_of,
    trimmed,
    widest_word,
    width_of,
    wrap,
)


class _Parser(MarkdownIt):
    def normalizeLink(self, url: str) -> str:
        return url  # it is shown, never followed


# The ends of a factor. Chinese is left out: it has no spaces, so its emphasis is always in a word.
_LEFT, _RIGHT = r"(?<=[0-9A-Za-z\u0370-\u03ff²³)\]])", r"(?=[0-9A-Za-z\u0370-\u03ff(\[])"
_INSIDE_WORD = re.compile(rf"{_LEFT}\*\*?{_RIGHT}")
# What CommonMark takes for markup, and a model nearly always means literally.
_LITERAL = re.compile(
    "|".join(
        [
            rf"{_LEFT}\*{_RIGHT}",  # 2*r*h
            r"(?<=\()\*(?=\))",  # COUNT(*)
            r"(?<=[0-9A-Za-z\]])\[",  # handlers[i](x)
            r"(?<=/)\*\*?(?=[/.])",  # src/**/*.py
            r"(?<![\w$])(\$\$?)(?=[^\s$])[^$`]{1,400}(?<=\S)\1(?!\w)",  # $x_1*y_1$
            r"\$\$ [^$`]{1,400}\$\$|\\\([^`]{1,400}?\\\)",  # other ways to write maths
            # C:\Users\me\_old\*.txt, %TEMP%\_x, .\_x and \\server\_x
            r"(?:(?<=\b[A-Za-z]:)|(?<=\w%)|(?<=\.)(?<!\w\.)|(?=\\\\\w))"
            r"(?:\\+(?:\*(?!\*))?[^\s\\`*\]]*)+",
            r"\\(?![*_`~|#$<>])",  # a backslash before something that needs no escape
        ]
    )
)


def _as_written(state: StateInline, silent: bool) -> bool:
    found = _LITERAL.match(state.src, state.pos, state.posMax)
    if not found and (found := _INSIDE_WORD.match(state.src, state.pos, state.posMax)):
        unclosed = sum(mark.open - mark.close for mark in state.delimiters)
        if unclosed > 0:  # the end of **API**s, and not x**2
            return False
    if not found:
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


_PARSER = _Parser("commonmark", {"html": False}).enable("strikethrough")
_PARSER.inline.ruler.before("escape", "as_written", _as_written)
_STYLES = {"strong": BOLD, "em": ITALIC, "s": STRUCK, "a": UNDERLINE}

# CommonMark sees no emphasis where a mark has punctuation on one side and a letter on the other,
# as is usual in Chinese. A noncharacter, taken out again later, stands in for a letter.
_FILLER = "\ufdd0"
_NEEDS_FILLER = re.compile(r"(?<=[，。；：！？）」』》】”])(?=\*\*\w)|(?<=\w\*\*)(?=[（「『《【“])")

_MARK = re.compile(
    r"\\\S|`+|\*{1,3}|~~|\]\(|[\[\])_]| (?=\S)|(?<=[\u3040-\u9fff])(?=[\u3040-\u9fff])"
)


def _styled(source: str, style: str = "") -> Row:
    row: Row = []
    styles, address = [style], ""
    for token in _PARSER.parseInline(_NEEDS_FILLER.sub(_FILLER, source))[0].children or ():
        if token.markup == "__":  # far more often Python's __init__ than emphasis
            row.append(("__", styles[-1]))
        elif token.nesting > 0:
            styles.append(styles[-1] + _STYLES[token.tag])
            if token.tag == "a" and token.markup != "autolink":
                address = str(token.attrs["href"])
        elif token.nesting < 0:
            styles.pop()
            if token.tag == "a":
                if address and not (row and row[-1][0] == address):
                    row.append((f" ({address})", DIM))
                address = ""
        elif token.type == "code_inline":
            row.append((token.content if COLOURED else f"`{token.content}`", styles[-1] + CYAN))
        elif token.type == "image":
            row += [(token.content, styles[-1]), (f" ({token.attrs['src']})", DIM)]
        else:
            row.append((token.content, styles[-1]))
    return [(_harmless(text), style) for text, style in row if text]


def _harmless(text: str) -> str:
    """An entity such as &#10; has only now become the character that it names."""
    return re.sub("[\t\n]", " ", strip_controls(text)).replace(_FILLER, "")


def _closed(source: str) -> str:
    """An unfinished line as it will probably end, so that its marks do not flash by."""
    source = source.rstrip(" ")
    if not source.strip("*`~ "):
        return source
    source = source.rstrip("*`~ ")
    still_open = [marks for _, marks in _scan(source + " .")][-1]
    return source + "".join(mark for mark in reversed(still_open) if mark[0] in "*`~")


def _last_gap(source: str) -> int:
    """The last place between words where no markup is open, or 0."""
    return max((offset for offset, marks in _scan(source) if not marks), default=0)


def _scan(source: str) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each place between words, and the marks that seem to be open there."""
    marks: tuple[str, ...] = ()
    for found in _MARK.finditer(source):
        mark, top = found[0], marks[-1] if marks else ""
        before, after = source[found.start() - 1 : found.start()], source[found.end() :][:1]
        if not mark.strip():
            yield found.end(), marks
        elif top.startswith("`"):
            marks = marks[:-1] if mark == top else marks
        elif mark == "](" and top == "[":
            marks = (*marks[:-1], "(")
        elif (top, mark) in (("[", "]"), ("(", ")"), (mark, mark)) and mark != "[":
            marks = marks if mark == "_" and after.isalnum() else marks[:-1]
        elif mark == "***" and set(marks[-2:]) == {"*", "**"}:
            marks = marks[:-2]
        elif mark[0] in "`[" or (
            mark[0] in "*~_" and after.strip() and not (mark in "*_" and before.isalnum())
        ):
            marks += () if _INSIDE_WORD.match(source, found.start()) else (mark,)


# Source is parsed a window at a time, which keeps the cost of a frame constant. The window
# widens to take in markup that is still open, up to a point.
WINDOW = 240
_WIDEST_WINDOW = 8 * WINDOW


class Prose:
    """One line of running text, of any length."""

    def __init__(self, first: Row, hanging: Row, style: str = "", *, markup: bool = True) -> None:
        """`first` goes before the first row, and `hanging` before the others."""
        self._margin, self._hanging = first, hanging
        self._style = style
        self._markup = markup
        self._source = ""
        self._window = WINDOW
        self._last_row: Row = []

    def add(self, text: str, width: int) -> list[Row]:
        """The rows that no later text can change."""
        rows = []
        self._source += text.replace("\t", "    ")
        while len(self._source) > self._window:
            end = _last_gap(self._source[: self._window])
            if end < self._window // 4:
                if self._window < _WIDEST_WINDOW:
                    self._window *= 2
                    continue
                end = self._window
            rows += self._lay_out(self._source[:end], width)
            self._source, self._window = self._source[end:], WINDOW
        return rows

    def end(self, width: int, *, unfinished: bool = False) -> list[Row]:
        source = _closed(self._source) if unfinished and self._markup else self._source
        return [*self._lay_out(source, width), self._with_margin(self._last_row)]

    def _lay_out(self, source: str, width: int) -> list[Row]:
        spans = _styled(source, self._style) if self._markup else [(source, self._style)]
        room = max(2, width - width_of(self._hanging))
        *rows, self._last_row = wrap(self._last_row + spans, room)
        if len(text_of(self._last_row)) > _WIDEST_WINDOW:  # spaces or accents, which never wrap
            rows, self._last_row = [*rows, self._last_row], []
        return [self._with_margin(row) for row in rows]

    def _with_margin(self, row: Row) -> Row:
        margin, self._margin = self._margin, self._hanging
        return trimmed(margin + row)


_CELL = re.compile(r"((?:\\.|`[^`]*`|[^|])*)\|")
_DELIMITER = re.compile(r":?-+:?")
_LINE_BREAK = re.compile(r"(?<!`)<br ?/?>(?!`)")
_SAMPLE_CELLS = 200
_SAMPLE_WIDTH = 8000
_GUTTER = 2
_NARROWEST_COLUMN = 8
_WIDEST_UNBROKEN_WORD = 20


def cells_of(line: str) -> list[str]:
    cells = [cell.strip() for cell in _CELL.findall(line.strip().removeprefix("|") + "|")]
    return cells[:-1] if len(cells) > 1 and not cells[-1] else cells


def is_delimiter(line: str) -> bool:
    return "|" in line and all(map(_DELIMITER.fullmatch, cells_of(line)))


class Table:
    """Its columns are sized by its first rows, so that the others need not wait."""

    def __init__(self, header: str, delimiter: str) -> None:
        self._header = [_styled_cell(cell, BOLD) for cell in cells_of(header)]
        self._alignments = [*cells_of(delimiter), *[""] * len(self._header)]
        self._widest = [max(1, width_of(cell)) for cell in self._header]
        self._words = list(map(widest_word, self._header))
        self._held: tuple[list[Row], ...] = ()
        self._begun = False

    def add(self, line: str, width: int) -> list[Row]:
        """The rows that no later line can change."""
        cells, count = cells_of(line), len(self._header)
        cells[count - 1 :] = [" | ".join(cells[count - 1 :])]  # a surplus is still shown
        record = [_styled_cell(cell) for cell in cells] + [[]] * (count - len(cells))
        self._widest = list(map(max, self._widest, map(width_of, record)))
        self._words = list(map(max, self._words, map(widest_word, record)))
        self._held += (record,)
        sampled = (
            len(self._held) * count >= _SAMPLE_CELLS
            or len(self._held) * sum(self._widest) >= _SAMPLE_WIDTH
        )
        return self.flush(width) if self._begun or sampled else []

    def flush(self, width: int) -> list[Row]:
        records, begun = self._held, self._begun
        self._held, self._begun = (), True
        widths = self._column_widths(width)
        if widths is None:
            if not (records or begun):
                return [trimmed(row) for title in self._header for row in wrap(title, width)]
            return [row for record in records for row in self._listed(record, width)][not begun :]
        rows = []
        if not begun:
            rule = (" " * _GUTTER).join("─" * column for column in widths)
            rows = [*self._in_columns(self._header, widths), [(rule, DIM)]]
        return rows + [row for record in records for row in self._in_columns(record, widths)]

    def _column_widths(self, width: int) -> list[int] | None:
        """The widest columns give way first. `None` if they would be too narrow to read."""
        room = width - _GUTTER * (len(self._widest) - 1)
        for share in range(min(room, max(self._widest)), 0, -1):
            widths = [
                min(widest, max(share, _NARROWEST_COLUMN, min(word, _WIDEST_UNBROKEN_WORD)))
                for widest, word in zip(self._widest, self._words, strict=True)
            ]
            if sum(widths) <= room:
                return widths
        return None

    def _in_columns(self, record: list[Row], widths: list[int]) -> list[Row]:
        rows = []
        for parts in zip_longest(*map(wrap, record, widths)):
            row: Row = []
            for part, width, alignment in zip(parts, widths, self._alignments, strict=False):
                part = trimmed(part or [])
                spare = width - width_of(part)
                left = spare // (1 + alignment.startswith(":")) if alignment.endswith(":") else 0
                row += [(" " * left, ""), *part, (" " * (spare - left + _GUTTER), "")]
            rows.append(trimmed(row))
        return rows

    def _listed(self, record: list[Row], width: int) -> list[Row]:
        """A blank row, then each cell after its column's title."""
        rows: list[Row] = [[]]
        for title, cell in zip(self._header, record, strict=True):
            label = [*title, (": ", "")] if title else []
            first, *rest = map(trimmed, wrap(label + cell, max(2, width - _GUTTER)))
            rows += [first, *([(" " * _GUTTER, ""), *row] for row in rest)]
        return rows


def _styled_cell(cell: str, style: str = "") -> Row:
    return _styled(_LINE_BREAK.sub(" ", cell).replace("\\|", "|"), style)


_TOKEN_STYLES = {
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
    """A fenced block of code, highlighted line by line."""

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
        style = next(
            (_TOKEN_STYLES[part] for part in reversed(lineage) if part in _TOKEN_STYLES), ""
        )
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
