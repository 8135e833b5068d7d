"""The least that a client can do: read the transport, and decode each event's JSON once.

It trusts the server's framing, builds no message and parses no tool input. msgspec decodes
straight into a struct that has only the fields which the check of the answer needs.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import msgspec

from ..job import Job, Order
from .callers import AsyncRead, Read, Take, aiohttp_session, history_for, request_for


class _Delta(msgspec.Struct, gc=False):
    text: str = ""
    partial_json: str = ""


class _Event(msgspec.Struct, gc=False):
    delta: _Delta | None = None


_decode = msgspec.json.Decoder(_Event).decode


def _body(job: Job, order: Order) -> bytes:
    return msgspec.json.encode(request_for(order, history_for(job, order)))


def _feed(data: bytes, take: Take) -> bytes:
    """Returns the event that `data` leaves unfinished."""
    events = data.split(b"\n\n")
    rest = events.pop()
    for event in events:
        delta = _decode(event.partition(b"\ndata: ")[2]).delta
        if delta is not None and (piece := delta.text or delta.partial_json):
            take(piece)
    return rest


def _httpx_options() -> dict[str, Any]:
    import httpx2

    # Like rillet, load no certificates for a plain HTTP address.
    return {"verify": False, "timeout": 300, "limits": httpx2.Limits(max_connections=None)}


@contextmanager
def sync_reader(url: str, job: Job) -> Iterator[Read]:
    import httpx2

    def read(order: Order, take: Take) -> None:
        rest = b""
        with client.stream("POST", f"{url}/v1/messages", content=_body(job, order)) as response:
            for chunk in response.iter_raw():
                rest = _feed(rest + chunk, take)

    with httpx2.Client(**_httpx_options()) as client:
        yield read


@asynccontextmanager
async def async_reader(url: str, job: Job) -> AsyncIterator[AsyncRead]:
    async def read_aiohttp(order: Order, take: Take) -> None:
        rest = b""
        async with client.post(f"{url}/v1/messages", data=_body(job, order)) as response:
            read = response.content.readany
            while chunk := await read():
                rest = _feed(rest + chunk, take)

    async def read_httpx(order: Order, take: Take) -> None:
        rest = b""
        async with client.stream(
            "POST", f"{url}/v1/messages", content=_body(job, order)
        ) as response:
            async for chunk in response.aiter_raw():
                rest = _feed(rest + chunk, take)

    if job.transport == "aiohttp":
        async with aiohttp_session() as client:
            yield read_aiohttp
    else:
        import httpx2

        async with httpx2.AsyncClient(**_httpx_options()) as client:
            yield read_httpx
