"""The parts of HTTP that the core and the transports pass to each other."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec


class Headers(Mapping[str, str]):
    """Response headers, looked up in any case."""

    def __init__(self, items: Iterable[tuple[str, str]] = ()) -> None:
        self._values = {name.lower(): value for name, value in items}

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Headers({self._values})"

    @property
    def request_id(self) -> str | None:
        return self.get("request-id") or self.get("x-request-id")


class Response(msgspec.Struct, frozen=True):
    """A status and headers. `text` is the body of an error response, and empty otherwise."""

    status_code: int
    headers: Headers
    text: str = ""

    def json(self) -> Any:
        return json.loads(self.text)


class Request(msgspec.Struct, frozen=True):
    method: str
    url: str
    headers: dict[str, str]
    body: bytes

    @property
    def shown_url(self) -> str:
        """Without the query, where some gateways take a credential."""
        return self.url.partition("?")[0]

    def __repr__(self) -> str:
        return f"<Request {self.method} {self.shown_url}>"
