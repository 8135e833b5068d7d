"""One line of running text, of any length."""

from ..terminal.rows import Row, text_of, trimmed, width_of, wrap
from .inline import closed, last_gap, styled

# Source is parsed a window at a time, which keeps the cost of a frame constant. The window
# widens to take in markup that is still open, up to a point.
WINDOW = 240
_WIDEST_WINDOW = 8 * WINDOW


class Prose:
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
            end = last_gap(self._source[: self._window])
            if end < self._window // 4:
                if self._window < _WIDEST_WINDOW:
                    self._window *= 2
                    continue
                end = self._window
            rows += self._lay_out(self._source[:end], width)
            self._source, self._window = self._source[end:], WINDOW
        return rows

    def end(self, width: int, *, unfinished: bool = False) -> list[Row]:
        source = closed(self._source) if unfinished and self._markup else self._source
        return [*self._lay_out(source, width), self._with_margin(self._last_row)]

    def _lay_out(self, source: str, width: int) -> list[Row]:
        spans = styled(source, self._style) if self._markup else [(source, self._style)]
        room = max(2, width - width_of(self._hanging))
        *rows, self._last_row = wrap(self._last_row + spans, room)
        if len(text_of(self._last_row)) > _WIDEST_WINDOW:  # spaces or accents, which never wrap
            rows, self._last_row = [*rows, self._last_row], []
        return [self._with_margin(row) for row in rows]

    def _with_margin(self, row: Row) -> Row:
        margin, self._margin = self._margin, self._hanging
        return trimmed(margin + row)
