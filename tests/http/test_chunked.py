"""With the plain chunks read ahead of it, the HTTP parser gives the same body and the same end."""

import random
from collections import deque

import h11
import httpcore2
import pytest

from rillet._http.chunked import read_plain_chunks

SIZE_LINES = [*[b"%x\r\n"] * 20, b"%X\r\n", b"%04x\r\n", b"%x;name=value\r\n", b"%x \r\n"]
PARTS = [b"data", b"\r\n", b"\n", b"0\r\n\r\n", b"2\r\nab\r\n", b"HTTP/1.1", b"x" * 20]


def parsed(reads):
    """The body, and how it ended."""
    parser = h11.Connection(h11.CLIENT)
    parser.send(h11.Request(method="GET", target="/", headers=[("host", "test")]))
    parser.receive_data(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
    body = b""
    try:
        for data in filter(None, reads):
            parser.receive_data(data)
            while (event := parser.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.EndOfMessage):
                    return body, "whole"
                body += getattr(event, "data", b"")
    except h11.RemoteProtocolError:
        pass
    return body, "broken"


def read_ahead_and_parsed(reads):
    waiting, body = deque(reads), b""

    def receive():
        assert body == parsed(reads[: len(reads) - len(waiting)])[0], "something was held back"
        return waiting.popleft() if waiting else b""

    chunks = read_plain_chunks(receive)
    try:
        while True:
            body += next(chunks)
    except StopIteration as stop:
        rest, ending = parsed([stop.value, *waiting])
        return body + rest, ending
    except httpcore2.RemoteProtocolError:
        return body, "broken"


def random_body(rng):
    chunks = [b"".join(rng.choices(PARTS, k=rng.randint(1, 5))) for _ in range(rng.randint(0, 8))]
    body = bytearray().join(rng.choice(SIZE_LINES) % len(c) + c + b"\r\n" for c in chunks)
    body += rng.choice([b"0\r\n\r\n", b"0\r\ntrailer: 1\r\n\r\n"])
    if rng.random() < 0.2:
        body[rng.randrange(len(body))] = rng.choice(b"0f\r\nx")
    if rng.random() < 0.2:
        del body[rng.randrange(len(body)) :]
    return bytes(body)


@pytest.mark.parametrize(("longest_read", "runs"), [(3, 15), (60, 200), (400, 400)])
def test_nothing_is_changed_or_delayed(longest_read, runs):
    rng = random.Random(longest_read)
    for _ in range(runs):
        rest, reads = random_body(rng), []
        while rest:
            size = rng.randint(1, longest_read)
            reads.append(rest[:size])
            rest = rest[size:]
        assert read_ahead_and_parsed(reads) == parsed(reads)


def test_the_chunks_of_one_read_come_as_one():
    chunks = read_plain_chunks(lambda: b"2\r\nab\r\n" * 100 + b"0\r\n\r\n")
    assert list(chunks) == [b"ab" * 100]
