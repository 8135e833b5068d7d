"""Markdown's prose, tables and code, each as rows of styled text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, Token
from pygments.util import ClassNotFound
from rich.text import Text

from .display import strip_controls
from .terminal import COLOURED, widest_word, wrap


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
_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "a": "underline"}

# CommonMark sees no emphasis where a mark has punctuation on one side and a letter on the other,
# as is usual in Chinese. A noncharacter, taken out again later, stands in for a letter.
_FILLER = "\ufdd0"
_NEEDS_FILLER = re.compile(r"(?<=[，。；：！？）」』》】”])(?=\*\*\w)|(?<=\w\*\*)(?=[（「『《【“])")

_MARK = re.compile(
    r"\\\S|`+|\*{1,3}|~~|\]\(|[\[\])_]| (?=\S)|(?<=[\u3040-\u9fff])(?=[\u3040-\u9fff])"
)


def _styled(source: str, style: str = "") -> Text:
    text, styles, address, link_start = Text(), [style], "", 0

    def add(piece: str, own_style: str = "") -> None:
        # An entity such as &#10; has only now become the character that it names.
        piece = re.sub("[\t\n]", " ", strip_controls(piece)).replace(_FILLER, "")
        text.append(piece, " ".join([*styles, own_style]).strip())

    for token in _PARSER.parseInline(_NEEDS_FILLER.sub(_FILLER, source))[0].children or ():
        if token.markup == "__":  # far more often Python's __init__ than emphasis
            add("__")
        elif token.nesting > 0:
            styles.append(_STYLES[token.tag])
            if token.tag == "a" and token.markup != "autolink":
                address, link_start = str(token.attrs["href"]), len(text)
        elif token.nesting < 0:
            styles.pop()
            if token.tag == "a":
                if address and text.plain[link_start:] != address:
                    add(f" ({address})", "dim")
                address = ""
        elif token.type == "code_inline":
            add(token.content if COLOURED else f"`{token.content}`", "cyan")
        else:
            add(token.content)
            if token.type == "image":
                add(f" ({token.attrs['src']})", "dim")
    return text


def _closed(source: str) -> str:
    """An unfinished line as it will probably end, so that its marks do not flash by."""
    source = source.rstrip("*`~ ")
    *_, (_, still_open) = _scan(source + " .")
    return source + "".join(mark for mark in reversed(still_open) if mark[0] in "*`~")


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


def _end_of_window(source: str) -> int | None:
    for offset, marks in _scan(source[: _WIDEST_WINDOW + 1]):
        if offset >= WINDOW and not marks:
            return offset
    return _WIDEST_WINDOW if len(source) > _WIDEST_WINDOW else None


@dataclass
class Prose:
    """One line of running text, of any length."""

    style: str = ""
    markup: bool = True
    _source: str = ""
    _last_row: Text = field(default_factory=Text)

    def add(self, text: str, width: int) -> list[Text]:
        """The rows that no later text can change."""
        rows = []
        self._source += text.replace("\t", "    ")
        while len(self._source) > WINDOW and (end := _end_of_window(self._source)):
            rows += self._lay_out(self._source[:end], width)
            self._source = self._source[end:]
        return rows

    def end(self, width: int, unfinished: bool = False) -> list[Text]:
        source = _closed(self._source) if unfinished and self.markup else self._source
        return [*self._lay_out(source, width), self._last_row]

    def _lay_out(self, source: str, width: int) -> list[Text]:
        text = _styled(source, self.style) if self.markup else source
        *rows, self._last_row = wrap(self._last_row + text, width)
        if len(self._last_row) > _WIDEST_WINDOW:  # spaces or accents, which never wrap
            rows, self._last_row = [*rows, self._last_row], Text()
        return rows


_CELL = re.compile(r"((?:\\.|`[^`]*`|[^|])*)\|")
_DELIMITER = re.compile(r":?-+:?")
_LINE_BREAK = re.compile(r"(?<!`)<br ?/?>(?!`)")
_SAMPLE_CELLS = 200
_SAMPLE_WIDTH = 8000
_GUTTER = "  "
_NARROWEST_COLUMN = 8
_WIDEST_UNBROKEN_WORD = 20


def _cells_of(line: str) -> list[str]:
    cells = [cell.strip() for cell in _CELL.findall(line.strip().removeprefix("|") + "|")]
    return cells[:-1] if len(cells) > 1 and not cells[-1] else cells


def _styled_cell(cell: str, style: str = "") -> Text:
    return _styled(_LINE_BREAK.sub(" ", cell).replace("\\|", "|"), style)


class Table:
    """A line with a bar in it, which heads a table if a delimiter row follows.

    The columns are sized by the first rows, so that the others need not wait.
    """

    def __init__(self, header: str) -> None:
        self._header = header
        self._titles = [_styled_cell(cell, "bold") for cell in _cells_of(header)]
        self._delimiters: list[str] = []
        self._widest = [max(1, title.cell_len) for title in self._titles]
        self._words = list(map(widest_word, self._titles))
        self._held: tuple[list[Text], ...] = ()
        self._begun = False

    def takes(self, line: str) -> bool:
        if self._delimiters:
            return True
        cells = _cells_of(line)
        return len(cells) == len(self._titles) and all(map(_DELIMITER.fullmatch, cells))

    def add(self, line: str, width: int) -> list[Text]:
        """The rows that no later line can change."""
        cells, count = _cells_of(line), len(self._titles)
        if not self._delimiters:
            self._delimiters = cells
            return []
        cells[count - 1 :] = [" | ".join(cells[count - 1 :])]  # a surplus is still shown
        record = [_styled_cell(cell) for cell in cells + [""] * (count - len(cells))]
        self._widest = list(map(max, self._widest, (cell.cell_len for cell in record)))
        self._words = list(map(max, self._words, map(widest_word, record)))
        self._held += (record,)
        held = len(self._held)
        is_sampled = held * count >= _SAMPLE_CELLS or held * sum(self._widest) >= _SAMPLE_WIDTH
        return self.flush(width) if self._begun or is_sampled else []

    def flush(self, width: int) -> list[Text]:
        records, begun = self._held, self._begun
        self._held, self._begun = (), True
        widths = self._column_widths(width)
        if not (self._delimiters and (widths or records or begun)):
            return wrap(_styled(self._header), width)
        if not widths:
            rows = [row for record in records for row in self._listed(record, width)]
            return rows if begun else rows[1:]
        if not begun:
            rule = [Text.styled("─" * column, "dim") for column in widths]
            records = (self._titles, rule, *records)
        return [row for record in records for row in self._in_columns(record, widths)]

    def _column_widths(self, width: int) -> list[int] | None:
        """The widest columns give way first. `None` if they would be too narrow to read."""
        room = width - len(_GUTTER) * (len(self._widest) - 1)
        for share in range(min(room, max(self._widest)), 0, -1):
            widths = [
                min(widest, max(share, _NARROWEST_COLUMN, min(word, _WIDEST_UNBROKEN_WORD)))
                for widest, word in zip(self._widest, self._words, strict=True)
            ]
            if sum(widths) <= room:
                return widths
        return None

    def _in_columns(self, record: list[Text], widths: list[int]) -> Iterator[Text]:
        for parts in zip_longest(*map(wrap, record, widths), fillvalue=Text()):
            row = Text()
            for part, width, delimiter in zip(parts, widths, self._delimiters, strict=True):
                spare = max(0, width - part.cell_len)
                left = spare // (1 + delimiter.startswith(":")) if delimiter.endswith(":") else 0
                row.append(" " * left).append(part).append(" " * (spare - left) + _GUTTER)
            yield row

    def _listed(self, record: list[Text], width: int) -> Iterator[Text]:
        """A blank row, then each cell after its column's title."""
        yield Text()
        for title, cell in zip(self._titles, record, strict=True):
            labelled = title + ": " + cell if title else cell
            first, *rest = wrap(labelled, max(2, width - len(_GUTTER)))
            yield first
            yield from (Text(_GUTTER) + row for row in rest)


