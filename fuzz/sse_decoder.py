"""Fuzz the SSE decoder: any bytes, split anywhere, give the events that the WHATWG rules give.

Usage: python fuzz/sse_decoder.py -max_total_time=600
"""

import re
import sys
from codecs import BOM_UTF8
from itertools import cycle

import atheris

with atheris.instrument_imports(include=["rillet"]):
    from rillet._wire.sse import SSEDecoder

# A byte from 0xF0 up stands for one of these, which blind mutation would seldom spell.
_WORDS = (
    *(b"data", b"data:", b"data: ", b"\ndata: ", b"event", b"event:", b"event: ", b"id: "),
    *(b"\n\n", b"\r\n", b"\r\n\r\n", b"\r\r", b": ", BOM_UTF8, "é".encode(), b"\xff"),
)
_SPLITS = 4


def by_the_standard(stream):
    """A line at a time, sharing no code with the decoder."""
    *lines, _unfinished = re.split(rb"\r\n|\r|\n", stream.removeprefix(BOM_UTF8))
    frames, name, data = [], b"", []
    for line in lines:
        field, _, value = line.partition(b":")
        if not line:
            if data:
                frames.append((name, b"\n".join(data)))
            name, data = b"", []
        elif field == b"event":
            name = value.removeprefix(b" ")
        elif field == b"data":
            data.append(value.removeprefix(b" "))
    return frames


def decoded(stream, sizes):
    decoder, frames, at = SSEDecoder(), [], 0
    for size in cycle(sizes):
        frames += decoder.feed(stream[at : at + size])
        at += size
        if at >= len(stream):
            break
    return frames


def check(data):
    stream = re.sub(rb"[\xf0-\xff]", lambda byte: _WORDS[byte[0][0] - 0xF0], data[_SPLITS:])
    expected = by_the_standard(stream)
    for sizes in ([len(stream)], [*data[:_SPLITS], 1]):
        frames = decoded(stream, sizes)
        assert frames == expected, f"{stream!r} in chunks of {sizes} gave {frames}, not {expected}"


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-max_len=512", *sys.argv[1:]], check)
    atheris.Fuzz()
