"""Emphasis, code and links within a line."""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline

from ..sanitize import strip_controls
from ..terminal.rows import BOLD, COLOURED, CYAN, DIM, ITALIC, STRUCK, UNDERLINE, Row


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
_STYLES = {"strong": BOLD, "em": ITALIC, "s": STRUCK, "a": UNDERLINE}

# CommonMark sees no emphasis where a mark has punctuation on one side and a letter on the other,
# as is usual in Chinese. A noncharacter, taken out again later, stands in for a letter.
_FILLER = "\ufdd0"
_NEEDS_FILLER = re.compile(r"(?<=[，。；：！？）」』》】”])(?=\*\*\w)|(?<=\w\*\*)(?=[（「『《【“])")

_MARK = re.compile(
    r"\\\S|`+|\*{1,3}|~~|\]\(|[\[\])_]| (?=\S)|(?<=[\u3040-\u9fff])(?=[\u3040-\u9fff])"
)


def styled(source: str, style: str = "") -> Row:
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


def closed(source: str) -> str:
    """An unfinished line as it will probably end, so that its marks do not flash by."""
    source = source.rstrip(" ")
    if not source.strip("*`~ "):
        return source
    source = source.rstrip("*`~ ")
    still_open = [marks for _, marks in _scan(source + " .")][-1]
    return source + "".join(mark for mark in reversed(still_open) if mark[0] in "*`~")


def last_gap(source: str) -> int:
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
