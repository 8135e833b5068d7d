"""The verdict on a tool call's input."""

import json
import math
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from .._json import MAX_INPUT_DEPTH, Json, nests_deeper
from .partial_json import InputPreview

Status = Literal["complete", "truncated", "invalid"]

_EXCERPT_LENGTH = 200
# Read in slices, so that the changes of a huge input never pile up.
_SLICE = 1 << 16


class ToolInput:
    """A parsed input. `input` is set only where `status` is "complete"."""

    def __init__(self, raw_input: str, value: Json | None = None) -> None:
        """Without `value`, the text is only examined when someone asks what is wrong with it."""
        self.raw_input = raw_input
        self.input = value

    @cached_property
    def _examined(self) -> tuple[Json | None, str | None]:
        preview = InputPreview()
        for start in range(0, len(self.raw_input), _SLICE):
            preview.feed(self.raw_input[start : start + _SLICE])
        return preview.value, preview.problem

    @property
    def status(self) -> Status:
        if self.input is not None:
            return "complete"
        return "invalid" if self._examined[1] else "truncated"

    @property
    def repaired_input(self) -> Json | None:
        """For a truncated input, what closing its open strings and brackets gives."""
        return self._examined[0] if self.status == "truncated" else None

    @property
    def reason(self) -> str | None:
        """Why the input is not complete."""
        if self.input is not None:
            return None
        return self._examined[1] or "it was cut off before its end"

    @property
    def excerpt(self) -> str | None:
        """The first 200 characters of an input that is not complete, for a log."""
        return self.raw_input[:_EXCERPT_LENGTH] if self.input is None else None

    def __repr__(self) -> str:
        if self.input is not None:
            return f"ToolInput(status='complete', input={self.input!r})"
        return (
            f"ToolInput(status={self.status!r}, reason={self.reason!r}, excerpt={self.excerpt!r})"
        )


def parse_tool_input(fragments: Iterable[str]) -> ToolInput:
    """Join the fragments of a finished call and parse them strictly. Never raises on bad JSON.

    No text at all is a call without arguments.
    """
    raw = fragments if isinstance(fragments, str) else "".join(fragments)
    if not raw.strip(" \t\r\n"):
        return ToolInput(raw, {})
    try:
        value = json.loads(raw, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError):
        return ToolInput(raw)
    acceptable = isinstance(value, dict) and not nests_deeper(value, MAX_INPUT_DEPTH)
    return ToolInput(raw, value if acceptable else None)


def _finite(text: str) -> float:
    """An infinity, such as 1e999 would become, could not be sent back in the history."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number
