"""The quotes and list items that a line is inside, read from its beginning."""

import re
from typing import NamedTuple

from ..terminal.rows import DIM, Row, width_of

RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_QUOTE = re.compile(r" {0,3}> ?")
_ITEM = re.compile(r" {0,3}(?:[-*+]|(\d{1,9}[.)])) {1,4}")


class Container(NamedTuple):
    indent: int | None
    """How far a list item's later lines are indented. `None` for a quote."""
    margin: str


Nesting = tuple[Container, ...]


def margin_of(nesting: Nesting) -> Row:
    return [(container.margin, "" if container.indent else DIM) for container in nesting]


def continued(line: str, nesting: Nesting, *, in_code: bool = False) -> tuple[Nesting, str]:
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


def opened(line: str, nesting: Nesting, width: int) -> tuple[Nesting, Row, str]:
    """`nesting` with what the line begins; the line's own margin; and the rest of the line."""
    margin = margin_of(nesting)
    while width_of(margin) < width // 2 and not RULE.fullmatch(line):
        if found := _QUOTE.match(line):
            nesting += (Container(None, "│ "),)
            margin.append(("│ ", DIM))
        elif found := _ITEM.match(line):
            marker = f"{found[1] or '•'} "
            nesting += (Container(found.end(), " " * len(marker)),)
            margin.append((marker, ""))
        else:
            break
        line = line[found.end() :]
    return nesting, margin, line
