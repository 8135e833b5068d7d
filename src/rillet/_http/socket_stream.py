"""A blocking connection for httpcore, on a socket that another thread can always shut down.

httpcore's own stream makes its socket out of reach, and keeps it there until it has connected.
"""

import math
import re
import selectors
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import httpcore2

from .common import ERROR_STATUS_LINE

_READ_SIZE = 1 << 16
_WRITE_SIZE = 1 << 18
# How often a blocked upload looks whether the server has already refused the request.
_LOOK_SECONDS = 0.05
_BLANK_LINE = re.compile(rb"(?:\A|\n)\r?\n")
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class _TLS:
    """TLS in memory. Unlike an `SSLSocket` it can run inside TLS, as an HTTPS proxy requires."""

    def __init__(self, context: ssl.SSLContext, hostname: str | None) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.session = context.wrap_bio(self.incoming, self.outgoing, server_hostname=hostname)
        self.ended = False

    def shake_hands(self) -> bool:
        """Whether the handshake is complete."""
        try:
            self.session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def encrypt(self, data: bytes | memoryview) -> bytes:
        if data:
            self.session.write(data)
        return self.outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        self.incoming.write(data)
        records = []
        try:
            while record := self.session.read(_READ_SIZE):
                records.append(record)
            self.ended = True
        except ssl.SSLWantReadError:
            pass
        return b"".join(records)


class SocketStream(httpcore2.NetworkStream):
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.reading_head = False
        """While it is set, a `read` stops at a blank line, so that the body stays unread."""
        self.deadline = math.inf
        """When a read gives up, on the monotonic clock, however long its timeout is."""
        self._layers: list[_TLS] = []  # the outermost first
        self._unread = b""
        self._ended = False

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        data = self.receive(timeout)
        if self.reading_head and (blank := _BLANK_LINE.search(data, 0, max_bytes)):
            max_bytes = blank.end()
        self.unread(data[max_bytes:])
        return data[:max_bytes]

    def receive(self, timeout: float | None) -> bytes:
        """All that has arrived, as soon as anything has. It is empty at the end."""
        data, self._unread = self._unread, b""
        try:
            while not (data or self._ended):
                if self.deadline != math.inf:
                    timeout = min(timeout or math.inf, self.deadline - time.monotonic())
                    if timeout <= 0:
                        raise TimeoutError
                for layer in self._layers:
                    if layer.outgoing.pending:  # TLS owes an answer of its own, as to a new key
                        self._send(b"", timeout)
                data = self._receive_once(timeout)
        except TimeoutError as error:
            raise httpcore2.ReadTimeout(error) from error
        except OSError as error:
            raise httpcore2.ReadError(error) from error
        return data

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    def _receive_once(self, timeout: float | None) -> bytes:
        if timeout != self.socket.gettimeout():  # setting it is a system call
            self.socket.settimeout(timeout)
        data = self.socket.recv(_READ_SIZE)
        self._ended = not data
        for layer in self._layers:
            data = layer.decrypt(data)
            self._ended |= layer.ended
        return data

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        with map_socket_errors(httpcore2.WriteTimeout, httpcore2.WriteError):
            for start in range(0, len(buffer), _WRITE_SIZE):
                self._send(memoryview(buffer)[start : start + _WRITE_SIZE], timeout)

    def _send(self, data: bytes | memoryview, timeout: float | None) -> None:
        for layer in reversed(self._layers):
            data = layer.encrypt(data)
        unsent, last_progress = memoryview(data), time.monotonic()
        while unsent:
            self.socket.settimeout(min(timeout or _LOOK_SECONDS, _LOOK_SECONDS))
            try:
                unsent, last_progress = unsent[self.socket.send(unsent) :], time.monotonic()
            except TimeoutError:
                if self._is_refused():  # after a write error, httpcore reads the response
                    raise ConnectionAbortedError("the server has refused the request") from None
                if timeout is not None and time.monotonic() - last_progress >= timeout:
                    raise

    def _is_refused(self) -> bool:
        if len(self._unread) < _READ_SIZE:
            with suppress(BlockingIOError):
                self._unread += self._receive_once(0)
        return bool(ERROR_STATUS_LINE.match(self._unread))

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> Self:
        try:
            with map_socket_errors(httpcore2.ConnectTimeout, httpcore2.ConnectError):
                self._add_layer(_TLS(ssl_context, server_hostname), timeout)
        except BaseException:
            self.close()
            raise
        return self

    def _add_layer(self, layer: _TLS, timeout: float | None) -> None:
        while not layer.shake_hands():
            self._send(layer.outgoing.read(), timeout)
            layer.incoming.write(self._receive_once(timeout))
            if self._ended:
                layer.incoming.write_eof()
        self._send(layer.outgoing.read(), timeout)
        self._layers.append(layer)

    def close(self) -> None:
        self.socket.close()

    def get_extra_info(self, info: str) -> Any:
        if info == "is_readable":
            return bool(self._unread) or self._ended or _is_readable(self.socket)
        return self.socket if info == "socket" else None


def _is_readable(sock: socket.socket) -> bool:
    with _Selector() as selector:
        selector.register(sock, selectors.EVENT_READ)
        return bool(selector.select(0))


@contextmanager
def map_socket_errors(timeout: type[Exception], other: type[Exception]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise (timeout if isinstance(error, TimeoutError) else other)(error) from error
