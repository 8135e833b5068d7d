"""Joins the HTTP chunks that one socket read holds, before the HTTP parser sees them.

A server sends a chunk for each event, and the parser spends several times more on a chunk than
rillet does on its event. Nothing waits for more bytes, and the parser still judges the framing:
from the first thing that is not a plain chunk, the rest of the response passes untouched.
"""

import re

_HEAD_END = re.compile(rb"\n\r?\n")
_SIZE_LINE = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,7})\r\n").match
_UNFINISHED_SIZE_LINE = re.compile(rb"[0-9a-fA-F]{0,8}\r?").fullmatch


class ChunkJoiner:
    """For one response."""

    def __init__(self) -> None:
        self._after_head = b""
        self._at_body = False  # whether the parser has had a whole head and nothing after it
        self._in_body = False
        self._joining = False
        self._unfinished_line = b""
        self._rest_of_chunk = 0

    def begin_body(self, chunked: bool) -> None:
        """The parser has read the head."""
        self._in_body, self._joining = True, chunked and self._at_body

    def take_held(self) -> bytes:
        """What came with the head. Feed it before reading the socket again."""
        held, self._after_head = self._after_head, b""
        return held

    def feed(self, data: bytes) -> bytes:
        """Bytes that mean the same. Empty if `data` holds only the start of a chunk's size."""
        if self._joining:
            return self._join(self._unfinished_line + data)
        if not self._in_body:
            end = _HEAD_END.search(data) if data.startswith(b"HTTP/") else None
            self._at_body = end is not None
            if end:
                data, self._after_head = data[: end.end()], data[end.end() :]
        return data

    def _join(self, data: bytes) -> bytes:
        start = at = self._rest_of_chunk
        pieces = []
        while line := _SIZE_LINE(data, at):
            begin = line.end()
            end = begin + int(line[1], 16)
            if data[end : end + 2] != b"\r\n":
                break
            pieces.append(data[begin:end])
            at = end + 2
        tail = data[at:]
        self._unfinished_line, self._rest_of_chunk = b"", max(at - len(data), 0)
        if line and end + 2 > len(data):
            self._rest_of_chunk = end + 2 - len(data)
        elif _UNFINISHED_SIZE_LINE(tail):
            self._unfinished_line, tail = tail, b""
        else:
            self._joining = False
        if len(pieces) < 2:
            return data[:at] + tail
        joined = b"".join(pieces)
        return b"%b%x\r\n%b\r\n%b" % (data[:start], len(joined), joined, tail)
