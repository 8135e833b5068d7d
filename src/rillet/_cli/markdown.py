"""An answer as Markdown, laid out and drawn as it arrives. Loaded only if stdout is a terminal."""

import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import copy
from queue import Empty, SimpleQueue
from typing import NamedTuple, Self

from rich.cells import cell_len

from .display import Bookmark, Tone, strip_controls
from .markup import WINDOW, Highlighter, Prose, Table, cells_of, is_delimiter
from .terminal import (
    BOLD,
    DIM,
    MAGENTA,
    TICK_SECONDS,
    UNDERLINE,
    YELLOW,
    LiveDisplay,
    Row,
    Screen,
    around_suspension,
    silent_keys,
    trimmed,
    width_of,
    wrap,
)

_FRAME_SECONDS = 1 / 60
_TONES = {"quiet": DIM, "warning": YELLOW}


class MarkdownDisplay(LiveDisplay):
    """One thread does all the laying out and drawing.

    Ctrl-C strikes another, so it cannot leave half a frame; and a burst of deltas costs one frame,
    while the last of them still waits for no other.
    """

    def __init__(self) -> None:
        super().__init__()
        self._screen = Screen(sys.stdout)
        self._layout = MarkdownLayout(self._screen.width)
        self._over = False
        self._changes: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._drawing = threading.Lock()
        self._failure: Exception | None = None
        self._painter = threading.Thread(target=self._paint, name="rillet-markdown", daemon=True)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(silent_keys(sys.stdout))
        self._cleanup.callback(self._let_go)
        self._cleanup.enter_context(around_suspension(self._let_go, self._drawing.release))
        self._painter.start()
        return self

    def __exit__(self, raised: object = None, *_: object) -> None:
        with self._cleanup:
            self.end_text()
            self._changes.put(self._finish)
            self._painter.join()
        if self._failure and not raised:
            raise self._failure

    def text(self, piece: str) -> None:
        if self._failure:
            raise self._failure
        self.status(None)
        safe = self._controls.feed(piece)
        self._changes.put(lambda: self._layout.feed(safe))

    def end_text(self) -> None:
        rest = self._controls.flush()
        self._changes.put(lambda: self._layout.feed(rest))
        self._changes.put(self._layout.end)

    def end_paragraph(self) -> None:
        self.end_text()

    def restart(self, bookmark: Bookmark, label: str) -> None:
        self.end_text()
        self._add_note(f"── {label} ──", "warning")
        if not self._is_same_file:
            super().note(label)

    def note(self, line: str, tone: Tone = "quiet") -> None:
        if self._is_same_file:
            self._add_note(line, tone)
        else:
            super().note(line, tone)

    def show_paused(self, paused: bool) -> None:
        self._paused = paused
        self.status(None)

    def _add_note(self, line: str, tone: Tone) -> None:
        row = [(strip_controls(line).expandtabs(4), _TONES[tone])]
        layout = self._layout
        self._changes.put(lambda: layout.note(list(map(trimmed, wrap(row, layout.width)))))

    def _finish(self) -> None:
        self._over = True

    def _let_go(self) -> None:
        """No frame is drawn from now until the lock is released."""
        self._drawing.acquire()
        with suppress(OSError):  # the terminal may have gone
            self._screen.release()

    def _paint(self) -> None:
        try:
            while not self._over:
                self._apply_changes()
                settled, live = self._layout.take_settled(), self._layout.draft()
                if not self._over:
                    live += self._status_rows(self._layout.width)
                with self._drawing:
                    self._screen.draw(settled, live)
                if self._changes.empty() and not self._over:
                    time.sleep(_FRAME_SECONDS)
        except Exception as error:
            self._failure = error

    def _apply_changes(self) -> None:
        """Wait a tick at most for the first, and take others for a frame's time at most."""
        with suppress(Empty):
            change = self._changes.get(timeout=TICK_SECONDS)
            self._layout.width = self._screen.width
            deadline = time.monotonic() + _FRAME_SECONDS
            change()
            while time.monotonic() < deadline:
                self._changes.get_nowait()()


_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_QUOTE = re.compile(r" {0,3}> ?")
_ITEM = re.compile(r" {0,3}(?:[-*+]|(\d{1,9}[.)])) {1,4}")
_FENCE = re.compile(r"( *)(`{3,}(?!.*`)|~{3,}|(?:\$\$|\\\[)(?= *$)) *(.*)")  # code or maths
_HEADING = re.compile(r" {0,3}(#{1,6}) +")
_HEADING_STYLES = {1: BOLD + UNDERLINE + MAGENTA, 2: BOLD + MAGENTA}
_LONGEST_LINE = 4000  # of code or of a table. A longer one is shown as it comes, unformatted.
_CODE_BATCH = 50


