"""What a journal stores, and the interface of a store.

A run is a head and a list of entries. An entry is a batch of events, as a JSON array. A store knows
nothing of either: it only makes each write atomic, and refuses one that rests on an old reading.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import msgspec

from .._json import Json, encode_json
from .._types.blocks import ToolUseBlock, restored_block
from .._types.errors import JournalError

FORMAT = 1
MOST_OWNERS_LOST = 5

Status = Literal["running", "interrupted", "failed", "waiting", "done", "cancelled"]


class Head(msgspec.Struct, frozen=True):
    """How a run stands. It does not change as the run's events are added."""

    nonce: str
    """Tells a run from a later one under the same id."""
    status: Status = "running"
    owner: str | None = None
    lease: float = 0.0
    """The seconds for which each write keeps the run its owner's."""
    owners_lost: int = 0
    """In a row, with no progress between them."""
    turn: int = 0
    """The turn that `pending` and `verdicts` are for. Some gateways use a call's id again."""
    pending: list[Json] = []
    verdicts: dict[str, bool | str] = {}
    error: Json | None = None
    options: Json = {}
    """The latest limits that callers gave. For any other, the one in the first event holds."""
    format: int = FORMAT

    def changed(self, **fields: object) -> "Head":
        return msgspec.structs.replace(self, **fields)

    def encode(self) -> bytes:
        return encode_json(msgspec.to_builtins(self))


class _Versioned(msgspec.Struct):
    format: int


class Row(NamedTuple):
    """A run as a store has it at one moment."""

    encoded_head: bytes
    version: int
    """How many writes there have been."""
    length: int
    """How many entries there are."""
    age: float
    """Seconds since the last write, on the store's clock, so that no two machines need agree."""
    entries: Sequence[bytes] = ()
    """Those that were asked for."""

    @property
    def head(self) -> Head:
        try:
            if (found := msgspec.json.decode(self.encoded_head, type=_Versioned).format) > FORMAT:
                raise newer_format(found)
            return msgspec.json.decode(self.encoded_head, type=Head)
        except msgspec.DecodeError as error:
            raise JournalError(f"A run in the journal is damaged: {error}.") from None

    @property
    def status(self) -> Status:
        """The head's, unless its owner has fallen silent."""
        head = self.head
        if head.status != "running" or self.age <= head.lease:
            return head.status
        return "failed" if head.owners_lost + 1 >= MOST_OWNERS_LOST else "interrupted"

    @property
    def pending(self) -> list[ToolUseBlock]:
        """The calls that wait for a verdict."""
        head = self.head
        blocks = map(restored_block, head.pending if head.status == "waiting" else [])
        return [b for b in blocks if isinstance(b, ToolUseBlock) and b.id not in head.verdicts]


def newer_format(found: int) -> JournalError:
    return JournalError(
        f"The journal has format {found}, and this version of rillet reads up to {FORMAT}. "
        "Upgrade rillet."
    )


class Write(NamedTuple):
    """Made only if the run's head is still `expected`, which is `None` for a new run."""

    run_id: bytes
    expected: bytes | None
    head: bytes | None
    """`None` deletes the run."""
    keep: float | None
    """The seconds after which the store removes the run, unless it is written again."""
    version: int | None = None
    """If given, the run must have had no other write since this version."""
    entry: bytes | None = None

    def was_made(self, after: Row | None) -> bool:
        """Judged by the outcome, so a write whose reply was lost may safely be sent again."""
        if after is None or self.head is None:
            return after is None and self.head is None
        return after.encoded_head == self.head and self.version in (None, after.version - 1)


class Store(Protocol):
    """One thread uses it at a time. Each method raises `JournalError` if the store fails."""

    name: str

    def read(self, starts: Sequence[tuple[bytes, int]], limit: int) -> list[Row | None]:
        """For each id and position, the run with at most `limit` entries from there on."""

    def write(self, writes: Sequence[Write], sync: bool) -> list[Row | None]:
        """Returns each run as it is afterwards. With `sync`, all so far is then on the disk."""

    def ids(self, prefix: bytes) -> list[bytes]: ...

    def rest(self) -> None:
        """There is no work for now."""
