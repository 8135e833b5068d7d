"""The server's process. It prints its port, and ends when its standard input closes.

`rillet.testing` is not used: the server must cost little, and owe nothing to a contender.
"""

import asyncio
import json
import re
import sys
import time
from collections import defaultdict
from contextlib import suppress
from functools import cache

from .answers import DELTA_LENGTH, Block, blocks_of, events_of
from .job import Order

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_END = b"0\r\n\r\n"
_PROMPT = re.compile(r"\w+( \d+)+")


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


@cache
def _chunks(order: Order) -> list[bytes]:
    return _chunks_of(blocks_of(order))


def _chunks_of(blocks: list[Block]) -> list[bytes]:
    """One HTTP chunk for each event."""
    dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    events = events_of(blocks)
    return [_chunk(f"event: {e['type']}\ndata: {dump(e)}\n\n".encode()) for e in events]


def _last_texts(body: bytes) -> list[str]:
    """The prompt and, in a request to go on after a cut, the kept text and the instruction."""
    contents = [turn["content"] for turn in json.loads(body)["messages"][-3:]]
    texts = [c if isinstance(c, str) else c[-1].get("text", "") for c in contents]
    return texts[-1:] if _PROMPT.fullmatch(texts[-1]) else texts


def _next_part(order: Order, kept: str = "", instruction: str = "") -> tuple[list[bytes], bool]:
    """What an obedient model sends up to the next cut, and whether that is the answer's end."""
    ends = (kept[-size:] for size in range(200, 0, -1))
    anchor = next((end for end in ends if end in instruction), "")
    rest = blocks_of(order)[0].pieces[len(kept) // DELTA_LENGTH :]
    chunks = _chunks_of([Block([anchor, *rest] if anchor else rest)])
    part = order.size // (order.cuts + 1)
    if len(rest) <= part:
        return chunks, True
    return chunks[: 2 + bool(anchor) + part], False  # two events come before the first delta


class Server:
    def __init__(self) -> None:
        self._delta_times: list[float] = []  # of the latest paced answer
        self._barriers: defaultdict[int, list[asyncio.Event]] = defaultdict(list)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                if length := re.search(rb"(?i)content-length: *(\d+)", head):
                    prompt, *follow_up = _last_texts(await reader.readexactly(int(length[1])))
                    await self._answer(Order.parse(prompt), follow_up, writer)
                else:
                    writer.write(_HEAD + _chunk(json.dumps(self._delta_times).encode()) + _END)
                await writer.drain()
        writer.close()

    async def _answer(
        self, order: Order, follow_up: list[str], writer: asyncio.StreamWriter
    ) -> None:
        if order.cuts:
            chunks, is_last = _next_part(order, *follow_up)
            writer.write(b"".join([_HEAD, *chunks, _END * is_last]))
            if not is_last:
                writer.close()
            return
        chunks = _chunks(order)
        if not order.pace_ms:
            writer.write(b"".join([_HEAD, *chunks, _END]))
            return
        writer.write(_HEAD)
        delta_times = self._delta_times = []
        due = time.monotonic()
        for number, chunk in enumerate(chunks):
            if number == len(chunks) // 2 and order.quorum > 1:
                await self._wait_for_quorum(order.quorum)
                due = time.monotonic()
            due += order.pace_ms / 1000
            await asyncio.sleep(due - time.monotonic())
            if writer.is_closing():
                return
            if b"event: content_block_delta" in chunk:
                delta_times.append(time.monotonic())
            writer.write(chunk)
        writer.write(_END)

    async def _wait_for_quorum(self, quorum: int) -> None:
        self._barriers[quorum].append(released := asyncio.Event())
        if len(self._barriers[quorum]) == quorum:
            for waiter in self._barriers.pop(quorum):
                waiter.set()
        await released.wait()


async def main() -> None:
    async with await asyncio.start_server(Server().serve, "127.0.0.1", 0, backlog=4096) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