class _Container(NamedTuple):
    """A quote or a list item that a line is inside."""

    indent: int | None
    """How far a list item's later lines are indented. `None` for a quote."""
    margin: str


Nesting = tuple[_Container, ...]


def _margin_of(nesting: Nesting) -> Row:
    return [(container.margin, "" if container.indent else DIM) for container in nesting]


def _continued(line: str, nesting: Nesting, *, in_code: bool = False) -> tuple[Nesting, str]:
    """Those of `nesting` that the line is still inside, and the rest of the line.

    Models indent less than CommonMark asks, and code in a list sometimes not at all.
    """
    for depth, container in enumerate(nesting):
        if container.indent:
            spaces = len(line) - len(line.lstrip(" "))
            if spaces < 2 and line.strip() and not in_code:
                return nesting[:depth], line
            line = line[min(spaces, container.indent) :]
        elif quote := _QUOTE.match(line):
            line = line[quote.end() :]
        else:
            return nesting[:depth], line
    return nesting, line


def _opened(line: str, nesting: Nesting, width: int) -> tuple[Nesting, Row, str]:
    """`nesting` with what the line begins; the line's own margin; and the rest of the line."""
    margin = _margin_of(nesting)
    while width_of(margin) < width // 2 and not _RULE.fullmatch(line):
        if found := _QUOTE.match(line):
            nesting += (_Container(None, "│ "),)
            margin.append(("│ ", DIM))
        elif found := _ITEM.match(line):
            marker = f"{found[1] or '•'} "
            nesting += (_Container(found.end(), " " * len(marker)),)
            margin.append((marker, ""))
        else:
            break
        line = line[found.end() :]
    return nesting, margin, line


class _Fence(NamedTuple):
    indent: int
    mark: str
    """The one that closes it."""


