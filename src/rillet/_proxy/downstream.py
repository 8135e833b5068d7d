"""The proxy's connection to one client."""

from collections.abc import AsyncIterable
from contextlib import suppress

from aiohttp import web

from .errors import ErrorResponse
from .headers import HeaderList


class Downstream:
    def __init__(self, request: web.BaseRequest) -> None:
        self.request = request
        self.response: web.StreamResponse | None = None
        """`None` until the status line has gone."""
        self.trouble = ""
        """Why the connection was dropped, if it was."""

    async def upload(self) -> AsyncIterable[bytes]:
        """The request's body."""
        if self.request.headers.get("expect", "").lower() == "100-continue":
            await self.request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return self.request.content.iter_any()

    async def begin(self, status: int, headers: HeaderList) -> web.StreamResponse:
        self.response = web.StreamResponse(status=status, headers=headers)
        await self.response.prepare(self.request)
        return self.response

    async def finish(self) -> None:
        if self.response is not None:
            await self.response.write_eof()

    async def refuse(self, refusal: ErrorResponse) -> None:
        """Does nothing if it is too late for a status."""
        if self.response is None:
            with suppress(ConnectionError):
                length = ("content-length", str(len(refusal.body)))
                response = await self.begin(refusal.status, [*refusal.headers, length])
                await response.write_eof(refusal.body * (self.request.method != "HEAD"))

    def drop(self, trouble: str) -> None:
        """Send what has been written, but not the body's end, so that it cannot pass as whole."""
        self.trouble = trouble
        if transport := self.request.transport:
            transport.close()
