"""How a step fails when the connection does, whichever HTTP library is in use."""

from typing import Literal

FailureKind = Literal[
    "connect_timeout",
    "write_timeout",
    "read_timeout",
    "deadline",
    "unreachable",
    "dropped",
    "stale_connection",
    "proxy",
    "proxy_auth",
    "certificate",
    "client_error",
    "misuse",
]


class TransportFailure(Exception):
    def __init__(self, kind: FailureKind, detail: str = "") -> None:
        super().__init__(detail)
        self.kind = kind