# The colours are the terminal's own, which its owner has chosen to be legible on its background.
_TOKEN_STYLES = {
    Token: "",
    Comment: "dim",
    Comment.Preproc: "magenta",
    Generic.Deleted: "red",
    Generic.Heading: "bold",
    Generic.Inserted: "green",
    Generic.Prompt: "dim",
    Generic.Subheading: "cyan",
    Keyword: "magenta",
    Keyword.Type: "cyan",
    Name.Attribute: "cyan",
    Name.Builtin: "cyan",
    Name.Class: "bold blue",
    Name.Decorator: "yellow",
    Name.Function: "bold blue",
    Name.Tag: "bold blue",
    Name.Variable: "cyan",
    Number: "yellow",
    Operator.Word: "magenta",
    String: "green",
}
# A lexer cannot be resumed, so it is given the latest lines again: this many characters at most.
_CONTEXT = 1200
_CODE_BATCH = 50


class Code:
    """A fenced block of code, highlighted a few lines at a time."""

    def __init__(self, margin: str, fence: str, title: str) -> None:
        quotes, indent = margin.count("│"), len(margin) - len(margin.rstrip())
        # Models indent code less than its list item, and sometimes not at all.
        self.prefix = re.compile(rf"(?: *>){{{quotes}}} {{0,{indent}}}")
        self.closing_fence = re.compile(rf" {{0,3}}{fence}+\s*")
        language = re.split(r"[ :,{]", title)[0].lower()
        self._lexer = _lexer(language) if COLOURED and language else None
        self._context: tuple[str, ...] = ()
        self._held: tuple[str, ...] = ()

    def add(self, line: str) -> list[Text]:
        self._held += (line,)
        return self.flush() if len(self._held) >= _CODE_BATCH else []

    def flush(self) -> list[Text]:
        lines, self._held = self._held, ()
        if self._lexer and lines and max(map(len, lines)) <= _CONTEXT:
            source = self._context + lines
            rows, opening = _highlighted(self._lexer, source)
            if tuple(row.plain for row in rows) == source:  # a few lexers rewrite their input
                is_short = len("\n".join(source)) <= _CONTEXT
                self._context = source if is_short else source[opening : opening + 1]
                return rows[-len(lines) :]
        return list(map(Text, lines))


def _highlighted(lexer: Lexer, lines: tuple[str, ...]) -> tuple[list[Text], int]:
    """The rows, and where the last one that begins outside any string or comment is, or will be."""
    rows, opening = [Text()], 0
    for kind, text in lexer.get_tokens("\n".join(lines) + "\n"):
        lineage = kind.split()
        style = next(_TOKEN_STYLES[part] for part in reversed(lineage) if part in _TOKEN_STYLES)
        first, *others = text.split("\n")
        rows[-1].append(first, style)
        rows += [Text().append(other, style) for other in others]
        if others and String not in lineage and Comment.Multiline not in lineage:
            opening = len(rows) - 1
    return rows[:-1], opening


@lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, startinline=True)
    except ClassNotFound:
        return None
