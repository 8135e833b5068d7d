"""What one measured process is told to do, and what it reports."""

from typing import Any, Literal, NamedTuple, Self

Contender = Literal["rillet", "anthropic", "floor"]
Transport = Literal["sync", "async", "aiohttp"]
Figures = dict[str, Any]

CONTENDERS: tuple[Contender, ...] = ("rillet", "anthropic", "floor")
DUMMY_KEY = "benchmark-key"


class Order(NamedTuple):
    """An answer and its timing. It travels as the prompt, so any client can ask for it."""

    shape: str
    size: int
    pace_ms: int = 0
    """The time between events; 0 sends them as fast as the client reads."""
    quorum: int = 1
    """A paced answer stops halfway until this many are open, to prove that they overlap."""

    @property
    def prompt(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def parse(cls, prompt: str) -> Self:
        shape, *numbers = prompt.split()
        return cls(shape, *map(int, numbers))


class Job(NamedTuple):
    contender: Contender
    order: Order
    transport: Transport = "sync"
    view: Literal["text", "events", "changes"] = "text"
    probe: Literal["cost", "heap", "arrivals", "start", "nap", "terminal"] = "cost"
    streams: int = 1
