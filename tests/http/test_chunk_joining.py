"""After any read, the HTTP parser has the same body with the joiner as without it."""

import random

import h11
import pytest

from rillet._http.chunks import ChunkJoiner

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
HEADS = [
    *[HEAD] * 4,
    HEAD.replace(b"\r", b""),
    b"HTTP/1.1 100 Continue\r\n\r\n" + HEAD,
    b"HTTP/1.1 200 OK\r\n\r\n",
]
SIZE_LINES = [*[b"%x\r\n"] * 20, b"%X\r\n", b"%04x\r\n", b"%x;name=value\r\n", b"%x \r\n"]
PARTS = [b"data", b"\r\n", b"\n", b"0\r\n\r\n", b"2\r\nab\r\n", b"HTTP/1.1", b"x" * 20]


class Parser:
    def __init__(self, joiner=None):
        self.body, self.pieces, self.ending = b"", 0, None
        self._joiner = joiner
        self._h11 = h11.Connection(h11.CLIENT)
        self._h11.send(h11.Request(method="GET", target="/", headers=[("host", "test")]))

    def read(self, data):
        while data:
            if given := self._joiner.feed(data) if self._joiner else data:
                self.parse(given)
            data = self._joiner and self._joiner.take_held()

    def parse(self, data):
        self._h11.receive_data(data)
        try:
            while not self.ending and (event := self._h11.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Response) and self._joiner:
                    self._joiner.begin_body(b"transfer-encoding" in dict(event.headers))
                elif isinstance(event, h11.Data):
                    self.body, self.pieces = self.body + event.data, self.pieces + 1
                elif isinstance(event, h11.EndOfMessage):
                    self.ending = "whole"
        except h11.RemoteProtocolError:
            self.ending = "broken"


def random_response(rng):
    chunks = [b"".join(rng.choices(PARTS, k=rng.randint(1, 5))) for _ in range(rng.randint(0, 12))]
    body = bytearray().join(rng.choice(SIZE_LINES) % len(c) + c + b"\r\n" for c in chunks)
    body += rng.choice([b"0\r\n\r\n", b"0\r\ntrailer: 1\r\n\r\n"])
    if rng.random() < 0.2:
        body[rng.randrange(len(body))] = rng.choice(b"0f\r\nx")
    if rng.random() < 0.2:
        del body[rng.randrange(len(body)) :]
    return rng.choice(HEADS) + body


@pytest.mark.parametrize("longest_read", [3, 60, 400])
def test_joining_changes_and_delays_nothing(longest_read):
    rng = random.Random(longest_read)
    for _ in range(1000):
        rest = random_response(rng)
        plain, joined = Parser(), Parser(ChunkJoiner())
        while rest:
            size = rng.randint(1, longest_read)
            data, rest = rest[:size], rest[size:]
            plain.read(data)
            joined.read(data)
            assert joined.body == plain.body
        plain.parse(b"")
        joined.parse(b"")
        assert joined.ending == plain.ending


def test_the_chunks_of_one_read_reach_the_parser_as_one():
    parser = Parser(ChunkJoiner())
    parser.read(HEAD + b"2\r\nab\r\n" * 100 + b"0\r\n\r\n")
    assert (parser.body, parser.pieces, parser.ending) == (b"ab" * 100, 1, "whole")
