"""One request through an `aiohttp.ClientSession`. Imported only when the caller brings one."""

import asyncio
from collections.abc import AsyncIterator

import aiohttp
from aiohttp.http import HttpProcessingError

from .._core.steps import FailureKind, Send, TransportFailure
from .._types.http import Headers, Response
from .common import failure_of

_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError)
_NO_TIMEOUT = aiohttp.ClientTimeout(total=None)
_WRITE_SIZE = 1 << 18


class AiohttpExchange:
    _content: aiohttp.StreamReader

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._response: aiohttp.ClientResponse | None = None
        self._limit: asyncio.Timeout | None = None
        self._phase: FailureKind = "connect_timeout"

    async def open(self, step: Send) -> Response:
        if self._session.closed:
            raise TransportFailure("misuse", "the HTTP client is closed")
        request, limits = step.request, step.timeouts
        length = {"content-length": str(len(request.body))} if request.body else {}
        try:
            # aiohttp has no write timeout, and its read timeout would count the caller's pauses.
            async with asyncio.timeout(limits.connect) as self._limit:
                if not request.body:
                    self._enter("read_timeout", limits.read)
                response = self._response = await self._session.request(
                    request.method,
                    request.url,
                    headers=request.headers | length,
                    data=self._upload(step) if request.body else None,
                    allow_redirects=False,
                    raise_for_status=False,
                    auto_decompress=True,
                    timeout=_NO_TIMEOUT,
                )
        except TimeoutError:
            raise TransportFailure(self._phase) from None
        except _ERRORS as error:
            unreachable = isinstance(error, aiohttp.ClientConnectorError)
            raise failure_of(error, "unreachable" if unreachable else "dropped") from None
        finally:
            self._limit = None
        self._content = response.content
        return Response(response.status, Headers(response.headers.items()))

    async def _upload(self, step: Send) -> AsyncIterator[bytes]:
        body = step.request.body
        for start in range(0, len(body), _WRITE_SIZE):
            self._enter("write_timeout", step.timeouts.write)
            yield body[start : start + _WRITE_SIZE]
        self._enter("read_timeout", step.timeouts.read)

    def _enter(self, phase: FailureKind, seconds: float | None) -> None:
        if self._limit and not self._limit.expired():
            self._phase = phase
            self._limit.reschedule(seconds and asyncio.get_running_loop().time() + seconds)

    async def read(self) -> bytes:
        try:
            return await self._content.readany()
        except _ERRORS as error:
            # aiohttp reports a drop before the bytes that came ahead of it, and has no public
            # way to get them.
            if arrived := self._content._read_nowait(-1):
                return arrived
            raise failure_of(error, "dropped") from None

    async def release(self) -> None:
        if self._response is not None:
            self._response.close()  # a body that has ended has already given its connection back
