"""One request through an `aiohttp.ClientSession`. Imported only when the caller brings one."""

import asyncio
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp
import httpx2
from aiohttp.http import HttpProcessingError
from yarl import URL

from .._core.steps import FailureKind, Send, TransportFailure
from .._types.http import Headers, Response
from .connections import reporting_no_descriptor
from .request import SOCKET_ERRORS, SlicedBody, address_of, client_failure, failure_of

_NETWORK_ERRORS = (aiohttp.ClientError, HttpProcessingError, *SOCKET_ERRORS)
# When a write fails, asyncio discards what the server had sent, such as a 413. After a bare yield,
# the upload would write again before the loop has read.
_BETWEEN_SLICES_SECONDS = 0.001
_NO_TIMEOUT = aiohttp.ClientTimeout(total=None)
# aiohttp does not say whether it has reused a connection, so we remember those that we have used.
_used_connections: weakref.WeakSet[asyncio.Protocol] = weakref.WeakSet()


class _Upload(aiohttp.Payload):
    """The request's body, even an empty one: it alone is told when there is a connection.

    It also moves the time limit from phase to phase. aiohttp has no write timeout, and its read
    timeout would count the caller's pauses.
    """

    _autoclose = True

    def __init__(self, step: Send) -> None:
        super().__init__(step.request.body)
        self.limit: asyncio.Timeout | None = None
        self.timeout_kind: FailureKind = "connect_timeout"
        self.has_begun = False
        self.reused = False
        self.peer: tuple[Any, ...] | None = None
        self._body, self._timeouts = step.request.body, step.timeouts

    @property
    def size(self) -> int:
        return len(self._body)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self._body.decode(encoding, errors)

    async def write(self, writer: Any) -> None:
        self.has_begun = True
        self.reused = writer.protocol in _used_connections
        _used_connections.add(writer.protocol)
        self.peer = writer.transport and writer.transport.get_extra_info("peername")
        for number, piece in enumerate(SlicedBody(self._body)):
            if number:
                await asyncio.sleep(_BETWEEN_SLICES_SECONDS)
            self._start_phase("write_timeout", self._timeouts.write)
            await writer.write(piece)
        self._start_phase("read_timeout", self._timeouts.read)

    def _start_phase(self, kind: FailureKind, seconds: float | None) -> None:
        if self.limit and not self.limit.expired():
            self.timeout_kind = kind
            self.limit.reschedule(seconds and asyncio.get_running_loop().time() + seconds)


class AiohttpExchange:
    _content: aiohttp.StreamReader

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._response: aiohttp.ClientResponse | None = None

    async def open(self, step: Send) -> Response:
        if self._session.closed:
            raise TransportFailure("misuse", "the HTTP client is closed")
        upload = _Upload(step)
        with reporting_no_descriptor(lambda: upload.has_begun):
            return await self._send(step, upload)

    async def _send(self, step: Send, upload: _Upload) -> Response:
        request = step.request
        limit = upload.limit = asyncio.timeout(step.timeouts.connect)
        try:
            async with limit:
                response = self._response = await self._session.request(
                    request.method,
                    # Left to itself, aiohttp respells escapes, which breaks a signature.
                    URL(str(httpx2.URL(request.url)), encoded=True),
                    headers=request.headers,
                    skip_auto_headers=["content-type"],
                    data=upload,
                    allow_redirects=False,
                    raise_for_status=False,
                    auto_decompress=True,
                    timeout=_NO_TIMEOUT,
                )
        except Exception as error:
            if limit.expired():
                raise TransportFailure(upload.timeout_kind) from None
            raise _failure(error, "stale_connection" if upload.reused else "dropped") from error
        finally:
            upload.limit = None
        # The event loop holds on to an unfinished response, so only we can close a dropped one.
        self._finalizer = weakref.finalize(self, _soon, asyncio.get_running_loop(), response.close)
        self._content = response.content
        # A session does not show its proxy, but then the connection goes to another port.
        if response.status == 407 and upload.peer and upload.peer[1] != response.url.port:
            proxy = address_of(*upload.peer[:2])
            raise TransportFailure("proxy_auth", f"{proxy}: 407 {response.reason}")
        return Response(response.status, Headers(response.headers.items()))

    async def read(self) -> bytes:
        try:
            return await self._content.readany()
        except Exception as error:
            # aiohttp reports a drop before the bytes that came ahead of it, and has no public
            # way to get them.
            if arrived := self._content._read_nowait(-1):
                return arrived
            raise _failure(error, "dropped") from error

    async def release(self) -> None:
        if self._response is not None:
            self._finalizer.detach()
            self._response.close()  # a body that has ended has already given its connection back


def _failure(error: Exception, kind_of_drop: FailureKind) -> TransportFailure:
    if isinstance(error, httpx2.InvalidURL):
        return failure_of(error, "misuse")
    if isinstance(error, aiohttp.ClientHttpProxyError):
        url = error.request_info.real_url
        detail = f"{address_of(url.host or '', url.port)}: {error.status} {error.message}"
        return TransportFailure("proxy_auth" if error.status == 407 else "proxy", detail)
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return failure_of(error.os_error, "proxy", address_of(error.host, error.port))
    if isinstance(error, aiohttp.ClientConnectorError):
        return failure_of(error, "unreachable")
    # aiohttp's own error for a response that it cannot parse has a cause; a hook's has none.
    from_hook = isinstance(error, aiohttp.ClientResponseError) and not error.__cause__
    if from_hook or not isinstance(error, _NETWORK_ERRORS):
        return client_failure(error)
    return failure_of(error, kind_of_drop)


def _soon(loop: asyncio.AbstractEventLoop, action: Callable[[], None]) -> None:
    """A garbage collection may run in any thread, and after the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(action)
