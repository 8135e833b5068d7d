"""Blocking HTTP, through httpx2."""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol
from weakref import WeakSet

import httpx2

from .._core.steps import Read, Send
from .._core.transport_failure import TransportFailure
from .._types.errors import UsageError
from .._types.http import Response
from .common import origin_of
from .interrupter import SocketInterrupter
from .pool import Pool
from .proxies import network_settings
from .socket_stream import SocketStream
from .trace import SOCKS_FAILED, RequestTrace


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
                settings = network_settings(url, self.uses_proxies)
                self._own[key] = httpx2.Client(transport=Pool(settings))
            return self._own[key]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            streams = list(self._streams)
        for closable in (*streams, *self._own.values()):
            closable.close()


class Exchange:
    """One request and its response. Only `interrupt()` may be called from another thread."""

    _trace: RequestTrace

    def __init__(self) -> None:
        self._interrupter = SocketInterrupter()
        self._response: httpx2.Response | None = None
        self._chunks: Iterator[bytes] = iter(())
        self._own_stream: SocketStream | None = None
        self._socket_timeout = math.inf

    def interrupt(self) -> None:
        self._interrupter.interrupt()

    def open(self, clients: ClientPool, step: Send) -> Response:
        client, interrupter = clients.client_for(step.request.url), self._interrupter
        if client.is_closed:
            raise TransportFailure("misuse", "the HTTP client is closed")
        self._socket_timeout = step.timeouts.read or math.inf
        trace = self._trace = RequestTrace(step, step.deadline - time.monotonic())

        def on_event(event: str, info: dict[str, Any]) -> None:
            interrupter.trace(event, info)
            trace.note(event, info)
            if event == SOCKS_FAILED:
                trace.stream.close()

        interrupter.watch(step.deadline)
        try:
            request = trace.build_request(client, trace=on_event, rillet_interrupter=interrupter)
            response = self._response = client.send(request, stream=True, follow_redirects=False)
        except Exception as error:
            late = time.monotonic() >= step.deadline
            raise TransportFailure("deadline") if late else trace.failure(error) from error
        finally:
            interrupter.watch(math.inf)
        network = response.extensions.get("network_stream")
        if network and response.http_version != "HTTP/2" and not response.is_closed:
            interrupter.attach(network.get_extra_info("socket"))
        self._own_stream = network if isinstance(network, SocketStream) else None
        self._chunks = response.iter_bytes()
        return trace.response(response)

    def read(self, step: Read) -> bytes:
        interrupter = self._interrupter
        if step.optional and not interrupter.can_interrupt:
            return b""
        deadline = step.deadlines.begin_read()
        # The socket's own timeout serves for silence; only a nearer deadline needs more.
        is_near = deadline < step.deadlines.read_began + self._socket_timeout
        if is_near:
            self._give_up_at(deadline)
        try:
            chunk = next(self._chunks, b"")
        except Exception as error:
            late = is_near and time.monotonic() >= deadline
            raise (TransportFailure("deadline") if late else self._trace.failure(error)) from error
        finally:
            if is_near:
                self._give_up_at(math.inf)
        if interrupter.timed_out and not chunk:
            raise TransportFailure("deadline")
        return chunk

    def _give_up_at(self, deadline: float) -> None:
        if self._own_stream is None:  # it takes a thread to end a read of the caller's client
            self._interrupter.watch(deadline)
        elif self._interrupter.can_interrupt:  # else the connection is back in the pool
            self._own_stream.deadline = deadline

    def release(self) -> None:
        self._interrupter.finish()
        if self._response is not None:
            with suppress(Exception):  # a caller's transport that fails to close spoils no answer
                self._response.close()
        self._chunks = iter(())
