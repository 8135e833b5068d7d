"""Blocking HTTP, through httpx2."""

import math
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, Protocol
from weakref import WeakSet

import httpx2

from .._core.steps import Read, Send, TransportFailure
from .._types.errors import UsageError
from .._types.http import Response
from .common import HTTPX_ERRORS, failure_of, httpx_request, origin_of, response_of
from .interrupter import SocketInterrupter
from .pool import Pool


class _Closable(Protocol):
    def close(self) -> None: ...


class ClientPool:
    def __init__(self, http_client: Any) -> None:
        if not isinstance(http_client, httpx2.Client | None):
            raise UsageError(f"http_client must be an httpx2.Client, not {type(http_client)}.")
        self.uses_proxies = True
        self._callers = http_client
        # By process too: after a fork, two that shared a connection would mix up their answers.
        self._own: dict[tuple[int, tuple[str, str]], httpx2.Client] = {}
        self._streams: WeakSet[_Closable] = WeakSet()
        self._lock = threading.Lock()
        self._closed = False

    def register(self, stream: _Closable) -> None:
        with self._lock:
            if self._closed:
                raise UsageError("The client is closed. Make a new one.")
            self._streams.add(stream)

    def client_for(self, url: str) -> httpx2.Client:
        if self._callers is not None:
            return self._callers
        origin = origin_of(url)
        with self._lock:
            if (key := (os.getpid(), origin)) not in self._own:
                self._own[key] = httpx2.Client(transport=Pool(origin, self.uses_proxies))
            return self._own[key]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            streams = list(self._streams)
        for closable in (*streams, *self._own.values()):
            closable.close()


class Exchange:
    """One request and its response. Only `line.interrupt()` may come from another thread."""

    def __init__(self) -> None:
        self.line = SocketInterrupter()
        self._response: httpx2.Response | None = None
        self._chunks: Iterator[bytes] = iter(())
        self._socket_timeout = math.inf

    def open(self, transport: ClientPool, step: Send) -> Response:
        client, line = transport.client_for(step.request.url), self.line
        self._socket_timeout = step.timeouts.read or math.inf
        left = step.deadline - time.monotonic()
        line.watch(step.deadline)
        try:
            request = httpx_request(client, step, left, trace=line.trace, rillet_line=line)
            response = self._response = client.send(request, stream=True, follow_redirects=False)
        except HTTPX_ERRORS as error:
            late = time.monotonic() >= step.deadline
            raise failure_of(error, "deadline" if late else None) from None
        finally:
            line.watch(math.inf)
        network = response.extensions.get("network_stream")
        if network and response.http_version != "HTTP/2" and not response.is_closed:
            line.attach(network.get_extra_info("socket"))
        self._chunks = response.iter_bytes()
        return response_of(response)

    def read(self, step: Read) -> bytes:
        line = self.line
        if step.optional and not line.can_interrupt:
            return b""
        deadline = step.begin()
        # The socket's own timeout serves for silence; only a nearer deadline needs a watchdog.
        watched = deadline < step.began + self._socket_timeout
        if watched:
            line.watch(deadline)
        try:
            chunk = next(self._chunks, b"")
        except HTTPX_ERRORS as error:
            raise failure_of(error, "deadline" if line.timed_out else None) from None
        finally:
            if watched:
                line.watch(math.inf)
        if line.timed_out and not chunk:
            raise TransportFailure("deadline")
        return chunk

    def release(self) -> None:
        self.line.finish()
        if self._response is not None:
            self._response.close()
        self._chunks = iter(())
