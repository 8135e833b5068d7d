"""Stream events: the API's, rillet's own three, the tool loop's four, and the log's notes."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec

from .._json import Json
from .blocks import Citation, ContentBlock, ToolUseBlock, block_class
from .message import Attempt, Message, Usage
from .record import Record, Serializable, classes_by_type

if TYPE_CHECKING:
    from .errors import Error

NO_INDEX = -1


class _Plain(
    msgspec.Struct,
    Serializable,
    frozen=True,
    gc=False,
    tag_field="type",
    forbid_unknown_fields=True,
):
    """Decoded straight from bytes. A field more than these makes it a `Record` instead."""


class TextDelta(_Plain, frozen=True, tag="text_delta"):
    type: ClassVar[Literal["text_delta"]] = "text_delta"
    text: str


class ThinkingDelta(_Plain, frozen=True, tag="thinking_delta"):
    type: ClassVar[Literal["thinking_delta"]] = "thinking_delta"
    thinking: str
    estimated_tokens: ClassVar[int | None] = None


class InputJsonDelta(_Plain, frozen=True, tag="input_json_delta"):
    type: ClassVar[Literal["input_json_delta"]] = "input_json_delta"
    partial_json: str


class PlainDeltaEvent(_Plain, frozen=True, tag="content_block_delta"):
    """A delta of text, thinking or tool input with no further field: nearly every event."""

    type: ClassVar[Literal["content_block_delta"]] = "content_block_delta"
    delta: TextDelta | ThinkingDelta | InputJsonDelta
    index: int = NO_INDEX
    replayed: ClassVar[bool | None] = None
    number: ClassVar[int | None] = None


class _EventRecord(Record):
    number: int | None
    """Its place in a stored run, from 1 on. Only `runs.events` gives it."""


class SignatureDelta(Record):
    type: Literal["signature_delta"]
    signature: str


class CitationsDelta(Record):
    type: Literal["citations_delta"]
    citation: Citation


class CompactionDelta(Record):
    type: Literal["compaction_delta"]
    content: str | None
    encrypted_content: str | None


class _ThinkingRecord(Record):
    type: Literal["thinking_delta"]
    estimated_tokens: int | None


OtherDelta = SignatureDelta | CitationsDelta | CompactionDelta
_DELTA_CLASSES = classes_by_type(OtherDelta | _ThinkingRecord)


class DeltaEvent(_EventRecord):
    """Any other delta. It reads like the plain kind."""

    type: Literal["content_block_delta"]
    index: int
    replayed: bool | None

    @property
    def delta(self) -> TextDelta | ThinkingDelta | InputJsonDelta | OtherDelta:
        wire = self._wire["delta"]
        delta: OtherDelta = _DELTA_CLASSES.get(wire["type"], Record)(wire)
        return delta


class MessageStartEvent(_EventRecord):
    type: Literal["message_start"]
    message: Message


class BlockStartEvent(_EventRecord):
    type: Literal["content_block_start"]
    index: int

    @property
    def content_block(self) -> ContentBlock:
        wire = self._wire["content_block"]
        return block_class(wire)(wire)


class BlockStopEvent(_EventRecord):
    type: Literal["content_block_stop"]
    index: int
    incomplete: bool | None
    content_block: ContentBlock
    """The finished block, in `for event in stream`."""


class MessageDelta(Record):
    stop_reason: str
    stop_sequence: str | None
    stop_details: Any
    container: Any


class MessageDeltaEvent(_EventRecord):
    type: Literal["message_delta"]
    delta: MessageDelta
    usage: Usage
    context_management: Any
    input_transformations: Any


class MessageStopEvent(_EventRecord):
    type: Literal["message_stop"]
    message: Message
    _attempts: "tuple[Attempt, ...]" = ()  # of one that comes from a journal, without its message


class RetryEvent(_EventRecord):
    """Request number `attempt` failed for `cause`; the next follows in `delay` seconds.

    It will ask `model` at `base_url`, and may have to wait longer in a rate limit's queue.
    """

    type: Literal["retry"]
    attempt: int
    delay: float
    cause: str
    model: str | None
    base_url: str
    error: "Error"


class RewindEvent(_EventRecord):
    """Forget block `index` and all after it; numbering goes on from there."""

    type: Literal["rewind"]
    index: int
    withdrawn: bool | None
    """True if the server itself marked the block as incomplete."""


class NoticeEvent(_EventRecord):
    """The server broke the protocol in the way that `kind` names; `message` says how it read."""

    type: Literal["notice"]
    kind: str
    message: str


class ToolStartEvent(_EventRecord):
    """A tool is about to run. The history says by now that its outcome is unknown."""

    type: Literal["tool_start"]
    tool_use_id: str
    call: ToolUseBlock


class ToolResultEvent(_EventRecord):
    """A call has been answered. `error` is what the tool raised, if it did."""

    type: Literal["tool_result"]
    tool_use_id: str
    is_error: bool
    denied: bool | None
    """True if the call was not run because its approval was refused."""
    content: str | list[Json]
    call: ToolUseBlock
    error: Exception | None


class TurnEndEvent(_EventRecord):
    """A turn and its results are in `run.messages`; the next request has not been built yet."""

    type: Literal["turn_end"]
    turn: int
    message: Message


class CompactionEvent(_EventRecord):
    """In `run.messages`, `summary` has taken the place of a number of messages, `replaced`."""

    type: Literal["compaction"]
    summary: str
    replaced: int


class UnknownEvent(_EventRecord):
    """An event of a type that rillet does not know, kept whole."""

    # At run time it is the server's own. A wider annotation would keep type checkers from telling
    # the other events apart by their `type`.
    type: Literal["unknown"]


class Note(UnknownEvent):
    """An event of the log that no reader is shown. Its type is "rillet." and its class's name."""

    def __init__(self, fields: Json, /, **local: Any) -> None:
        super().__init__({"type": f"rillet.{type(self).__name__}"} | fields, **local)


