"""How `rillet serve` answers one request."""

import asyncio
import posixpath
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError
from yarl import URL

from .._async.stream import AsyncReader, Driver
from .._client.settings import Policy
from .._endpoints.base import is_loopback
from .._http.async_httpx import ClientPool
from .._types.errors import Error, StreamClosedError
from .downstream import SLICE_BYTES, BodyBudget, Downstream
from .http import PROXY_ADVICE, HeaderList, Refusal, end_to_end
from .relay import PING, PING_SECONDS, LostThreads, Relay, StreamBody, error_event
from .report import Call, Reporter

MESSAGES_PATH = "/v1/messages"
HEALTH_PATH = "/health"
METRICS_PATH = "/metrics"

_SHUTTING_DOWN = "The proxy is shutting down."
_NETWORK_ERRORS = (aiohttp.ClientError, HttpProcessingError, TimeoutError)
_PREFLIGHT_SECONDS = 600


class ProxyOptions(NamedTuple):
    upstream: str
    policy: Policy
    allowed_origins: Collection[str]
    """As browsers spell them, or "*"."""
    body_budget: int
    """In bytes."""
    grace: float
    tls_cert: str | None = None
    tls_key: str | None = None


class Proxy:
    def __init__(
        self, options: ProxyOptions, session: aiohttp.ClientSession, loopback_only: bool
    ) -> None:
        self.reporter = Reporter()
        self.is_stopping = False
        self._has_stopped = False
        self._pool = ClientPool(session)
        self._options = options
        self._timeouts = options.policy.timeouts
        self._budget = BodyBudget(options.body_budget)
        self._lost_threads = LostThreads()
        self._session = session
        self._loopback_only = loopback_only
        self._via = f"1.1 rillet-{secrets.token_hex(4)}"

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """aiohttp cancels this when the client leaves."""
        call = Call(client := Downstream(request, self._timeouts))
        try:
            await self._answer(call)
        except Refusal as refusal:
            await client.refuse(refusal.response)
        except ConnectionError:
            client.drop("abandoned", "the client left")
        except asyncio.CancelledError:
            if self._has_stopped:
                client.note("failed", "the proxy stopped")
            client.drop("abandoned", "the client left")
            raise
        except Exception as error:  # its text might quote the request, so only the client gets it
            client.note("failed", f"the proxy failed with {type(error).__name__}")
            await client.refuse(Refusal(500, f"The proxy failed: {error!r}.").response)
        finally:
            self._budget.release(client, has_failed=call.outcome != "ok")
            if client.ending or call in self.reporter.open_calls:
                self.reporter.report(call)
        return client.response or web.Response()

    async def stop(self) -> None:
        """End the calls that are still open."""
        self._has_stopped = True
        await self._pool.close()

    def _admit(self, client: Downstream) -> None:
        request = client.request
        # Any web page can make a browser send a request here, if only blindly.
        origin, allowed = request.headers.get("origin"), self._options.allowed_origins
        if origin is None:  # as for an image or a link
            is_welcome = request.headers.get("sec-fetch-site") != "cross-site"
        else:
            is_welcome = origin in allowed or _names_loopback(origin)
        if not (is_welcome or "*" in allowed):
            raise Refusal(
                403, "A web page may call the proxy only if --allow-origin names the page's origin."
            )
        client.origin = origin
        if not request.raw_path.startswith("/") or request.method == "CONNECT":
            raise Refusal(400, "Use the proxy's URL as the base URL, not as an HTTP proxy.")
        # A web page can reach a loopback port under a name of its own (DNS rebinding).
        host = request.headers.get("host", "localhost")
        if self._loopback_only and not _names_loopback(f"//{host}"):
            raise Refusal(
                403, "The Host header must name localhost. To serve others, start with --host."
            )
        if any(self._via in value for value in request.headers.getall("via", ())):
            upstream = self._options.upstream
            raise Refusal(
                508, f"The upstream {upstream} leads back to the proxy. Correct --upstream."
            )
        if self.is_stopping:
            raise Refusal(503, _SHUTTING_DOWN, may_retry=True)

    def _own_response(self, client: Downstream, path: str) -> web.Response | None:
        """For a request that is not the upstream's business, and is not counted as a call."""
        method, asked = client.request.method, client.request.headers
        if method == "OPTIONS" and client.origin and "access-control-request-method" in asked:
            granted = [
                ("access-control-allow-methods", asked["access-control-request-method"]),
                ("access-control-allow-headers", asked.get("access-control-request-headers", "")),
                ("access-control-allow-private-network", "true"),
                ("access-control-max-age", str(_PREFLIGHT_SECONDS)),
            ]
            return web.Response(status=204, headers=client.for_origin(granted))
        if path not in (HEALTH_PATH, METRICS_PATH):
            return None
        if method not in ("GET", "HEAD"):
            raise Refusal(400, f"{path} is the proxy's own, and takes only GET.")
        if path == HEALTH_PATH:
            return web.json_response({"status": "ok"}, headers=client.for_origin([]))
        content_type, page = self.reporter.metrics()
        return web.Response(body=page, headers=client.for_origin([("content-type", content_type)]))

    async def _answer(self, call: Call) -> None:
        client, request = call.client, call.client.request
        path, mark, query = request.raw_path.partition("?")
        path = _upstream_path(path)
        call.creates_message = (request.method, path) == ("POST", MESSAGES_PATH)
        self._admit(client)
        client.response = self._own_response(client, path)
        if client.response is not None:
            return
        self.reporter.open_calls.add(call)
        url = f"{self._options.upstream}{path}{mark}{query}"
        headers: HeaderList = [*request.headers.items(), ("via", self._via)]
        upload = client.upload() if request.body_exists else None
        if call.creates_message and (coding := client.coding()):
            body, may_parse = await client.read_body(coding, self._budget)
            if may_parse:
                policy, lost = self._options.policy, self._lost_threads
                call.relay = Relay(policy, lost, url, headers, body, self._timeouts)
                await self._relay(call.relay, call)
                return
            headers = end_to_end(headers, ("content-encoding", "content-length"))
            headers.append(("content-length", str(len(body))))
            upload = _slices(body)
        await self._pass_through(client, url, end_to_end(headers), upload)

    async def _relay(self, relay: Relay, call: Call) -> None:
        client, driver = call.client, Driver(relay.state, self._pool)
        pinger = relay.stream and asyncio.create_task(_keep_alive(relay, relay.stream, client))
        try:
            try:
                async for chunk in AsyncReader(driver, relay.view):
                    if client.response is None:
                        await client.begin(200, relay.headers())
                    if call.first_output_at is None and chunk != PING:
                        call.first_output_at = time.monotonic()
                        if relay.stream:
                            relay.stream.offer = client.offer
                    await client.send(chunk)
            finally:
                if pinger:
                    pinger.cancel()
                await driver.close()
        except Error as error:
            if isinstance(error, StreamClosedError):
                client.note("failed", "the proxy stopped")
                if client.response is None:
                    may_retry = not relay.may_have_run_a_tool(error)
                    raise Refusal(503, _SHUTTING_DOWN, may_retry) from None
                error = StreamClosedError(_SHUTTING_DOWN, remedy="try_again")
            if client.response is None:
                await client.refuse(relay.error_response(error, PROXY_ADVICE))
            else:
                client.note("failed", type(error).__name__)
                await client.send(error_event(error, PROXY_ADVICE))
                client.drop("failed", client.trouble)
        else:
            await client.finish()

    async def _pass_through(
        self, client: Downstream, url: str, headers: HeaderList, body: AsyncIterator[bytes] | None
    ) -> None:
        """Send a request once. Bytes go each way as they come."""
        address, timeouts = URL(url, encoded=True), self._timeouts
        stall = asyncio.timeout(None)

        def allow(seconds: float | None) -> None:
            if client.response is None and not stall.expired():
                stall.reschedule(seconds and asyncio.get_running_loop().time() + seconds)

        async def timed(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
            """aiohttp has no limit for a server that stops reading."""
            async for chunk in chunks:
                allow(timeouts.write)
                yield chunk
                allow(None)
            allow(timeouts.read)

        try:
            async with stall:
                answer = await self._session.request(
                    client.request.method,
                    address,
                    headers=headers,
                    skip_auto_headers=["accept-encoding", "content-type"],
                    data=timed(body) if body else None,
                    allow_redirects=False,
                    auto_decompress=False,
                    timeout=aiohttp.ClientTimeout(
                        timeouts.total, sock_connect=timeouts.connect, sock_read=timeouts.read
                    ),
                )
            async with answer:
                if answer.status >= 400:
                    client.note("failed")
                await client.begin(answer.status, end_to_end(answer.headers.items()))
                async for chunk in answer.content.iter_any():
                    await client.send(chunk)
        except _NETWORK_ERRORS as error:
            if client.has_left:
                raise ConnectionResetError from None
            client.note("failed", type(error).__name__)
            if isinstance(error.__cause__, Refusal):  # from the client's upload
                raise error.__cause__ from None
            status = 504 if isinstance(error, TimeoutError) else 502
            message = f"The request to {address.origin()} failed ({type(error).__name__})."
            raise Refusal(status, message, may_retry=True) from None
        await client.finish()


def _upstream_path(path: str) -> str:
    """What follows the upstream's own path. Each spelling of a route of ours gives the same."""
    # As the most lenient chain of servers would read it. Each one may decode it again.
    decoded = unquote(unquote(unquote(path)))
    slashed = re.sub(r"[\x00-\x20]", "", decoded).replace("\\", "/")
    resolved = posixpath.normpath(f"/{slashed.lstrip('/')}")
    # The Vercel AI SDK leaves out /v1, unless the base URL has it.
    version = "/v1" if f"{resolved}/".startswith("/messages/") else ""
    if version + resolved in (MESSAGES_PATH, HEALTH_PATH, METRICS_PATH):
        return version + resolved
    # Not only "..": some servers end a segment at a ";" or a "#".
    if unquote(decoded) != decoded or "/.." in slashed:
        raise Refusal(400, 'The path has a ".." in it, or is encoded many times over.')
    return f"{version}/{path.lstrip('/')}"


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


async def _slices(body: bytes) -> AsyncGenerator[bytes, None]:
    for start in range(0, len(body), SLICE_BYTES):
        yield body[start : start + SLICE_BYTES]


async def _keep_alive(relay: Relay, body: StreamBody, client: Downstream) -> None:
    with suppress(ConnectionError):
        while True:
            while (wait := body.keep_alive_due - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            if client.is_draining:
                await asyncio.sleep(PING_SECONDS)
                continue
            if client.response is None:
                await client.begin(200, relay.headers())
            client.write(body.keep_alive())  # a cancelled drain would spoil the handler's
