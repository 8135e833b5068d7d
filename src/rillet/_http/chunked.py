"""Reads the plain chunks of an HTTP body without the general parser.

A server sends one chunk for each event, and the general parser spends more on a chunk than rillet
does on its event. That parser still gets everything else: the last chunk, trailers, chunk
extensions and malformed sizes.
"""

import re
from collections.abc import Callable, Generator

import httpcore2

# Both begin with the line break that ends the chunk before.
_SIZE_LINE = re.compile(rb"\r\n([1-9a-fA-F][0-9a-fA-F]{0,7})\r\n").match
_START_OF_SIZE_LINE = re.compile(rb"\r?|\r\n([1-9a-fA-F][0-9a-fA-F]{0,7}\r?)?").fullmatch


def read_plain_chunks(receive: Callable[[], bytes]) -> Generator[bytes, None, bytes]:
    """Yields the content that each `receive()` brings, without waiting for a chunk to end.

    Returns the bytes that it has received and left for the parser. They begin at a chunk's size.
    """
    data, missing = b"\r\n", 0
    while received := receive():
        data += received
        pieces, end = [data[:missing]], missing
        while line := _SIZE_LINE(data, end):
            start = line.end()
            end = start + int(line[1], 16)
            pieces.append(data[start:end])
        data, missing = data[end:], max(end - len(data), 0)
        if content := b"".join(pieces):
            yield content
        if data and not _START_OF_SIZE_LINE(data):
            if not data.startswith(b"\r\n"):
                raise httpcore2.RemoteProtocolError("a chunk is longer than its stated size")
            break
    return data[2:]
