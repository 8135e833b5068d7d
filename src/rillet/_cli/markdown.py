"""An answer as Markdown, laid out and drawn as it arrives. Loaded only if stdout is a terminal."""

import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import copy
from queue import Empty, SimpleQueue
from typing import Self

from rich.cells import cell_len
from rich.text import Text

from .display import Bookmark, Display, strip_controls
from .markup import WINDOW, Code, Prose, Table
from .terminal import TICK_SECONDS, Screen, borrowed, silent_keys, status_rows, width_of, wrap

_FRAME_SECONDS = 1 / 60


class MarkdownDisplay(Display):
    """One thread does all the laying out and drawing.

    Ctrl-C strikes another, so it cannot leave half a frame; and a burst of deltas costs one frame,
    while the last of them still waits for no other.
    """

    def __init__(self) -> None:
        super().__init__()
        self._screen = Screen()
        self._layout = MarkdownLayout(width_of(sys.stdout))
        self._changes: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        """To the layout. `None` follows the last."""
        self._may_draw = threading.Semaphore(0)
        self._failure: Exception | None = None
        self._painter = threading.Thread(target=self._paint, name="rillet-markdown", daemon=True)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(silent_keys(sys.stdout))
        self._cleanup.enter_context(borrowed(self._may_draw.release, self._stop_drawing))
        self._painter.start()
        return self

    def __exit__(self, raised: object = None, *_: object) -> None:
        with self._cleanup:
            self.end_text()
            self._changes.put(None)
            self._painter.join()
        if self._failure and not raised:
            raise self._failure

    def text(self, piece: str) -> None:
        if self._failure:
            raise self._failure
        self.status(None)
        self._write(self._controls.feed(piece))

    def end_text(self) -> None:
        self._write(self._controls.flush())
        self._changes.put(self._layout.end)

    end_paragraph = end_text

    def restart(self, bookmark: Bookmark, label: str) -> None:
        self.end_text()
        self._changes.put(lambda: self._layout.note(f"── {label} ──", "yellow"))
        if not self._is_same_file:
            self.note(label)

    def note(self, line: str, style: str = "dim") -> None:
        if self._is_same_file:
            self._changes.put(lambda: self._layout.note(strip_controls(line), style))
        else:
            super().note(line)

    def _has_status_line(self) -> bool:
        return True

    def _write(self, text: str) -> None:
        self._changes.put(lambda: self._layout.feed(text))

    def _stop_drawing(self) -> None:
        self._may_draw.acquire()
        self._screen.release()

    def _paint(self) -> None:
        layout = self._layout
        try:
            while self._apply_changes():
                self._draw(layout.take_settled(), layout.draft() + status_rows(self, layout.width))
                if self._changes.empty():
                    time.sleep(_FRAME_SECONDS)
            self._draw(layout.take_settled(), [])
        except Exception as error:
            self._failure = error

    def _draw(self, settled: list[Text], live: list[Text]) -> None:
        with self._may_draw:
            self._screen.draw(settled, live)

    def _apply_changes(self) -> bool:
        """Wait a tick at most for the first, and work for a frame at most. False after the last."""
        with suppress(Empty):
            change = self._changes.get(timeout=TICK_SECONDS)
            self._layout.width = width_of(sys.stdout)
            deadline = time.monotonic() + _FRAME_SECONDS
            while change:
                change()
                if time.monotonic() > deadline:
                    return True
                change = self._changes.get_nowait()
            return False
        return True


_RULE = r"([-*_])(?: *\1){2,} *$"
# The marks of the quotes and list items that a line is inside, and its indentation.
_PREFIX = re.compile(rf"(?:[ >]|(?!{_RULE})(?:[-*+]|[0-9]{{1,9}}[.)]) )*")
_INDENT = re.compile(" *")
_MARGIN = str.maketrans(">-*+", "│•••")
_FENCE = re.compile(r"( *)(`{3,}(?!.*`)|~{3,}) *(.*)")
_HEADING = re.compile(r"(#{1,6}) +")
_HEADING_STYLES = {"#": "bold underline magenta", "##": "bold magenta"}
_LONGEST_LINE = 4000  # of code or of a table. A longer one is shown as it comes, unformatted.


