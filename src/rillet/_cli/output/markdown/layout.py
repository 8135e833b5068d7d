"""Markdown to rows, as it arrives, in time linear in its length.

Rows are either settled, and handed over once, or part of the draft: what would follow if the text
ended here. All state is bounded, and is replaced rather than changed in place, so the draft is
made by ending a shallow copy. Unlike CommonMark, a line break in a paragraph is kept.
"""

import re
from copy import copy
from typing import NamedTuple

from rich.cells import cell_len

from ..terminal.rows import BOLD, DIM, MAGENTA, UNDERLINE, Row, trimmed, width_of
from .code import Highlighter
from .margins import RULE, Nesting, continued, margin_of, opened
from .prose import WINDOW, Prose
from .table import Table, cells_of, is_delimiter

_FENCE = re.compile(r"( *)(`{3,}(?!.*`)|~{3,}) *(.*)")
_HEADING = re.compile(r" {0,3}(#{1,6}) +")
_HEADING_STYLES = {1: BOLD + UNDERLINE + MAGENTA, 2: BOLD + MAGENTA}
_LONGEST_LINE = 4000  # of code or of a table. A longer one is shown as it comes, unformatted.
_CODE_BATCH = 50


class _Fence(NamedTuple):
    indent: int
    mark: str


class MarkdownLayout:
    def __init__(self, width: int) -> None:
        self.width = width
        self._settled: list[Row] = []
        self._line = ""
        self._long_line: Prose | None = None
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
        if self._line or self._long_line:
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
        twin._long_line, twin._table = copy(self._long_line), copy(self._table)
        twin._highlighter = copy(self._highlighter)
        twin.end()
        return twin._settled

    def _extend_line(self, text: str) -> None:
        if self._long_line:
            self._emit(self._long_line.add(text, self.width))
            return
        self._line += text
        must_be_whole = self._fence or "|" in self._line[:WINDOW]
        longest = _LONGEST_LINE if must_be_whole else WINDOW
        if len(self._line) > longest:
            line, self._line = self._line, ""
            self._begin_line(line[:longest].expandtabs(4), whole=False)
            self._extend_line(line[longest:])

    def _end_line(self) -> None:
        if not self._long_line:
            line, self._line = self._line, ""
            self._begin_line(line.expandtabs(4), whole=True)
        if prose := self._long_line:
            self._long_line = None
            self._emit(prose.end(self.width, unfinished=self._is_draft))
        self._settle_notes()

    def _begin_line(self, line: str, whole: bool) -> None:
        nesting, line = continued(line, self._nesting, in_code=bool(self._fence))
        if nesting == self._nesting and self._add_to_block(line, whole):
            return
        self._end_block()
        self._nesting, margin, line = opened(line, nesting, self.width)
        hanging = margin_of(self._nesting)
        if whole and not line.strip() and margin == hanging:
            self._gap = trimmed(hanging)
        elif whole and (fence := _FENCE.fullmatch(line)):
            self._fence = _Fence(len(fence[1]), fence[2])
            self._highlighter = Highlighter(re.split(r"[ :,{]", fence[3])[0])
            self._emit([margin + self._rule(fence[3].strip())])
        elif whole and RULE.fullmatch(line):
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
        self._long_line = prose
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
        elif closes and not mark.strip(fence.mark[0]) and indent < fence.indent + 4:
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
        return max(2, self.width - width_of(margin_of(self._nesting)))

    def _rule(self, title: str = "") -> Row:
        start = f"── {title} " if title else ""
        return [(start + "─" * (self._room - cell_len(start)), DIM)]

    def _emit_nested(self, rows: list[Row]) -> None:
        self._emit([margin_of(self._nesting) + row for row in rows])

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
        if not (self._line or self._long_line or self._fence or self._table or self._header):
            rows, self._notes = list(self._notes), ()
            self._emit(rows, note=True)