class Restarted(Note):
    """Another response now gives the answer."""

    start: MessageStartEvent


Event = (
    MessageStartEvent
    | BlockStartEvent
    | PlainDeltaEvent
    | DeltaEvent
    | BlockStopEvent
    | MessageDeltaEvent
    | MessageStopEvent
    | RetryEvent
    | RewindEvent
    | NoticeEvent
    | ToolStartEvent
    | ToolResultEvent
    | TurnEndEvent
    | CompactionEvent
    | UnknownEvent
)
_CLASSES = classes_by_type(Event)


def event_from_dict(wire: Json) -> Event:
    """The event whose `to_dict()` gave `wire`."""
    if wire["type"] == "content_block_delta":
        return delta_event(wire, wire["index"])
    notes = (note for note in Note.__subclasses__() if wire["type"] == f"rillet.{note.__name__}")
    event: Event = (_CLASSES.get(wire["type"]) or next(notes, UnknownEvent))(wire)
    return event


def delta_event(fields: Json, index: int) -> PlainDeltaEvent | DeltaEvent:
    wire = {"type": "content_block_delta"} | fields | {"index": index}
    try:
        return msgspec.convert(wire, PlainDeltaEvent)
    except (msgspec.ValidationError, UnicodeError):
        return DeltaEvent(wire)


def block_start(index: int, block: Json, original: Json | None = None) -> BlockStartEvent:
    """`original` is the wire event, whose other fields are kept."""
    ours = {"type": "content_block_start", "index": index, "content_block": block}
    return BlockStartEvent((original or {}) | ours)


def block_stop(index: int, original: Json | None = None) -> BlockStopEvent:
    return BlockStopEvent((original or {}) | {"type": "content_block_stop", "index": index})


def rewind(index: int, withdrawn: bool = False) -> RewindEvent:
    mark = {"withdrawn": True} if withdrawn else {}
    return RewindEvent({"type": "rewind", "index": index} | mark)


def index_of(event: Event) -> int:
    """The block that `event` belongs to, or `NO_INDEX`."""
    if isinstance(event, PlainDeltaEvent | DeltaEvent | BlockStartEvent | BlockStopEvent):
        return event.index
    return NO_INDEX


def with_index(event: Event, index: int) -> Event:
    """An event of a block, for the block `index`."""
    if index_of(event) == index:
        return event
    if isinstance(event, PlainDeltaEvent):
        return PlainDeltaEvent(event.delta, index)
    return type(event)(event._wire | {"index": index})


def text_of(event: Event) -> str | None:
    """The text that `event` adds to a text block, or `None` if it is no text delta."""
    if event.type == "content_block_delta" and event.delta.type == "text_delta":
        return event.delta.text
    return None
