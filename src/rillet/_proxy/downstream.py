"""The proxy's connection to one client, with limits on how long it waits and how much it holds."""

import asyncio
import gc
import io
import math
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import Literal, cast

import httpx2
from aiohttp import web
from aiohttp.http import StreamWriter

from .._options import Timeouts
from .http import ErrorResponse, HeaderList, Refusal

MAX_REQUEST_BYTES = 128 << 20
# More than fit any model's context. Parsed, they may take 100 MB.
MAX_JSON_VALUES = 1_000_000
SLICE_BYTES = 64 << 10

Ending = Literal["failed", "abandoned"]

# A connection's own buffers are as large, and a small call should not fail for the sake of others.
_UNCOUNTED_BYTES = 64 << 10
_BYTES_PER_VALUE = 32
_MAX_GARBAGE_BYTES = 16 << 20
_UNWINDING_SECONDS = 0.02
_CODINGS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "deflate"}
_NO_MARKS = bytes(set(range(256)) - set(b'",[{'))


class BodyBudget:
    """The room that the request bodies in flight share. A body that is alone always fits."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._claims: dict[object, int] = {}
        self._total = 0
        self._garbage = 0

    def claim(self, owner: object, size: int) -> None:
        """`size` replaces what `owner` has claimed before."""
        if size > MAX_REQUEST_BYTES:
            limit = f"{MAX_REQUEST_BYTES >> 20} MiB"
            raise Refusal(413, f"The request's body is over the limit of {limit}.")
        self.release(owner)
        if (size := size - _UNCOUNTED_BYTES) <= 0:
            return
        if self._total and self._total + size > self._limit:
            raise Refusal(
                503,
                "The proxy has no room for this request beside the others in flight. Try again, "
                f"or raise its --body-budget, which is {self._limit >> 20} MiB.",
                may_retry=True,
            )
        self._claims[owner] = size
        self._total += size

    def release(self, owner: object, has_failed: bool = False) -> None:
        """A failure can leave the body in a reference cycle, as aiohttp's connection errors do.

        Python's collector counts objects and not bytes, so by itself it would come far too late.
        """
        size = self._claims.pop(owner, 0)
        self._total -= size
        self._garbage += size if has_failed else 0
        if self._garbage > _MAX_GARBAGE_BYTES:
            self._garbage = 0
            asyncio.get_running_loop().call_later(_UNWINDING_SECONDS, gc.collect)


def count_values(data: bytes) -> int:
    """Roughly how many keys and values JSON text has: its strings, commas and brackets."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_MARKS)
    # Every second part lay inside a string. Past the limit, the exact count is of no interest.
    outside_strings = marks.split(b'"', 2 * MAX_JSON_VALUES)[::2]
    return len(outside_strings) + sum(map(len, outside_strings))