class MarkdownLayout:
    """Markdown to rows, in time linear in its length.

    Rows are either settled, and handed over once, or part of the draft: what would follow if the
    text ended here. All state is bounded, and is replaced rather than changed in place, so the
    draft is made by ending a shallow copy. Unlike CommonMark, a line break in a paragraph is kept,
    and so is a line's indentation, which leaves no nesting to keep track of.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self._settled: list[Text] = []
        self._line = ""  # until it has ended, or is long enough to show its kind
        self._margin = ""  # of the next row
        self._item_indent = 0  # of the text of the latest list item
        self._prose: Prose | None = None
        self._code: Code | None = None
        self._table: Table | None = None
        self._notes: tuple[Text, ...] = ()
        self._gap: Text | None = None  # a blank row, if another row follows
        self._last_was_note: bool | None = None

    def feed(self, text: str) -> None:
        for number, line in enumerate(text.split("\n")):
            if number:
                self._end_line()
            for start in range(0, len(line), WINDOW):
                self._extend_line(line[start : start + WINDOW])

    def note(self, line: str, style: str) -> None:
        """A line that is not the answer's. It waits for the end of a line, table or code block."""
        self._notes += tuple(wrap(Text.styled(line.expandtabs(4).rstrip(), style), self.width))
        self._settle_notes()

    def end(self, *, unfinished: bool = False) -> None:
        """Settle everything. Text may follow, as a new document."""
        if self._line or self._prose:
            self._end_line(unfinished)
        self._end_block()
        self._settle_notes()
        self._item_indent, self._gap = 0, None if self._last_was_note else Text()

    def take_settled(self) -> list[Text]:
        self._settle_code()
        rows, self._settled = self._settled, []
        return rows

    def draft(self) -> list[Text]:
        twin = copy(self)
        twin._settled = []
        twin._prose, twin._code = copy(self._prose), copy(self._code)
        twin._table = copy(self._table)
        if not self._line.strip("`~*|:-> "):  # so that half a fence or delimiter does not flash by
            twin._line = ""
        twin.end(unfinished=True)
        return twin._settled

    def _extend_line(self, text: str) -> None:
        if self._prose:
            self._emit_nested(self._prose.add(text, self._room))
            return
        self._line += text
        longest = _LONGEST_LINE if self._code or "|" in self._line[:WINDOW] else WINDOW
        if len(self._line) > longest:
            line, self._line = self._line, ""
            self._begin_line(line[:longest].expandtabs(4), whole=False)
            self._extend_line(line[longest:])

    def _end_line(self, unfinished: bool = False) -> None:
        if not self._prose:
            line, self._line = self._line, ""
            self._begin_line(line.expandtabs(4), whole=True)
        if prose := self._prose:
            self._prose = None
            self._emit_nested(prose.end(self._room, unfinished))
        self._settle_notes()

    def _begin_line(self, line: str, whole: bool) -> None:
        if self._code and (found := self._code.prefix.match(line)):
            self._add_code(self._code, line[found.end() :], whole)
            return
        indent = len(line) - len(line.lstrip(" "))
        quotes = self._margin.replace("│", ">").rstrip()
        row = line.removeprefix(quotes)
        is_row = whole and "|" in line and line.startswith(quotes) and indent >= self._item_indent
        if self._table and is_row and self._table.takes(row):
            self._emit_nested(self._table.add(row, self._room))
            return
        is_verbatim = indent >= self._item_indent + 4
        margin, line = _split_margin(line, self.width // 2, is_verbatim)
        begins_item = margin != _hanging(margin)
        self._end_block()
        self._margin = margin
        if whole and not line.strip() and not begins_item:
            self._gap = Text(margin.rstrip())
            return
        self._item_indent = len(margin) if begins_item else min(self._item_indent, indent)
        if whole and (fence := _FENCE.fullmatch(line)):
            self._code = Code(_hanging(margin) + fence[1], fence[2], fence[3])
            self._emit_rule(fence[3].strip())
        elif is_verbatim:
            self._begin_prose(Prose(markup=False), line)
        elif whole and re.match(_RULE, line):
            self._emit_rule()
        elif heading := _HEADING.match(line):
            self._begin_prose(Prose(_HEADING_STYLES.get(heading[1], "bold")), line[heading.end() :])
        elif whole and "|" in line and not begins_item:
            self._table = Table(line)
        else:
            self._begin_prose(Prose(), line)

    def _begin_prose(self, prose: Prose, text: str) -> None:
        self._prose = prose
        self._extend_line(text)

    def _add_code(self, code: Code, line: str, whole: bool) -> None:
        if not whole:
            self._settle_code()
            self._begin_prose(Prose(markup=False), line)
        elif code.closing_fence.fullmatch(line):
            self._end_block()
        else:
            self._emit(code.add(line))

    def _settle_code(self) -> None:
        # So that it can be copied, code has no margin, and wrapping is left to the terminal.
        if self._code:
            self._emit(self._code.flush())

    def _end_block(self) -> None:
        if self._code:
            self._settle_code()
            self._emit_rule()
        elif self._table:
            self._emit_nested(self._table.flush(self._room))
        self._code = self._table = None

    def _settle_notes(self) -> None:
        if not (self._line or self._prose or self._code or self._table):
            rows, self._notes = list(self._notes), ()
            self._emit(rows, note=True)

    @property
    def _room(self) -> int:
        return max(2, self.width - len(self._margin))

    def _emit_rule(self, title: str = "") -> None:
        start = f"── {title} " if title else ""
        self._emit_nested([Text.styled(start + "─" * (self._room - cell_len(start)), "dim")])

    def _emit_nested(self, rows: list[Text]) -> None:
        for row in rows:
            row = Text(self._margin).append(row)
            row.rstrip()
            self._emit([row])
            self._margin = _hanging(self._margin)

    def _emit(self, rows: list[Text], *, note: bool = False) -> None:
        if not rows:
            return
        if self._last_was_note is (not note):
            self._settled.append(Text())
        elif self._last_was_note is False and self._gap is not None:
            self._settled.append(self._gap)
        self._settled += rows
        self._gap, self._last_was_note = None, note


def _split_margin(line: str, widest: int, is_verbatim: bool) -> tuple[str, str]:
    """The margin of the line's first row, and the rest of the line."""
    found = (_INDENT if is_verbatim else _PREFIX).match(line, endpos=widest)
    prefix = found[0] if found else ""
    return prefix.translate(_MARGIN), line[len(prefix) :]


def _hanging(margin: str) -> str:
    """The margin of the later rows, which keeps only the bars of quotes."""
    return re.sub("[^│]", " ", margin)
