"""The life of `rillet serve`: it finds its addresses, listens, and lets open calls finish."""

import asyncio
import errno
import gc
import logging
import math
import re
import signal
import socket
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web

from .._endpoints.base import DEFAULT_BASE_URL, BaseEndpoint, is_loopback, origin_of, variable
from .._http.connections import network_settings
from .._types.errors import UsageError
from .app import Proxy, ProxyOptions
from .report import log

# After the grace period: enough to send each client its error.
_LAST_WRITE_SECONDS = 1.0
_POLL_SECONDS = 0.05
_ANY_ADDRESS = ("0.0.0.0", "::")
# aiohttp allows 8 kB, and the tokens and cookies of a company's login can be longer.
_LIMITS: dict[str, Any] = {"max_line_size": 65536, "max_field_size": 65536, "max_headers": 256}
# aiohttp logs a request that it cannot parse by quoting it, perhaps with its key.
_SILENT_LOGGER = logging.getLogger("rillet.serve.aiohttp")
_SILENT_LOGGER.disabled = True


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address[:2], family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UsageError(
                f"Port {port} is already in use. Choose another with --port; 0 takes a free one."
            ) from None
        raise UsageError(f"The proxy cannot listen on {host!r}, port {port}: {error}.") from None


def url_of(listener: socket.socket, tls: ssl.SSLContext | None = None) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def tls_context(certificate: str | None, key: str | None) -> ssl.SSLContext | None:
    if not (certificate or key):
        return None
    if not (certificate and key):
        raise UsageError("Give both --tls-cert and --tls-key. One file may serve as both.")

    def refuse_to_prompt() -> NoReturn:
        raise UsageError(f"--tls-key {key} is encrypted. Decrypt it with `openssl pkey`.")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password=refuse_to_prompt)
    except ssl.SSLError as error:
        if b"CERTIFICATE-----" not in Path(certificate).read_bytes():
            problem = f"--tls-cert {certificate} has no PEM certificate. Are the files swapped?"
        elif b"PRIVATE KEY-----" not in Path(key).read_bytes():
            problem = f"--tls-key {key} has no PEM private key."
        elif re.search("MISMATCH|NO_CERTIFICATE_ASSIGNED", str(error)):
            problem = f"--tls-key {key} is not the key of the first certificate in {certificate}."
        else:
            problem = f"--tls-cert {certificate} or --tls-key {key} is damaged or weak: {error}."
        raise UsageError(problem) from None
    return context


def _has_expired(tls: ssl.SSLContext, certificate: str | None) -> bool:
    """`ssl` looks at a certificate's dates only in a handshake, so this makes one in memory."""
    if not Path(certificate or "").is_file():  # a pipe cannot be read again
        return False
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        trusting = ssl.create_default_context(cafile=certificate)
        trusting.check_hostname, trusting.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
        client, server = trusting.wrap_bio(down, up), tls.wrap_bio(up, down, server_side=True)
        for side in (client, server, client):
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLError as error:
        return "certificate has expired" in str(error)
    return False


def choose_upstream(given: str | None, listener: socket.socket) -> str:
    """The base URL of `--upstream`, else of the environment, else of Anthropic's API."""
    source = "ANTHROPIC_BASE_URL" if given is None else "--upstream"
    url = variable(source) or DEFAULT_BASE_URL if given is None else given
    try:
        upstream = BaseEndpoint(url, {}, {}, {}).base_url
    except UsageError as error:
        raise UsageError(f"{error.cause} Correct {source}.") from None
    if "@" in urlsplit(url).netloc or urlsplit(url).query:
        raise UsageError(
            f"The URL in {source} has a login or a query in it. The proxy holds no credential, "
            "so take that part out, and let each client send its own."
        )
    if not _leads_to(upstream, listener):
        return upstream
    if given is None:  # the variable is set for the proxy's clients
        return DEFAULT_BASE_URL
    raise UsageError(f"--upstream {upstream} is the proxy itself. Give the API's address.")


def _leads_to(url: str, listener: socket.socket) -> bool:
    """A longer way back, as through another proxy, shows only when a request comes round."""
    _, host, port = origin_of(url) or ("", None, 0)
    own_address, own_port = listener.getsockname()[:2]
    if port != own_port:
        return False
    try:
        with socket.socket(listener.family) as probe:
            probe.bind((host, 0))  # which works only for an address of this machine
            address = probe.getsockname()[0]
    except (OSError, TypeError):  # the latter for a name that cannot be encoded
        return False
    return address == own_address or address in _ANY_ADDRESS or own_address in _ANY_ADDRESS


def run(listener: socket.socket, options: ProxyOptions) -> None:
    """Serve until SIGTERM or SIGINT."""
    gc.freeze()  # a collection then passes over all that the imports have made
    signalled = asyncio.Event()
    with asyncio.Runner() as runner:
        for number in (signal.SIGTERM, signal.SIGINT):
            with suppress(NotImplementedError):  # on Windows, Ctrl-C ends the process at once
                runner.get_loop().add_signal_handler(number, signalled.set)
        runner.run(serve(listener, options, signalled))


async def serve(listener: socket.socket, options: ProxyOptions, signalled: asyncio.Event) -> None:
    """Once signalled, waits for open calls until the grace period ends or a second signal comes."""
    upstream, grace = options.upstream, options.grace
    tls = tls_context(options.tls_cert, options.tls_key)
    async with _session(upstream) as session:
        loopback_only = is_loopback(listener.getsockname()[0])
        proxy = Proxy(options, session, loopback_only)
        server = web.Server(
            proxy.handle,
            handler_cancellation=True,
            auto_decompress=False,
            # It also ends a request that stalls in its headers.
            keepalive_timeout=options.policy.timeouts.read or math.inf,
            access_log=None,
            logger=_SILENT_LOGGER,
            **_LIMITS,
        )
        runner = web.ServerRunner(server, shutdown_timeout=_LAST_WRITE_SECONDS)
        await runner.setup()
        site = web.SockSite(runner, listener, ssl_context=tls, backlog=socket.SOMAXCONN)
        await site.start()
        log.info("Listening on %s, and relaying to %s", url_of(listener, tls), upstream)
        if not (loopback_only or tls):
            log.warning("Keys cross the network in clear text. See --tls-cert and --tls-key.")
        if tls and _has_expired(tls, options.tls_cert):
            log.warning("The certificate in %s has expired. Renew it.", options.tls_cert)
        await signalled.wait()
        signalled.clear()
        await site.stop()
        proxy.is_stopping = True
        if calls := proxy.reporter.open_calls:
            log.info("Stopping. Open calls (%d) have %g s to finish.", len(calls), grace)
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while calls and not signalled.is_set():
                    await asyncio.sleep(_POLL_SECONDS)
        await proxy.stop()
        await runner.cleanup()


def _session(upstream: str) -> aiohttp.ClientSession:
    """It keeps no cookie and reads no .netrc, either of which would lend a credential."""
    proxy, ssl_context = network_settings(upstream)
    if proxy and proxy.url.scheme not in ("http", "https"):
        raise UsageError("rillet serve cannot use a SOCKS proxy. Set HTTPS_PROXY to an HTTP one.")
    username, password = (proxy and proxy.auth) or ("", "")
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=ssl_context),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["accept", "user-agent"],
        proxy=str(proxy.url.copy_with(username=username, password=password)) if proxy else None,
        **_LIMITS,
    )
