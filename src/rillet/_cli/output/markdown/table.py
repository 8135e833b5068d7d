"""A table, whose columns are sized by its first rows so that the others need not wait."""

import re
from itertools import zip_longest

from ..terminal.rows import BOLD, DIM, Row, trimmed, widest_word, width_of, wrap
from .inline import styled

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
    def __init__(self, header: str, delimiter: str) -> None:
        self._header = [_styled(cell, BOLD) for cell in cells_of(header)]
        self._alignments = [*cells_of(delimiter), *[""] * len(self._header)]
        self._widest = [max(1, width_of(cell)) for cell in self._header]
        self._words = list(map(widest_word, self._header))
        self._held: tuple[list[Row], ...] = ()
        self._begun = False

    def add(self, line: str, width: int) -> list[Row]:
        """The rows that no later line can change."""
        cells, count = cells_of(line), len(self._header)
        cells[count - 1 :] = [" | ".join(cells[count - 1 :])]  # a surplus is still shown
        record = [_styled(cell) for cell in cells] + [[]] * (count - len(cells))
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


def _styled(cell: str, style: str = "") -> Row:
    return styled(_LINE_BREAK.sub(" ", cell).replace("\\|", "|"), style)
