"""Waking a thread that is blocked on a socket.

Closing a socket from another thread does not wake a blocked read, but shutting it down does.
"""

import math
import socket
import threading
import time
from contextlib import suppress
from typing import Any


class SocketInterrupter:
    """The socket that one request is using, as far as we know it."""

    def __init__(self) -> None:
        self.interrupted = False
        self.timed_out = False
        self._socket: socket.socket | None = None
        self._duplicate: socket.socket | None = None
        self._changed = threading.Condition(threading.RLock())
        self._watchdog: threading.Thread | None = None
        self._deadline = math.inf
        self._watched_until = math.inf
        self._finished = False

    @property
    def can_interrupt(self) -> bool:
        return self._socket is not None

    def attach(self, sock: socket.socket | None) -> None:
        with self._changed:
            if self._duplicate and self._duplicate is not sock:
                self._duplicate.close()
                self._duplicate = None
            self._socket = sock
            if self.interrupted:
                self.interrupt()

    def interrupt(self) -> None:
        with self._changed:
            self.interrupted = True
            if self._socket:
                with suppress(OSError):
                    # Not `SSLSocket.shutdown`, which drops TLS state under the reader's feet.
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def trace(self, event: str, info: dict[str, Any]) -> None:
        """httpcore's trace hook, which tells of a connection's steps on any client."""
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self.attach(info["return_value"].get_extra_info("socket"))
        elif event.endswith("start_tls.started") and type(self._socket) is socket.socket:
            # The handshake takes the descriptor away from the socket that we hold.
            self._duplicate = self._socket.dup()
            self.attach(self._duplicate)
        elif event.startswith("http2.") or event.endswith("response_closed.started"):
            self.attach(None)  # other requests use it, or are about to

    def watch(self, deadline: float) -> None:
        """Interrupt at `deadline`, on the monotonic clock, unless a later call moves it."""
        self._deadline = deadline
        if deadline < self._watched_until:
            with self._changed:
                if self._watchdog is None:
                    self._watchdog = threading.Thread(
                        target=self._keep_watch, name="rillet-deadline", daemon=True
                    )
                    self._watchdog.start()
                self._changed.notify()

    def _keep_watch(self) -> None:
        with self._changed:
            while not self._finished:
                # Set first, so that a deadline which is moved meanwhile always wakes us.
                self._watched_until = math.inf
                deadline = self._watched_until = self._deadline
                if (left := deadline - time.monotonic()) <= 0:
                    self.timed_out = True
                    self.interrupt()
                    return
                self._changed.wait(min(left, threading.TIMEOUT_MAX))

    def finish(self) -> None:
        with self._changed:
            self._finished = True
            self.attach(None)
            self._changed.notify()
        if self._watchdog:
            self._watchdog.join()
