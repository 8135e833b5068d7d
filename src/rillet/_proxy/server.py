"""The life of `rillet serve`: it listens, and at a signal lets open calls finish."""

import asyncio
import logging
import signal
import socket
from contextlib import suppress

import aiohttp
import httpx2
from aiohttp import web

from .._client.settings import Settings
from .._http.proxies import network_settings
from .._targets.endpoint import is_loopback
from .._types.errors import UsageError
from .addresses import url_of
from .app import Proxy, log

# After the grace period: enough to send each client its error.
_LAST_WRITE_SECONDS = 1.0
_POLL_SECONDS = 0.05


def run(listener: socket.socket, upstream: str, settings: Settings, grace: float) -> None:
    """Serve until SIGTERM or SIGINT."""
    signalled = asyncio.Event()
    with asyncio.Runner() as runner:
        for number in (signal.SIGTERM, signal.SIGINT):
            with suppress(NotImplementedError):  # on Windows, Ctrl-C ends the process at once
                runner.get_loop().add_signal_handler(number, signalled.set)
        runner.run(serve(listener, upstream, settings, grace, signalled))


async def serve(
    listener: socket.socket,
    upstream: str,
    settings: Settings,
    grace: float,
    signalled: asyncio.Event,
) -> None:
    """Once signalled, waits `grace` seconds for open calls, or until it is signalled again."""
    async with _session(upstream) as session:
        loopback_only = is_loopback(listener.getsockname()[0])
        proxy = Proxy(settings, upstream, session, loopback_only)
        server = web.Server(
            proxy.handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=_silent_logger(),
        )
        runner = web.ServerRunner(server, shutdown_timeout=_LAST_WRITE_SECONDS)
        await runner.setup()
        site = web.SockSite(runner, listener, backlog=socket.SOMAXCONN)
        await site.start()
        log.info("Listening on %s, and relaying to %s", url_of(listener), upstream)
        await signalled.wait()
        signalled.clear()
        await site.stop()
        proxy.is_stopping = True
        if proxy.handlers:
            log.info("Stopping. Open calls (%d) have %g s to finish.", len(proxy.handlers), grace)
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while proxy.handlers and not signalled.is_set():
                    await asyncio.sleep(_POLL_SECONDS)
        await proxy.pool.close()
        await runner.cleanup()


def _session(upstream: str) -> aiohttp.ClientSession:
    """It keeps no cookie and reads no .netrc, either of which would lend a credential."""
    proxy, ssl_context = network_settings(upstream, uses_proxies=True)
    if proxy and proxy.url.scheme not in ("http", "https"):
        raise UsageError("rillet serve cannot use a SOCKS proxy. Set HTTPS_PROXY to an HTTP one.")
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=ssl_context),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["accept", "user-agent"],
        proxy=_address_of(proxy) if proxy else None,
    )


def _address_of(proxy: httpx2.Proxy) -> str:
    username, password = proxy.auth or ("", "")
    return str(proxy.url.copy_with(username=username, password=password))


def _silent_logger() -> logging.Logger:
    """aiohttp logs a request that it cannot parse by quoting it, perhaps with its key."""
    logger = logging.getLogger("rillet.serve.aiohttp")
    logger.disabled = True
    return logger
