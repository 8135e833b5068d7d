"""How patient a client is."""

import math
from typing import Literal

import msgspec

from ._types.errors import UsageError

DEFAULT_MAX_TURNS = 50

Recovery = Literal["continue", "prefill", "restart", "off"]
Hold = Literal["auto", "all", "nothing"]


class Retry(msgspec.Struct, frozen=True):
    """When to send a request again. Times are in seconds."""

    max_retries: int = 3
    """Retries in a row that may get no further than before. 0 turns retries off."""
    network_delay: float = 1.0
    """The first wait after a failed, dropped or stalled connection. It doubles each time."""
    status_delay: float = 2.0
    """The first wait after a 408, 409, 429 or 5xx. It doubles each time."""
    max_delay: float = 10.0
    """Where the doubling stops."""
    max_wait: float = 300.0
    """The longest wait that a server may ask for; a longer one is raised at once."""
    max_requests: int = 20
    """Requests in all, however far each gets."""
    rerun_server_tools: bool = False
    """Whether recovery may make the server repeat an MCP call or a code execution."""

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if not (isinstance(value, int | float) and value >= 0):
                raise UsageError(f"Retry's {name} must be a number, 0 or more, not {value!r}.")


class _Default(float):
    """Tells a limit that was left alone from the same number given on purpose."""


class Timeouts(msgspec.Struct, frozen=True):
    """Limits in seconds; `None` is no limit."""

    connect: float | None = 30
    read: float | None = _Default(300)
    """Silence: no byte at all. A call that is not streamed gets twice the default."""
    write: float | None = 30
    progress: float | None = 900
    """A stream that sends only pings."""
    total: float | None = None
    """The whole call, with its retries and waits."""

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise UsageError(
                    f"The {name} timeout must be a number of seconds above 0, "
                    f"or None for no limit, not {value!r}."
                )


def unstreamed(timeouts: Timeouts) -> Timeouts:
    """Such a call is silent for as long as the model works."""
    if isinstance(timeouts.read, _Default):
        return msgspec.structs.replace(timeouts, read=2 * timeouts.read)
    return timeouts


class NotGiven:
    """Stands for an argument that was left out, where `None` has a meaning."""

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "NOT_GIVEN"


NOT_GIVEN = NotGiven()


def is_given(value: object) -> bool:
    # By name, so that the official SDK's markers count too.
    return type(value).__name__ not in ("NotGiven", "Omit")
