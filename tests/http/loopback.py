"""Servers and proxies on loopback that a test scripts byte by byte."""

import json
import re
import select
import socket
import threading
from contextlib import nullcontext, suppress
from functools import partial

MESSAGE = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "fake-model",
    "content": [{"type": "text", "text": "Hi"}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 1, "output_tokens": 1},
}


class Listener:
    """Calls `handle(sock)` for each connection, in a thread of its own."""

    def __init__(self, handle, tls=None):
        self._handle, self._tls = handle, tls
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._threads = [threading.Thread(target=self._accept, daemon=True)]
        self.address = f"127.0.0.1:{self._socket.getsockname()[1]}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.connections = 0
        self._threads[0].start()

    def _accept(self):
        with suppress(OSError):
            while True:
                sock, _ = self._socket.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=[sock], daemon=True).start()

    def _serve(self, sock):
        wrap = partial(self._tls.wrap_socket, server_side=True) if self._tls else nullcontext
        with suppress(OSError, EOFError), sock, wrap(sock) as ready:
            self._handle(ready)

    def close(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def read_exactly(sock, size):
    data = bytearray()
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise EOFError
        data += more
    return bytes(data)


def read_head(sock):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += read_exactly(sock, 1)
    return head


def read_body(sock, head):
    length = re.search(rb"(?i)content-length: (\d+)", head)
    return read_exactly(sock, int(length[1]) if length else 0)


def respond(sock, status="200 OK", body=MESSAGE):
    data = json.dumps(body).encode()
    head = f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {len(data)}"
    sock.sendall(f"{head}\r\n\r\n".encode())
    sock.sendall(data)


def read_until_closed(sock):
    while sock.recv(1 << 16):
        pass


def relay(sock, port):
    with socket.create_connection(("127.0.0.1", port)) as upstream:
        other = {sock: upstream, upstream: sock}
        while True:
            for ready in select.select(list(other), [], [])[0]:
                if not (data := ready.recv(1 << 16)):
                    return
                other[ready].sendall(data)


def tunnel(sock):
    port = int(re.match(rb"CONNECT 127\.0\.0\.1:(\d+) ", read_head(sock))[1])
    sock.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
    relay(sock, port)


def socks(sock):
    read_exactly(sock, 3)
    sock.sendall(b"\x05\x00")
    port = int.from_bytes(read_exactly(sock, 10)[-2:])
    # The address that it claims to have bound holds a blank line.
    sock.sendall(b"\x05\x00\x00\x01\n\n\r\n\x00\x00")
    relay(sock, port)
