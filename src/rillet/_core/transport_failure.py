"""How a step fails when the connection does, whichever HTTP library is in use."""

from collections.abc import Iterator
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
    "no_descriptor",
]


class TransportFailure(Exception):
    def __init__(self, kind: FailureKind, detail: str = "") -> None:
        super().__init__(detail)
        self.kind = kind


def causes(error: BaseException) -> Iterator[BaseException]:
    """`error`, and then what led to it, each once. Libraries wrap and group a network's errors."""
    waiting, seen = [error], set()
    while waiting:
        if id(link := waiting.pop()) in seen:  # a chain can loop
            continue
        seen.add(id(link))
        yield link
        if (earlier := link.__cause__ or link.__context__) is not None:
            waiting.append(earlier)
        if isinstance(link, BaseExceptionGroup):
            waiting.extend(link.exceptions)
