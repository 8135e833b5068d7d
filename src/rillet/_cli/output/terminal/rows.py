"""Styled text, measured and wrapped in terminal cells."""

import os
import re
from collections.abc import Iterable
from itertools import accumulate

from rich.cells import cell_len, chop_cells

# A style is a run of SGR parameters, so styles combine by `+`. The colours are the terminal's
# own, which its owner has chosen to be legible on its background.
BOLD, DIM, ITALIC, UNDERLINE, STRUCK = "1;", "2;", "3;", "4;", "9;"
COLOURED = not os.environ.get("NO_COLOR")
RED, GREEN, YELLOW, BLUE, MAGENTA, CYAN = (f"{code};" * COLOURED for code in range(31, 37))

Span = tuple[str, str]
"""Text and its style."""
Row = list[Span]

# Chinese and Japanese have no spaces: a row may end after any character, but for punctuation.
_IDEOGRAPH = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_OPENING, _CLOSING = "（「『《【", "，。、；：！？）」』》】"
_WORD = re.compile(
    rf"((?:[{_OPENING}]*(?:[{_IDEOGRAPH}][,.;:!?)]*|[^ {_IDEOGRAPH}{_OPENING}{_CLOSING}]+)"
    rf"|[{_OPENING}]+)?[{_CLOSING}]*)( *)"
)


def text_of(row: Row) -> str:
    return "".join(text for text, _ in row)


def width_of(row: Row) -> int:
    return cell_len(text_of(row))


def widest_word(row: Row) -> int:
    return max(cell_len(word) for word, _ in _WORD.findall(text_of(row)))


def painted(row: Row) -> str:
    return "".join(f"\x1b[{style[:-1]}m{text}\x1b[0m" if style else text for text, style in row)


def trimmed(row: Row) -> Row:
    return _divide(row, [len(text_of(row).rstrip(" "))])[0]


def chop(row: Row, width: int) -> list[Row]:
    """Rows filled to the last cell, as the terminal itself would break them."""
    return _divide(row, accumulate(map(len, chop_cells(text_of(row), width)[:-1])))


def wrap(row: Row, width: int) -> list[Row]:
    """Rows broken between words. The spaces at a break stay, past the width if need be."""
    text, breaks, used = text_of(row), [], 0
    if cell_len(text) <= width:
        return [row]
    for found in _WORD.finditer(text):
        word, spaces = found.groups()
        size = cell_len(word)
        if used and word and used + size > width:
            breaks.append(found.start())
            used = 0
        if size > width:
            *full, last = chop_cells(word, width)
            breaks += [found.start() + end for end in accumulate(map(len, full))]
            size = cell_len(last)
        used += size + len(spaces)
    return _divide(row, breaks)


def _divide(row: Row, offsets: Iterable[int]) -> list[Row]:
    rows: list[Row] = [[]]
    breaks, position = iter(offsets), 0
    due = next(breaks, None)
    for text, style in row:
        start = 0
        while due is not None and due < position + len(text):
            if piece := text[start : due - position]:
                rows[-1].append((piece, style))
            rows.append([])
            start, due = due - position, next(breaks, None)
        rows[-1].append((text[start:], style))
        position += len(text)
    return rows
