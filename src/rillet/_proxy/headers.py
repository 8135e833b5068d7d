"""Which headers go on to the other side."""

from collections.abc import Iterable

HeaderList = list[tuple[str, str]]

_OF_ONE_CONNECTION = frozenset(
    {
        "connection",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# For a body that is decoded on the way, and may be written anew.
OF_ENCODED_BODY = ("accept-encoding", "content-encoding", "content-length")


def end_to_end(headers: Iterable[tuple[str, str]], without: Iterable[str] = ()) -> HeaderList:
    """`headers` in lower case, less those that concern only one connection (RFC 9110, 7.6.1)."""
    lowered = [(name.lower(), value) for name, value in headers]
    listed = ",".join(value for name, value in lowered if name == "connection").lower()
    dropped = _OF_ONE_CONNECTION.union(without, map(str.strip, listed.split(",")))
    return [(name, value) for name, value in lowered if name not in dropped]