class MarkdownLayout:
    """Markdown to rows, in time linear in its length.

    Rows are either settled, and handed over once, or part of the draft: what would follow if the
    text ended here. All state is bounded, and is replaced rather than changed in place, so the
    draft is made by ending a shallow copy. Unlike CommonMark, a line break in a paragraph is kept.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self._settled: list[Row] = []
        self._line = ""
        self._prose: Prose | None = None
        self._nesting: Nesting = ()
        self._fence: _Fence | None = None
        self._highlighter = Highlighter("")
        self._code: tuple[str, ...] = ()
        self._header: str | None = None  # a line that heads a table if a delimiter row follows
        self._table: Table | None = None
        self._notes: tuple[Row, ...] = ()
        self._gap: Row | None = None
        self._last_was_note: bool | None = None
        self._is_draft = False

    def feed(self, text: str) -> None:
        for number, line in enumerate(text.split("\n")):
            if number:
                self._end_line()
            for start in range(0, len(line), WINDOW):
                self._extend_line(line[start : start + WINDOW])

    def note(self, rows: list[Row]) -> None:
        """Rows that are not the answer's. They wait for the end of a line, table or code block."""
        self._notes += tuple(rows)
        self._settle_notes()

    def end(self) -> None:
        """Settle everything. Text may follow, as a new document."""
        if self._line or self._prose:
            self._end_line()
        self._end_block()
        self._settle_notes()
        self._nesting, self._gap = (), None if self._last_was_note else []

    def take_settled(self) -> list[Row]:
        self._settle_code()
        rows, self._settled = self._settled, []
        return rows

    def draft(self) -> list[Row]:
        twin = copy(self)
        twin._settled, twin._is_draft = [], True
        twin._prose, twin._table = copy(self._prose), copy(self._table)
        twin._highlighter = copy(self._highlighter)
        twin.end()
        return twin._settled

    def _extend_line(self, text: str) -> None:
        if self._prose:
            self._emit(self._prose.add(text, self.width))
            return
        self._line += text
        must_be_whole = self._fence or "|" in self._line[:WINDOW]
        longest = _LONGEST_LINE if must_be_whole else WINDOW
        if len(self._line) > longest:
            line, self._line = self._line, ""
            self._begin_line(line[:longest].expandtabs(4), whole=False)
            self._extend_line(line[longest:])

    def _end_line(self) -> None:
        if not self._prose:
            line, self._line = self._line, ""
            self._begin_line(line.expandtabs(4), whole=True)
        if prose := self._prose:
            self._prose = None
            self._emit(prose.end(self.width, unfinished=self._is_draft))
        self._settle_notes()

    def _begin_line(self, line: str, whole: bool) -> None:
        nesting, line = _continued(line, self._nesting, in_code=bool(self._fence))
        if nesting == self._nesting and self._add_to_block(line, whole):
            return
        self._end_block()
        self._nesting, margin, line = _opened(line, nesting, self.width)
        hanging = _margin_of(self._nesting)
        if whole and not line.strip() and margin == hanging:
            self._gap = trimmed(hanging)
        elif whole and (fence := _FENCE.fullmatch(line)):
            self._fence = _Fence(len(fence[1]), fence[2].replace("[", "]"))
            self._highlighter = Highlighter(re.split(r"[ :,{]", fence[3])[0])
            self._emit([margin + self._rule(fence[3].strip())])
        elif whole and _RULE.fullmatch(line):
            self._emit([margin + self._rule()])
        elif heading := _HEADING.match(line):
            style = _HEADING_STYLES.get(len(heading[1]), BOLD)
            self._begin_prose(Prose(margin, hanging, style), line[heading.end() :])
        elif whole and "|" in line and margin == hanging:
            self._header = line
        else:
            self._begin_prose(Prose(margin, hanging, markup=not self._is_indented(line)), line)

    def _is_indented(self, line: str) -> bool:
        return line.startswith("    ") and not self._nesting

    def _begin_prose(self, prose: Prose, text: str) -> None:
        self._prose = prose
        self._emit(prose.add(text, self.width))

    def _add_to_block(self, line: str, whole: bool) -> bool:
        """Whether the line belongs to the open code block or table."""
        if self._fence:
            self._add_code(self._fence, line, whole)
        elif not (whole and "|" in line):
            return False
        elif self._table:
            self._emit_nested(self._table.add(line, self._room))
        elif self._header and self._completes_header(self._header, line):
            self._table, self._header = Table(self._header, line), None
        else:
            return False
        return True

    def _completes_header(self, header: str, line: str) -> bool:
        if self._is_draft:
            return not line.strip("|:- ")
        return is_delimiter(line) and len(cells_of(line)) == len(cells_of(header))

    def _add_code(self, fence: _Fence, line: str, whole: bool) -> None:
        indent = len(line) - len(line.lstrip(" "))
        mark = line.strip()
        closes = mark.startswith(fence.mark[: 1 if self._is_draft else None])
        line = line[min(indent, fence.indent) :]
        if not whole:
            self._settle_code()
            self._begin_prose(Prose([], [], markup=False), line)
        elif closes and not mark.strip(fence.mark) and indent < fence.indent + 4:
            self._end_block()
        else:
            self._code += (line,)
            if len(self._code) >= _CODE_BATCH:
                self._settle_code()

    def _settle_code(self) -> None:
        # So that it can be copied, code has no margin, and wrapping is left to the terminal.
        lines, self._code = list(self._code), ()
        self._emit(self._highlighter.rows(lines))

    def _end_block(self) -> None:
        if self._fence:
            self._settle_code()
            self._emit_nested([self._rule()])
        elif self._table:
            self._emit_nested(self._table.flush(self._room))
        elif self._header:
            prose = Prose([], [], markup=not self._is_indented(self._header))
            self._emit_nested(prose.add(self._header, self._room) + prose.end(self._room))
        self._fence = self._table = self._header = None

    @property
    def _room(self) -> int:
        return max(2, self.width - width_of(_margin_of(self._nesting)))

    def _rule(self, title: str = "") -> Row:
        start = f"── {title} " if title else ""
        return [(start + "─" * (self._room - cell_len(start)), DIM)]

    def _emit_nested(self, rows: list[Row]) -> None:
        self._emit([_margin_of(self._nesting) + row for row in rows])

    def _emit(self, rows: list[Row], *, note: bool = False) -> None:
        if not rows:
            return
        if self._last_was_note is (not note):
            self._settled.append([])
        elif self._last_was_note is False and self._gap is not None:
            self._settled.append(self._gap)
        self._settled += rows
        self._gap, self._last_was_note = None, note

    def _settle_notes(self) -> None:
        if not (self._line or self._prose or self._fence or self._table or self._header):
            rows, self._notes = list(self._notes), ()
            self._emit(rows, note=True)
