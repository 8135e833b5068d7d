"""Blocking HTTP through httpx2, which another thread or a deadline can interrupt."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol

import httpx2

from .._core.steps import Read, Send, TransportFailure
from .._types.errors import UsageError
from .._types.http import Response
from .connections import Connection, Connections, Registry, origin_of, reporting_no_descriptor
from .request import SOCKS_FAILED, RequestTrace


class _Closable(Protocol):
    def close(self) -> None: ...


class ClientPool:
    def __init__(self, http_client: Any) -> None:
        if not isinstance(http_client, httpx2.Client | None):
            raise UsageError(f"http_client must be an httpx2.Client, not {type(http_client)}.")
        self.uses_proxies = True
        self.callers_client = http_client
        # By process too: after a fork, two that shared a connection would mix up their answers.
        self._own: dict[tuple[int, tuple[str, str]], Connections[httpx2.Client]] = {}
        self._streams: Registry[_Closable] = Registry()
        self._closed = False

    def register(self, stream: _Closable) -> None:
        self._streams.add(stream)  # first, so that a `close()` in another thread cannot miss it
        if self._closed:
            raise UsageError("The client is closed. Make a new one.")

    def connections_to(self, url: str) -> Connections[httpx2.Client]:
        key = os.getpid(), origin_of(url)
        return self._own.get(key) or self._own.setdefault(
            key, Connections(httpx2.Client, url, self.uses_proxies, httpx2.Client.close)
        )

    def close(self) -> None:
        self._closed = True
        for stream in self._streams.members():
            stream.close()
        for connections in list(self._own.values()):
            for client in connections.close():
                client.close()


class Exchange:
    """One request and its response. Only `interrupt()` may be called from another thread."""

    _trace: RequestTrace
    _connections: Connections[httpx2.Client]

    def __init__(self) -> None:
        self._interrupter = _Interrupter()
        self._connection: Connection[httpx2.Client] | None = None
        self._response: httpx2.Response | None = None
        self._chunks: Iterator[bytes] = iter(())
        self._socket_timeout = math.inf

    def interrupt(self) -> None:
        self._interrupter.interrupt()

    def open(self, pool: ClientPool, step: Send) -> Response:
        client = pool.callers_client
        if client and client.is_closed:
            raise TransportFailure("misuse", "the HTTP client is closed")
        self._socket_timeout = step.timeouts.read or math.inf
        trace = self._trace = RequestTrace(step, not client, step.deadline - time.monotonic())
        with reporting_no_descriptor(trace.was_sent):
            if not client:
                self._connections = pool.connections_to(step.request.url)
                self._connection = self._connections.take(step.new_connection)
                client = self._connection.client
            try:
                self._interrupter.watch(step.deadline)
                response = self._response = self._send(client)
            except Exception as error:
                late = time.monotonic() >= step.deadline
                raise TransportFailure("deadline") if late else trace.failure(error) from error
            finally:
                self._interrupter.watch(math.inf)
        network = response.extensions.get("network_stream")
        if network and response.http_version != "HTTP/2" and not response.is_closed:
            self._interrupter.attach(network)
        self._chunks = response.iter_bytes()
        return trace.response(response)

    def _send(self, client: httpx2.Client) -> httpx2.Response:
        trace, interrupter, connection = self._trace, self._interrupter, self._connection
        may_connect = connection is None  # the caller's client, with its hooks, stays in its thread

        def hook(event: str, info: dict[str, Any]) -> None:
            if event.endswith("connect_tcp.started") and not may_connect:
                raise _MustConnect
            interrupter.note(event, info)
            trace.note(event, info)
            if event == SOCKS_FAILED:
                trace.stream.close()

        request = trace.build_request(client, hook)
        send = partial(client.send, request, stream=True, follow_redirects=False)
        if connection is None:
            return send()
        if connection.stream:
            interrupter.attach(connection.stream)
            with suppress(_MustConnect):
                return send()
        may_connect = True
        return interrupter.send_in_thread(send)

    def read(self, step: Read) -> bytes:
        interrupter = self._interrupter
        if step.deadlines.is_optional and not interrupter.can_interrupt:
            return b""
        deadline = step.deadlines.begin_read()
        # The socket's own timeout serves for silence; only a nearer deadline needs a thread.
        is_near = deadline < step.deadlines.read_began + self._socket_timeout
        try:
            if is_near:
                interrupter.watch(deadline)
            chunk = next(self._chunks, b"")
        except Exception as error:
            late = interrupter.timed_out or (is_near and time.monotonic() >= deadline)
            raise (TransportFailure("deadline") if late else self._trace.failure(error)) from error
        finally:
            if is_near:
                interrupter.watch(math.inf)
        if interrupter.timed_out and not chunk:
            raise TransportFailure("deadline")
        return chunk

    def release(self) -> None:
        self._interrupter.finish()
        response, connection, self._connection = self._response, self._connection, None
        if response is not None:
            with suppress(Exception):  # a caller's transport that fails to close spoils no answer
                response.close()
        self._chunks = iter(())
        if connection:
            connection.stream = response and response.extensions.get("network_stream")
            for client in self._connections.put_back(connection):
                client.close()


class _MustConnect(Exception):
    """The idle connection has expired, or the server has closed it."""


class _Interrupter:
    """Wakes the thread that waits for one request.

    Closing a socket from another thread does not end a blocked read, but shutting it down does.
    """

    def __init__(self) -> None:
        self.timed_out = False
        self._interrupted = False
        self._socket: socket.socket | None = None
        self._duplicate: socket.socket | None = None
        self._is_out_of_reach = False
        """Whether the request is waiting on a socket that we do not have."""
        self._changed = threading.Condition(threading.RLock())
        self._watchdog: threading.Thread | None = None
        self._deadline = math.inf
        self._watched_until = math.inf

    @property
    def can_interrupt(self) -> bool:
        return self._socket is not None

    def attach(self, stream: Any) -> None:
        self._use(stream.get_extra_info("socket"))

    def _use(self, sock: socket.socket | None) -> None:
        with self._changed:
            if self._duplicate and self._duplicate is not sock:
                self._duplicate.close()
                self._duplicate = None
            self._socket, self._is_out_of_reach = sock, False
            if self._interrupted:
                self.interrupt()

    def interrupt(self) -> None:
        with self._changed:
            self._interrupted = True
            self._changed.notify_all()
            if self._socket:
                with suppress(OSError):
                    # Not `SSLSocket.shutdown`, which drops TLS state under the reader's feet.
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def note(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            if self._interrupted:  # `ssl` can lose a socket that is shut down before it is wrapped
                self._use(None)
                info["return_value"].close()
                raise ConnectionAbortedError
            self.attach(info["return_value"])
        elif event.endswith("start_tls.started") and type(self._socket) is socket.socket:
            self._keep_through_handshake(self._socket)
        elif "http2." in event or event.endswith(("start_tls.failed", "response_closed.started")):
            self._use(None)  # it is closed, or other requests may use it

    def _keep_through_handshake(self, sock: socket.socket) -> None:
        """The handshake takes the descriptor away from the socket that we hold."""
        with self._changed:
            try:
                self._duplicate = sock.dup()
                self._use(self._duplicate)
            except OSError:  # no descriptor is left, which is no reason to give up a connection
                self._is_out_of_reach = True

    def send_in_thread(self, send: Callable[[], httpx2.Response]) -> httpx2.Response:
        """httpcore shows a socket only once it has connected, so a thread waits for that.

        If it is interrupted before then, the thread is left to close the socket, unused.
        """
        sent: Future[httpx2.Response] = Future()

        def run() -> None:
            try:
                sent.set_result(send())
            except BaseException as error:
                sent.set_exception(error)
            with self._changed:
                self._changed.notify_all()

        with self._changed:
            if self._interrupted:
                raise ConnectionAbortedError
            self._socket, self._is_out_of_reach = None, True
        thread = threading.Thread(
            target=copy_context().run, args=[run], name="rillet-connect", daemon=True
        )
        try:
            thread.start()
            with self._changed:
                self._changed.wait_for(lambda: sent.done() or self._interrupted)
        finally:
            if not sent.done():  # as after Ctrl-C
                self.interrupt()
            if sent.done() or not self._is_out_of_reach:
                thread.join()
        if not sent.done():
            raise ConnectionAbortedError
        try:
            return sent.result()
        finally:
            sent = Future()  # else it and its error would keep each other, and the body, in memory

    def watch(self, deadline: float) -> None:
        """Interrupt at `deadline`, on the monotonic clock, unless a later call moves it."""
        self._deadline = deadline
        if deadline < self._watched_until:
            with self._changed:
                if self._watchdog is None:
                    watchdog = threading.Thread(
                        target=self._keep_watch, name="rillet-deadline", daemon=True
                    )
                    watchdog.start()
                    self._watchdog = watchdog
                self._changed.notify_all()

    def _keep_watch(self) -> None:
        """It ends when it finds no deadline, so that a stream which is dropped keeps no thread."""
        with self._changed:
            while True:
                # Set first, so that a deadline which is moved meanwhile always reaches us.
                self._watched_until = math.inf
                deadline = self._watched_until = self._deadline
                if deadline == math.inf:
                    break
                if (left := deadline - time.monotonic()) <= 0:
                    self.timed_out = True
                    self.interrupt()
                    break
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            self._watchdog = None

    def finish(self) -> None:
        with self._changed:
            self._deadline, watchdog = math.inf, self._watchdog
            self._use(None)
            self._changed.notify_all()
        if watchdog:
            watchdog.join()
