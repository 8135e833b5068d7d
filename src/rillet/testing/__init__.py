"""Test an agent without a key: a scriptable Messages server on loopback, and a replay of
recordings."""

from ._replay import replay
from ._script import Cut, ErrorEvent, Raw, Reply, Request, Stall, Status, Thinking, ToolCall
from ._server import FakeServer

__all__ = [
    "Cut",
    "ErrorEvent",
    "FakeServer",
    "Raw",
    "Reply",
    "Request",
    "Stall",
    "Status",
    "Thinking",
    "ToolCall",
    "replay",
]
