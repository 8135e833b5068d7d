"""Joins a response onto the blocks that the reader already has.

Nothing is rewound until the new response has something to put in its place, so that a call which
fails in the end still carries all that arrived.
"""

from collections import Counter

from .._types.blocks import THINKING_TYPES
from .._types.events import (
    NO_INDEX,
    DeltaEvent,
    Event,
    PlainDeltaEvent,
    Restarted,
    RewindEvent,
    TextDelta,
    block_start,
    block_stop,
    delta_event,
    index_of,
    rewind,
    text_of,
    with_index,
)
from .._wire.errors import AmbiguousContinuation
from .continuation import Continuation, calls_in
from .log import Log

# In place of an index, for a block of the reply that has no block of its own in the answer.
_DROPPED, _RESUMED = -1, -2
_GROWING = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_CITED = "the reply has citations where it joins the answer"


class Splice:
    """The response follows the answer's first `keep` blocks, and replaces any others."""

    joined = False
    """Whether the reader has been given any of the response. Until then its events are held."""
    doubt: AmbiguousContinuation | None = None
    """Why the response was turned down, if it is being read to its end all the same."""

    def __init__(self, log: Log, keep: int) -> None:
        self._log, self._keep = log, keep
        self._stale = log.ahead().blocks[keep:]
        self._held: list[Event] = []

    def feed(self, events: list[Event]) -> None:
        for event in events:
            if event.type == "message_start":
                self._message_start = event
            elif event.type == "rewind" or index_of(event) != NO_INDEX:
                self._feed(event)
            else:
                self._log.append(event)

    def _feed(self, event: Event) -> None:
        """Take an event that concerns the response's blocks."""
        raise NotImplementedError

    def _join(self) -> None:
        if not self.joined:
            self.joined = True
            self._log.extend([rewind(self._keep), *self._held] if self._stale else self._held)

    def finish(self, stop_reason: str, is_whole: bool) -> None:
        """The response has ended. Unless the answer `is_whole`, its last block stays open."""
        self._join()

    def interrupt(self) -> None:
        """The response has been cut."""


class RestartSplice(Splice):
    """The new response replaces everything."""

    def _feed(self, event: Event) -> None:
        self._join()
        self._log.append(event)

    def _join(self) -> None:
        if not self.joined:
            self._log.append(Restarted({"start": self._message_start.to_dict()}))
        super()._join()


class ResumeSplice(Splice):
    """The reply to a resumption token follows the complete blocks.

    It gives the block that was cut again, from its start. What the reader has of that is skipped,
    and is taken back only if the reply differs from it.
    """

    _matched = 0
    _repeated_citations = 0

    def _feed(self, event: Event) -> None:
        if event.type == "rewind":
            self._join()
            self._log.append(rewind(event.index + self._keep, bool(event.withdrawn)))
            return
        if type(event) is DeltaEvent:  # whatever gets through is new to the reader
            event = delta_event({"delta": event["delta"]}, event.index)
        event = with_index(event, index_of(event) + self._keep)
        if self.joined:
            self._pass(event)
        else:
            self._held.append(event)
            self._compare(event)

    def _compare(self, event: Event) -> None:
        cut = self._stale[0] if len(self._stale) == 1 and not self._stale[0].closed else None
        if cut is None or event.type == "content_block_stop":
            return self._join()
        new = ""
        if event.type == "content_block_start":
            if any(event.content_block.get(key) != cut.fields.get(key) for key in ("type", "id")):
                return self._join()
        elif event.type == "content_block_delta" and (field := _GROWING.get(event.delta.type)):
            piece = event.delta[field]
            expected = cut.text[self._matched : self._matched + len(piece)]
            if not piece.startswith(expected):
                return self._join()
            self._matched, new = self._matched + len(expected), piece[len(expected) :]
        if self._matched == len(cut.text):
            self.joined, self._repeated_citations = True, len(cut.citations)
            for held in self._held:
                if held.type == "content_block_delta" and held.delta.type not in _GROWING:
                    self._pass(held)
            if new:
                delta = event["delta"] | {str(field): new}
                self._log.append(delta_event({"delta": delta}, self._keep))
        return None

    def _pass(self, event: Event) -> None:
        is_citation = event.type == "content_block_delta" and event.delta.type == "citations_delta"
        if is_citation and self._repeated_citations and index_of(event) == self._keep:
            self._repeated_citations -= 1
        else:
            self._log.append(event)

    def finish(self, stop_reason: str, is_whole: bool) -> None:
        if is_whole:
            self._join()


