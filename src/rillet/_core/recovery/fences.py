"""Markdown's code fences, as far as joining a cut answer needs to know them."""

import re

_FENCE_LINE = re.compile(r"^[ \t]*(`{3,}+|~{3,}+)([^`\n]*)$", re.MULTILINE)
OPENING_LINE = re.compile(r"(?:`{3,}+|~{3,}+)[\w+#.-]{0,30}[ \t]*\r?\n")
UNFINISHED_OPENING_LINE = re.compile(r"[`~]{1,10}[\w+#.-]{0,30}[ \t\r]{0,10}")


def open_fence(text: str) -> str | None:
    """The marks, such as three backticks, of the code block that is open at the end of `text`."""
    fence = None
    for marks, language in _FENCE_LINE.findall(text):
        if fence is None:
            fence = marks
        elif marks.startswith(fence) and not language.strip():
            fence = None
    return fence


def reopens(fence: str, last_line: str, more: str) -> bool:
    """Whether `more`, which follows `last_line`, names a language again before `fence` closes."""
    text, marks = last_line + more, re.escape(fence)
    closing = re.search(rf"^[ \t]*{marks}{fence[0]}*\s*?\n", text, re.MULTILINE)
    end = closing.start() if closing else len(text)
    return bool(re.search(rf"{marks}\w", text[len(last_line) : end]))
