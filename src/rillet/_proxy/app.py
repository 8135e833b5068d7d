"""How `rillet serve` answers one request."""

import asyncio
import io
import logging
import secrets
import time
import zlib
from contextlib import suppress
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web

from .._async.stream import AsyncReader, Driver
from .._client.settings import Settings
from .._core.spec import RequestBody
from .._http.async_httpx import ClientPool
from .._targets.endpoint import is_loopback
from .._types.errors import Error, StreamClosedError
from .body import StreamBody
from .downstream import Downstream
from .errors import PROXY_ADVICE, own_error
from .headers import HeaderList
from .log_line import log_line
from .other_routes import pass_through
from .relay import Relay, request_body
from .target import MESSAGES_PATH

MAX_REQUEST_BYTES = 128 << 20
HEALTH_PATH = "/health"

log = logging.getLogger("rillet.serve")

_GZIP_OR_DEFLATE = zlib.MAX_WBITS | 32
_TOO_LARGE = f"The request's body is over the limit of {MAX_REQUEST_BYTES >> 20} MiB."
_SHUTTING_DOWN = "The proxy is shutting down."


class _Refused(Exception):
    def __init__(self, status: int, message: str, may_retry: bool = False) -> None:
        self.response = own_error(status, message, may_retry)


class Proxy:
    def __init__(
        self,
        settings: Settings,
        upstream: str,
        session: aiohttp.ClientSession,
        loopback_only: bool,
    ) -> None:
        self.handlers: set[asyncio.Task[object] | None] = set()
        """The tasks that are answering a request."""
        self.is_stopping = False
        self.pool = ClientPool(session)
        self._settings = settings
        self._upstream = upstream
        self._session = session
        self._loopback_only = loopback_only
        self._via = f"1.1 rillet-{secrets.token_hex(4)}"

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """aiohttp cancels this when the client leaves."""
        client, began = Downstream(request), time.monotonic()
        self.handlers.add(task := asyncio.current_task())
        relay = None
        try:
            self._check(request)
            path, mark, query = request.raw_path.partition("?")
            headers: HeaderList = [*request.headers.items(), ("via", self._via)]
            if path == HEALTH_PATH and request.method in ("GET", "HEAD"):
                return web.json_response({"status": "ok"})
            # The Vercel AI SDK leaves out /v1, unless the base URL has it.
            if f"{path}/".startswith("/messages/"):
                path = f"/v1{path}"
            url = f"{self._upstream}{path}{mark}{query}"
            if request.method == "POST" and path == MESSAGES_PATH:
                body, settings = await _read_body(client), self._settings
                relay = Relay(settings, url, headers, body, settings.timeouts, PROXY_ADVICE)
                await self._relay(relay, client)
            else:
                await pass_through(client, self._session, url, headers, self._settings.timeouts)
        except _Refused as refused:
            await client.refuse(refused.response)
        except ConnectionError:
            client.drop("the client left")
        except asyncio.CancelledError:
            client.drop("the client left")
            raise
        except Exception as error:  # its text might quote the request, so only the client gets it
            await client.refuse(own_error(500, f"The proxy failed: {error!r}."))
            client.drop(f"the proxy failed with {type(error).__name__}")
        finally:
            self.handlers.discard(task)
            if client.response is not None or client.trouble:
                log.info("%s", log_line(client, relay, time.monotonic() - began))
        return client.response or web.Response()

    def _check(self, request: web.BaseRequest) -> None:
        if not request.raw_path.startswith("/") or request.method == "CONNECT":
            raise _Refused(400, "Use the proxy's URL as the base URL, not as an HTTP proxy.")
        # A web page can reach a loopback port under a name of its own (DNS rebinding).
        if self._loopback_only and not _names_loopback(request.headers.get("host", "localhost")):
            raise _Refused(
                403, "The Host header must name localhost. To serve others, start with --host."
            )
        if any(self._via in value for value in request.headers.getall("via", ())):
            raise _Refused(
                508, f"The upstream {self._upstream} leads back to the proxy. Correct --upstream."
            )
        if self.is_stopping:
            raise _Refused(503, _SHUTTING_DOWN, may_retry=True)

    async def _relay(self, relay: Relay, client: Downstream) -> None:
        driver = Driver(relay.state, self.pool)
        writer, pinger = client.request.writer, None
        if isinstance(relay.body, StreamBody):
            pinger = asyncio.create_task(_keep_alive(relay, relay.body, client))
        try:
            try:
                async for chunk in AsyncReader(driver, relay.body):
                    if client.response is None:
                        await client.begin(200, relay.headers())
                    await writer.write(chunk)
            finally:
                if pinger:
                    pinger.cancel()
                await driver.close()
        except Error as error:
            if isinstance(error, StreamClosedError):
                if client.response is None:
                    raise _Refused(503, _SHUTTING_DOWN, may_retry=True) from None
                error = StreamClosedError(_SHUTTING_DOWN, remedy="try_again")
            if client.response is None:
                await client.refuse(relay.error_response(error))
            else:
                await client.response.write(relay.error_event(error))
                client.drop(type(error).__name__)
        else:
            await client.finish()


async def _read_body(client: Downstream) -> RequestBody:
    if (client.request.content_length or 0) > MAX_REQUEST_BYTES:
        raise _Refused(413, _TOO_LARGE)
    data = io.BytesIO()
    is_compressed = client.request.headers.get("content-encoding") in ("gzip", "deflate")
    inflater = zlib.decompressobj(_GZIP_OR_DEFLATE) if is_compressed else None
    try:
        async for chunk in await client.upload():
            room = MAX_REQUEST_BYTES - data.tell()
            if data.write(inflater.decompress(chunk, room + 1) if inflater else chunk) > room:
                raise _Refused(413, _TOO_LARGE)
        return request_body(data.getvalue())
    except (ValueError, zlib.error, web.RequestPayloadError) as error:
        raise _Refused(400, f"The request's body is not a JSON object: {error}.") from None


async def _keep_alive(relay: Relay, body: StreamBody, client: Downstream) -> None:
    with suppress(ConnectionError):
        while True:
            while (wait := body.keep_alive_due - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            response = client.response or await client.begin(200, relay.headers())
            await response.write(body.keep_alive())


def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False