class ContinueSplice(Splice):
    """The new response goes on from the kept blocks. Its events are held until it is trusted."""

    def __init__(self, log: Log, plan: Continuation) -> None:
        super().__init__(log, plan.keep)
        self._plan = plan
        self._matcher = plan.matcher  # until it has found the place where the reply joins
        self._index_map: list[int] = []  # for each block of the reply, its index in the answer
        self._next_index = plan.keep
        self._cut_in_text = not log.ahead().blocks[plan.keep - 1].closed
        # The block for the text after the anchor. One that has closed gets a successor.
        self._resumed_block = plan.keep - 1 if self._cut_in_text else None
        self._resumed_is_open = self._cut_in_text

    def feed(self, events: list[Event]) -> None:
        try:
            if not self.doubt:
                super().feed(events)
        except AmbiguousContinuation as doubt:
            if not self._plan.may_have_effects:
                raise
            # The server is ahead of us, and only the rest of the reply shows what it has run.
            self.doubt = doubt

    def _feed(self, event: Event) -> None:
        if event.type == "content_block_delta":
            self._delta(event)
        elif event.type == "content_block_start":
            self._start(event)
        elif event.type == "content_block_stop":
            if (index := self._index_map[event.index]) >= 0:
                self._emit(with_index(event, index))
            elif index == _RESUMED and not self._matcher:
                self._close_resumed()
        elif event.type == "rewind":
            self._rewind(event)

    def _start(self, event: Event) -> None:
        block = event.to_dict()["content_block"]
        kind = block["type"]
        # New thinking is signed for our request to go on, which the caller will never send.
        if kind in THINKING_TYPES or (kind == "text" and not self._plan.matcher):
            self._index_map.append(_DROPPED)
        elif kind == "text" and self._matcher:
            if block.get("citations"):
                raise AmbiguousContinuation(_CITED)
            self._index_map.append(_RESUMED)
        else:
            if self._matcher:
                self._resume(self._matcher.end(kind))
            self._close_resumed()
            self._index_map.append(self._next_index)
            self._emit(with_index(event, self._next_index))
            self._next_index += 1
            if kind != "text":
                self._judge_and_join()

    def _delta(self, event: PlainDeltaEvent | DeltaEvent) -> None:
        index, text = self._index_map[event.index], text_of(event)
        if index == _DROPPED or text == "":
            return
        if not self._matcher:
            self._emit(with_index(event, self._open_resumed() if index == _RESUMED else index))
        elif text is None:
            raise AmbiguousContinuation(_CITED)
        else:
            self._resume(self._matcher.feed(text))

    def _resume(self, text: str | None) -> None:
        """`text` is what follows the anchor, or `None` if that has not been passed yet."""
        if text is not None:
            self._matcher = None
        if text:
            self._emit(PlainDeltaEvent(TextDelta(text), self._open_resumed()))

    def _open_resumed(self) -> int:
        if self._resumed_block is None:
            self._resumed_block, self._resumed_is_open = self._next_index, True
            self._next_index += 1
            self._emit(block_start(self._resumed_block, {"type": "text", "text": ""}))
        return self._resumed_block

    def _close_resumed(self) -> None:
        if self._resumed_block is not None and self._resumed_is_open:
            self._resumed_is_open = False
            self._emit(block_stop(self._resumed_block))

    def _rewind(self, event: RewindEvent) -> None:
        forgotten = self._index_map[event.index :]
        placed = [index for index in forgotten if index >= 0]
        took_back_the_join = _RESUMED in forgotten or (placed and not self.joined)
        if took_back_the_join or (placed and (self._resumed_block or 0) > placed[0]):
            raise AmbiguousContinuation("the reply takes back the text where it joins the answer")
        del self._index_map[event.index :]
        if placed:
            self._next_index = placed[0]
            self._emit(rewind(placed[0], withdrawn=bool(event.withdrawn)))

    def _emit(self, event: Event) -> None:
        if self.joined:
            self._log.append(event)
            return
        self._held.append(event)
        if (text := text_of(event)) and self._plan.check.feed(text):
            self._judge_and_join()

    def _judge_and_join(self) -> None:
        if not self.joined:
            self._plan.check.judge()
            self._join()

    def finish(self, stop_reason: str, is_whole: bool) -> None:
        if self.doubt:
            raise self.doubt
        if stop_reason != "refusal":
            self._check_ending(is_whole)
        elif not self.joined:  # a refusal is final, and what came with it is to be discarded
            self._held = [block_stop(self._keep - 1)] if self._cut_in_text else []
            self._resumed_is_open = False
        if is_whole:
            self._close_resumed()
        self._join()

    def _check_ending(self, is_whole: bool) -> None:
        if self._matcher:
            self._resume(self._matcher.end(None))
        if not self.joined:
            self._plan.check.judge()
        made = calls_in(self._log.ahead().blocks) if self.joined else Counter()
        if is_whole and (missing := self._plan.calls - made):
            raise AmbiguousContinuation(f"the reply lacks {missing.total()} of the calls begun")
        more_was_due = self._cut_in_text or self._stale
        if more_was_due and not self.joined and self._plan.check.says_nothing:
            raise AmbiguousContinuation("the reply adds nothing, though more was coming")

    def interrupt(self) -> None:
        """Keep the held text that has raised no doubt, or short replies would never add up."""
        if self.joined or self.doubt or not (left := self._plan.check.length_to_keep()):
            return
        for at, event in enumerate(self._held):
            if event.type == "content_block_delta" and (text := text_of(event)):
                if left < len(text):
                    shortened = [PlainDeltaEvent(TextDelta(text[:left]), event.index)]
                    self._held[at:] = shortened if left else []
                    break
                left -= len(text)
        self._join()