class Downstream:
    def __init__(self, request: web.BaseRequest, timeouts: Timeouts) -> None:
        self.request = request
        self.response: web.StreamResponse | None = None
        """`None` until the status line has gone."""
        self.ending: Ending | None = None
        """What first kept the client from a whole and successful response."""
        self.trouble = ""
        """Why the connection was dropped, if it was."""
        self.origin: str | None = None
        """That of a web page which may read the response."""
        self.is_draining = False
        """Whether a `send` is waiting for the client, perhaps in the middle of an event."""
        self._writer = cast(StreamWriter, request.writer)
        self._protocol = request.protocol
        self._loop = asyncio.get_running_loop()
        self._patience = timeouts.read or math.inf
        self._deadline = self._loop.time() + (timeouts.total or math.inf)
        # A drain then leaves nothing for `drop` to lose. At 0, TLS would wait on an empty buffer.
        if request.transport:
            request.transport.set_write_buffer_limits(high=1, low=0)

    def _end_of_wait(self) -> float:
        return min(self._loop.time() + self._patience, self._deadline)

    async def upload(self) -> AsyncGenerator[bytes, None]:
        """The request's body, as it comes."""
        if self.request.headers.get("expect", "").lower() == "100-continue":
            await self._writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not self.request.content.at_eof():
            try:
                async with asyncio.timeout_at(self._end_of_wait()):
                    chunk = await self.request.content.readany()
            except TimeoutError:
                self.note("abandoned", "the client stopped sending")
                cause = "The rest of the request's body did not come within the proxy's timeout."
                raise Refusal(408, cause, may_retry=True) from None
            yield chunk

    def coding(self) -> str | None:
        """The body's compression, or "identity". `None` for one that the proxy does not undo."""
        listed = ",".join(self.request.headers.getall("content-encoding", ())).lower()
        names = [name for name in map(str.strip, listed.split(",")) if name not in ("", "identity")]
        return _CODINGS.get(",".join(names)) if names else "identity"

    async def read_body(self, coding: str, budget: BodyBudget) -> tuple[bytes, bool]:
        """The whole body, decoded, and whether it is fit to be parsed.

        It has a claim on `budget` until the caller releases that.
        """
        budget.claim(self, self.request.content_length or 0)
        budget.release(self)  # a length that is only announced must not keep others out
        data = io.BytesIO()
        pieces = self.upload()
        if coding != "identity":
            # httpx2 has its decoders, which work in pieces of a bounded size, only for responses.
            coded = httpx2.Response(200, headers={"content-encoding": coding}, content=pieces)
            pieces = coded.aiter_bytes()
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    budget.claim(self, data.tell() + len(piece))
                    data.write(piece)
        except (httpx2.DecodingError, web.RequestPayloadError) as error:
            raise Refusal(400, f"The request's body cannot be decoded: {error}") from None
        body = data.getvalue()
        if (values := count_values(body)) > MAX_JSON_VALUES:
            return body, False
        budget.claim(self, max(len(body), values * _BYTES_PER_VALUE))
        return body, True

    def for_origin(self, headers: HeaderList) -> HeaderList:
        """`headers`, and what lets a page read them and the body."""
        if self.origin is None:
            return headers
        replaced = ("access-control-allow-origin", "access-control-expose-headers")
        kept = [(name, value) for name, value in headers if name not in replaced]
        ours = self.origin, ", ".join(dict(kept))
        return [*kept, *zip(replaced, ours, strict=True), ("vary", "origin")]

    async def begin(self, status: int, headers: HeaderList) -> None:
        self.response = web.StreamResponse(status=status, headers=self.for_origin(headers))
        await self.response.prepare(self.request)

    async def send(self, data: bytes) -> None:
        """In slices, each with a time limit of its own, since a slow reader has not stalled."""
        for start in range(0, len(data), SLICE_BYTES):
            await self._writer.write(data[start : start + SLICE_BYTES], drain=False)
            if self._protocol.writing_paused:
                with self._draining():
                    await self._writer.drain()

    def offer(self, events: bytes) -> bool:
        """Send a stream's events if that takes no waiting, as it seldom does. Else use `send`."""
        if self._protocol.writing_paused or len(events) > SLICE_BYTES:
            return False
        self.write(events)
        return True

    def write(self, events: bytes) -> None:
        """aiohttp writes only in a coroutine. HTTP/1.0 has no chunks."""
        chunk = b"%x\r\n%b\r\n" % (len(events), events) if self._writer.chunked else events
        if (transport := self._protocol.transport) is None or transport.is_closing():
            raise ConnectionResetError
        transport.write(chunk)

    async def finish(self) -> None:
        if self.response is not None:
            with self._draining():
                await self.response.write_eof()

    @contextmanager
    def _draining(self) -> Iterator[None]:
        give_up = partial(self.drop, "abandoned", "the client stopped reading")
        timer = self._loop.call_at(self._end_of_wait(), give_up)
        self.is_draining = True
        try:
            yield
        finally:
            self.is_draining = False
            timer.cancel()

    async def refuse(self, refusal: ErrorResponse) -> None:
        """Once a response has begun, all that is left is to drop it."""
        self.note("failed")
        if self.response is None:
            with suppress(ConnectionError):
                length = ("content-length", str(len(refusal.body)))
                await self.begin(refusal.status, [*refusal.headers, length])
                if self.request.method != "HEAD":
                    await self.send(refusal.body)
                await self.finish()
        if self.trouble:
            self.drop("failed", self.trouble)

    @property
    def has_left(self) -> bool:
        return self.request.transport is None or self.request.transport.is_closing()

    def note(self, ending: Ending, trouble: str = "") -> None:
        """The first cause counts: a client that leaves on seeing an error has not given up."""
        self.ending, self.trouble = self.ending or ending, self.trouble or trouble

    def drop(self, ending: Ending, trouble: str) -> None:
        """End the connection without ending the body, so that it cannot pass as whole."""
        self.note(ending, trouble)
        if (transport := self.request.transport) and not self.has_left:
            if transport.get_write_buffer_size():
                transport.abort()
            else:
                transport.close()  # TLS has a second buffer, which an abort would discard
