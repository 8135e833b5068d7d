"""rillet's own connections, and what a process does when it has no descriptor left for one.

Each connection is an httpx2 client of its own, which one request uses at a time. A shared client
would not tell which socket it reuses, so nothing could interrupt the wait for its headers. It also
looks at every connection for every request, which is quadratic in the number of open streams.
"""

# A name lookup needs this codec. If it once fails to load, Python takes it to be missing for good.
import encodings.idna  # noqa: F401
import errno
import os
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies
from weakref import WeakValueDictionary

import httpx2

from .._core.steps import TransportFailure, causes
from .._types.errors import UsageError

T = TypeVar("T")
C = TypeVar("C", httpx2.Client, httpx2.AsyncClient)

_IDLE_SECONDS = 30.0
_MOST_IDLE = 100
# In a crowd, descriptors come and go. So a shortage is taken to last this long after it is seen.
_SHORTAGE_SECONDS = 3.0
_short_until = 0.0


class Registry(Generic[T]):
    """A weak set that any thread may list. It has no lock, which a fork could leave held."""

    def __init__(self) -> None:
        self._members: WeakValueDictionary[int, T] = WeakValueDictionary()

    def add(self, member: T) -> None:
        self._members[id(member)] = member

    def members(self) -> list[T]:
        return [member for ref in self._members.valuerefs() if (member := ref()) is not None]


class Connection(Generic[C]):
    def __init__(self, client: C) -> None:
        self.client: C = client
        self.stream: Any = None
        """The network stream of its last response."""
        self.idle_since = 0.0


class Connections(Generic[C]):
    """The connections to one origin. The caller closes the clients that it is given in lists."""

    def __init__(
        self, kind: type[C], url: str, uses_proxies: bool, close_soon: Callable[[C], object]
    ) -> None:
        """`close_soon` may be called from any thread."""
        self.close_soon: Callable[[C], object] = close_soon
        self._kind: type[C] = kind
        self._scheme = urlsplit(url).scheme
        self._uses_proxies = uses_proxies
        self._idle: deque[Connection[C]] = deque()
        self._closed = False
        self._ssl_context: ssl.SSLContext | None = None
        self._loading = threading.Lock()
        _all_connections.add(self)

    def take(self, new: bool) -> Connection[C]:
        """Unless `new`, the one that was used last, and so is the likeliest to be alive."""
        if not new:
            with suppress(IndexError):
                return self._idle.pop()
        with self._loading:
            self._ssl_context = self._ssl_context or _ssl_context_for(self._scheme)
        trust_env = self._uses_proxies and bool(_proxy_address(self._scheme))
        return Connection(_new_client(self._kind, self._ssl_context, trust_env))

    def put_back(self, connection: Connection[C]) -> list[C]:
        """Returns those that are closed, too old or too many."""
        if not connection.stream or connection.stream.get_extra_info("is_readable"):
            return [connection.client]
        connection.client.cookies.clear()
        connection.idle_since = time.monotonic()
        self._idle.append(connection)
        return self.remove_idle(keep=0 if self._closed else _MOST_IDLE)

    def remove_idle(self, keep: int = 0) -> list[C]:
        idle, removed, expired = self._idle, [], time.monotonic() - _IDLE_SECONDS
        with suppress(IndexError):  # it is empty, perhaps through another thread
            while len(idle) > keep or idle[0].idle_since < expired:
                removed.append(idle.popleft().client)
        return removed

    def close(self) -> list[C]:
        self._closed = True
        return self.remove_idle()


_all_connections: Registry[Connections[Any]] = Registry()


def origin_of(url: str) -> tuple[str, str]:
    return urlsplit(url)[:2]


def _new_client(kind: type[C], ssl_context: ssl.SSLContext, trust_env: bool) -> C:
    limits = httpx2.Limits(keepalive_expiry=_IDLE_SECONDS)
    try:
        return kind(verify=ssl_context, trust_env=trust_env, limits=limits)
    except (ValueError, httpx2.InvalidURL):  # its text may hold the proxy's password
        raise UsageError("HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not a proxy's URL.") from None
    except ImportError:
        raise UsageError(
            'A SOCKS proxy needs one more package: pip install "httpx2[socks]".'
        ) from None


def _ssl_context_for(scheme: str) -> ssl.SSLContext:
    if scheme == "http":  # loading the certificates takes longer than a local answer does
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return httpx2.create_ssl_context()
    except OSError as error:
        raise UsageError(
            f"The CA certificates do not load ({error}). Check SSL_CERT_FILE."
        ) from None


def _proxy_address(scheme: str) -> str | None:
    proxies = getproxies()
    return proxies.get(scheme) or proxies.get("all")


class _AboutToConnect(Exception):
    pass


def network_settings(url: str) -> tuple[httpx2.Proxy | None, ssl.SSLContext]:
    """The proxy and the certificates that httpx2 would use, for another HTTP library."""
    target = httpx2.URL(url)
    address = _proxy_address(target.scheme)
    if not address or _is_exempt(target):
        return None, _ssl_context_for(target.scheme)
    proxy = httpx2.Proxy(address if "://" in address else f"http://{address}")
    return proxy, _ssl_context_for("https" if proxy.url.scheme == "https" else target.scheme)


def _is_exempt(url: httpx2.URL) -> bool:
    """httpx2 does not export its rules for NO_PROXY, so it is stopped on its way to a socket."""
    peer = {}

    def stop(event: str, info: dict[str, Any]) -> None:
        peer.update(info)
        raise _AboutToConnect

    client = _new_client(httpx2.Client, _ssl_context_for("http"), trust_env=True)
    with client, suppress(_AboutToConnect):
        client.head(url, extensions={"trace": stop})
    return (peer["host"], peer["port"]) == host_and_port(url)


def host_and_port(url: httpx2.URL) -> tuple[str, int]:
    return url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)


@contextmanager
def reporting_no_descriptor(was_sent: Callable[[], bool]) -> Iterator[None]:
    """Turns a failure for want of a descriptor into "no_descriptor", and frees those that idle.

    The core then sends the request again, so it must not have gone already.
    """
    try:
        yield
    except Exception as error:
        if was_sent() or not any(map(_means_shortage, causes(error))):
            raise
        for connections in _all_connections.members():
            for client in connections.remove_idle():
                connections.close_soon(client)
        raise TransportFailure("no_descriptor") from error


def _means_shortage(error: BaseException) -> bool:
    global _short_until
    if isinstance(error, socket.gaierror | ssl.SSLCertVerificationError):
        # A file of hosts or of certificates that does not open counts as empty, so we have to
        # look. We ask for two descriptors, since the failure may have freed that of its socket.
        try:
            for descriptor in os.pipe():
                os.close(descriptor)
            return time.monotonic() < _short_until
        except OSError as shortage:
            error = shortage
    # The loader of C modules, and a sum of several addresses' errors, give only the words.
    is_short = isinstance(error, OSError | ImportError) and any(
        getattr(error, "errno", None) == number or os.strerror(number) in str(error)
        for number in (errno.EMFILE, errno.ENFILE)
    )
    if is_short:
        _short_until = time.monotonic() + _SHORTAGE_SECONDS
    return is_short
