"""A relay on loopback that passes a real server's streams on, and cuts the first in mid-event."""

import json
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Exchange:
    request: dict
    text: str = ""
    """What the relay passed on in whole events."""


class Relay(ThreadingHTTPServer):
    daemon_threads = False  # so that closing waits for every exchange

    def __init__(self, upstream_url, cut_after=None):
        """The first stream is cut once `cut_after` characters of text have passed."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream_url)
        self.cut_after = cut_after
        self.exchanges = []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        relay = self.server
        body = self.rfile.read(int(self.headers["content-length"]))
        cut_after = None if relay.exchanges else relay.cut_after
        relay.exchanges.append(exchange := Exchange(json.loads(body)))
        with closing(HTTPConnection(relay.upstream.netloc)) as upstream:
            upstream.request("POST", self.path, body, {"content-type": "application/json"})
            response = upstream.getresponse()
            self.send_response(response.status)
            self.send_header("content-type", response.getheader("content-type"))
            self.send_header("transfer-encoding", "chunked")
            self.send_header("connection", "close")
            self.end_headers()
            with suppress(ConnectionError):  # the client leaves a reply that it cannot use
                self._pass_on(response, exchange, cut_after)

    def _pass_on(self, response, exchange, cut_after):
        for line in response:
            if line.startswith(b"data:"):
                if cut_after is not None and len(exchange.text) >= cut_after:
                    self._send_chunk(line[: len(line) // 2])
                    return
                exchange.text += json.loads(line[5:]).get("delta", {}).get("text", "")
            self._send_chunk(line)
        self._send_chunk(b"")

    def _send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass
