"""The fake server's sockets: HTTP/1.1 on loopback, with keep-alive and chunked bodies."""

import json
import math
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException, parse_headers, responses
from io import BufferedReader

from .._json import as_object
from ._responses import Playback
from ._script import Request


class Listener:
    def __init__(self, respond: Callable[[Request], Playback], tls: ssl.SSLContext | None) -> None:
        self.accepted = 0
        self.open: dict[threading.Thread, socket.socket] = {}
        self._respond = respond
        self._tls = tls
        self._closed = False
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self.port: int = self._socket.getsockname()[1]
        self._acceptor = threading.Thread(target=self._accept, name="fake-server", daemon=True)
        self._acceptor.start()

    def _accept(self) -> None:
        while True:
            connection, _ = self._socket.accept()
            if self._closed:
                connection.close()
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                connection = self._tls.wrap_socket(connection, True, do_handshake_on_connect=False)
            thread = threading.Thread(
                target=self._serve, args=[connection], name="fake-server", daemon=True
            )
            self.accepted += 1
            self.open[thread] = connection
            thread.start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with (
                suppress(OSError, HTTPException),
                connection,
                connection.makefile("rb") as incoming,
            ):
                while (request := _read(incoming)) and _play(connection, self._respond(request)):
                    pass
        finally:
            del self.open[threading.current_thread()]

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()  # wakes `accept`
        self._acceptor.join()
        self._socket.close()
        for thread, connection in self.open.copy().items():
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
            thread.join()


def _read(incoming: BufferedReader) -> Request | None:
    words = incoming.readline().decode("latin-1").split()
    if len(words) != 3:
        return None
    headers = {name.lower(): value for name, value in parse_headers(incoming).items()}
    body = None
    with suppress(ValueError):
        body = json.loads(incoming.read(int(headers.get("content-length", 0))))
    return Request(words[0], words[1], headers, as_object(body))


def _play(connection: socket.socket, playback: Playback) -> bool:
    """Returns whether the connection can take another request."""
    if not _wait(connection, playback.wait_first):
        return False
    lines = [
        f"HTTP/1.1 {playback.status} {responses.get(playback.status, 'Unknown')}",
        "transfer-encoding: chunked",
        *(f"{name}: {value}" for name, value in playback.headers.items()),
    ]
    connection.sendall("\r\n".join([*lines, "", ""]).encode())
    for item in playback.body:
        if not isinstance(item, bytes):
            if not _wait(connection, item):
                return False
        elif item:
            connection.sendall(b"%x\r\n%s\r\n" % (len(item), item))
    if playback.ending == "finish":
        connection.sendall(b"0\r\n\r\n")
    elif playback.ending == "silence":
        _wait(connection, math.inf)
    return playback.ending == "finish"


def _wait(connection: socket.socket, seconds: float) -> bool:
    """Returns whether the client is still there."""
    if seconds <= 0:
        return True
    connection.settimeout(None if seconds == math.inf else seconds)
    try:
        connection.recv(1)
    except TimeoutError:
        return True
    finally:
        connection.settimeout(None)
    return False
