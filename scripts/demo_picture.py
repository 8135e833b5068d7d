"""Run `rillet demo` on a pseudo-terminal, and save the screen that it leaves as docs/demo.svg.

It needs the `test` extra, for the terminal emulator.
"""

import os
import subprocess
import sys
import termios
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import pyte

PICTURE = Path(__file__).parent.parent / "docs" / "demo.svg"
COLUMNS, ROWS = 96, 60
FONT_SIZE, CELL_WIDTH, CELL_HEIGHT, MARGIN = 14, 8.4, 19, 18
BACKGROUND = "#15191f"
COLOURS = {
    "default": "#dfe4ea",
    "brightblack": "#8b949e",
    "red": "#f47067",
    "green": "#7ccf8a",
    "brown": "#e3b341",
    "blue": "#6cb6ff",
    "magenta": "#d2a8ff",
    "cyan": "#6fd0dd",
}
DIM, GREY = 2, 90


class Screen(pyte.Screen):
    def select_graphic_rendition(self, *attrs: int, **options: Any) -> None:
        """pyte has no dim text."""
        super().select_graphic_rendition(*(GREY if a == DIM else a for a in attrs), **options)


def run_demo() -> Screen:
    screen = Screen(COLUMNS, ROWS)
    stream = pyte.ByteStream(screen)
    stream.feed(b"$ rillet demo\r\n")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (ROWS, COLUMNS))
    demo = subprocess.Popen(
        [sys.executable, "-m", "rillet", "demo"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm-256color", "NO_COLOR": "", "PYTHONUTF8": "1"},
    )
    os.close(theirs)
    with suppress(OSError):  # how Linux says that the other side has closed
        while data := os.read(ours, 1 << 16):
            stream.feed(data)
    os.close(ours)
    if demo.wait():
        sys.exit("The demo failed:\n" + "\n".join(screen.display).rstrip())
    return screen


def elements(screen: Screen, row: int) -> Iterator[str]:
    """Each run of one style, held to its cells whatever font the viewer has."""
    cells = [screen.buffer[row][column] for column in range(len(screen.display[row].rstrip()))]
    column = 0
    for (colour, bold), run in groupby(cells, lambda cell: (cell.fg, cell.bold)):
        text = "".join(cell.data for cell in run)
        if text.strip():
            weight = ' font-weight="bold"' if bold else ""
            x, y = MARGIN + column * CELL_WIDTH, MARGIN + FONT_SIZE + row * CELL_HEIGHT
            yield (
                f'<text x="{x:.1f}" y="{y}"'
                f' textLength="{len(text) * CELL_WIDTH:.1f}" fill="{COLOURS[colour]}"{weight}>'
                + escape(text).replace(" ", "\N{NO-BREAK SPACE}")
                + "</text>"
            )
        column += len(text)


def picture(screen: Screen) -> str:
    rows = screen.cursor.y
    width, height = round(2 * MARGIN + COLUMNS * CELL_WIDTH), 2 * MARGIN + rows * CELL_HEIGHT
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" font-size="{FONT_SIZE}"'
        ' font-family="Menlo, Consolas, DejaVu Sans Mono, monospace">',
        "<title>rillet demo in a terminal</title>",
        f'<rect width="100%" height="100%" rx="8" fill="{BACKGROUND}"/>',
        *(element for row in range(rows) for element in elements(screen, row)),
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    PICTURE.write_text(picture(run_demo()), encoding="utf-8")
