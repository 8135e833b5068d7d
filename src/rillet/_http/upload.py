"""Sending a large body from an event loop, and hearing a refusal that comes before its end.

When a write fails, asyncio closes the socket and discards what the server had sent. So a response
such as a 413 is only heard if it is read while the upload is still going.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import httpcore2
import httpx2

from .common import ERROR_STATUS_LINE

LARGE_BODY = 1 << 16
"""A socket takes a smaller body in one write."""
_SLICE_SIZE = 1 << 19
_BETWEEN_SLICES_SECONDS = 0.001
_READ_SIZE = 1 << 16
_REST_OF_REFUSAL_SECONDS = 0.05


async def slices_of(body: bytes) -> AsyncIterator[memoryview]:
    """Given a whole body, asyncio would encrypt and copy all of it while every other task waits."""
    for start in range(0, len(body), _SLICE_SIZE):
        if start:  # after a bare yield, this task would write again before the loop has read
            await asyncio.sleep(_BETWEEN_SLICES_SECONDS)
        yield memoryview(body)[start : start + _SLICE_SIZE]


class SlicedBody(httpx2.AsyncByteStream):
    def __init__(self, body: bytes) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for view in slices_of(self._body):
            yield bytes(view)


class EarlyResponseReader:
    """Reads from a network stream while httpcore writes to it, which httpcore does not do."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._received = b""
        self._task = asyncio.create_task(self._read(), name="rillet-upload")

    async def _read(self) -> None:
        with suppress(httpcore2.NetworkError, httpcore2.TimeoutException, OSError):
            self._received = await self._stream.read(_READ_SIZE)
            while self._is_refusal and len(self._received) < _READ_SIZE:
                if not (more := await self._stream.read(_READ_SIZE, _REST_OF_REFUSAL_SECONDS)):
                    break
                self._received += more
        if self._is_refusal:
            await self._stream.aclose()  # the write fails, and httpcore turns to the response

    @property
    def _is_refusal(self) -> bool:
        return bool(ERROR_STATUS_LINE.match(self._received))

    async def stop(self) -> None:
        """Make what has been read the result of the stream's next read."""
        self._task.cancel()
        await asyncio.wait([self._task])
        if self._received:
            self._stream.read = self._read_again

    async def _read_again(self, max_bytes: int, timeout: float | None = None) -> bytes:
        del self._stream.read
        return self._received
