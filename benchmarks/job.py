"""What one measured process is told to do, and what it reports."""

from typing import Any, Literal, NamedTuple, Self

Contender = Literal["rillet", "anthropic", "floor"]
Transport = Literal["sync", "async", "aiohttp"]
Figures = dict[str, Any]

CONTENDERS: tuple[Contender, ...] = ("rillet", "anthropic", "floor")
TRANSPORTS: tuple[Transport, ...] = ("sync", "async", "aiohttp")
DUMMY_KEY = "benchmark-key"


class Order(NamedTuple):
    """An answer and its timing. It travels as the prompt, so any client can ask for it."""

    shape: str
    size: int
    pace_ms: int = 0
    """The time between events; 0 sends them as fast as the client reads."""
    quorum: int = 1
    """A paced answer stops halfway until this many are open, to prove that they overlap."""
    cuts: int = 0
    """How often the connection drops in the course of the answer."""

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
    probe: Literal[
        "cost", "heap", "arrivals", "start", "nap", "stall", "terminal", "follower", "takeover"
    ] = "cost"
    streams: int = 1
    """How many at once: tasks, or threads with the sync transport."""
    repeats: int = 1
    """How many times in a row, for work that is too short to time once."""
    history: int = 0
    """The bytes of conversation before the question."""
    journal: bool = False
