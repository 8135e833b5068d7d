"""The answer's text, each character once."""

from typing import Any

from .._options import Hold
from .._types.errors import RewindError
from .._types.events import Event, PlainDeltaEvent, RestartEvent, TextDelta, text_of
from .._types.message import Message, resumption_token
from .holdback import HoldTurn
from .inbox import Inbox
from .views import RESTARTED, View, rewind_error


class TextView(View[str]):
    """After a rewind it skips new text that repeats what it gave, and raises where they differ."""

    def __init__(self, inbox: Inbox, hold: Hold) -> None:
        super().__init__(inbox, HoldTurn(inbox) if hold == "all" else None)
        # With "all", a withdrawn block is never shown, so its replay is new to the reader.
        self._hides_replayed = hold != "all"
        self.shown: Message | None = None
        """While this view is ahead of the fold: the message that it showed."""
        self._text_to_skip = ""
        self._skipped = 0
        self._rewind_error: RewindError | None = None

    def next(self, with_events: bool = False) -> Any:
        """New text as a string. With `with_events`, anything else as its event."""
        if self._rewind_error:
            raise self._rewind_error
        inbox, holdback = self._inbox, self._holdback
        text: str | None
        while holdback.ready or holdback.fill():
            event = holdback.ready.popleft()
            if type(event) is PlainDeltaEvent and type(event.delta) is TextDelta:
                inbox.delivered.apply(event)
                text = event.delta.text
            elif type(event) is RestartEvent:
                continue
            elif (text := self._deliver(event)) is None:
                if with_events:
                    return event
                continue
            elif self._hides_replayed and getattr(event, "replayed", False):
                self._skip_repeated(text)
                continue
            if self._text_to_skip:
                text = self._skip_repeated(text)
            if text:
                return text
        return None

    def _deliver(self, event: Event) -> str | None:
        if event.type == "rewind" and (dropped := self._inbox.text_from(event.index)):
            self.shown = self.shown or self._inbox.snapshot()
            self._text_to_skip, self._skipped = dropped + self._text_to_skip[self._skipped :], 0
        self._inbox.deliver(event)
        if self._text_to_skip and event.type == "message_stop":
            if not resumption_token(event.message):  # with one, the next request replays the text
                raise self._fail("ends before the text already delivered does")
            self._catch_up()
        return text_of(event)

    def _skip_repeated(self, text: str) -> str:
        expected = self._text_to_skip[self._skipped : self._skipped + len(text)]
        if not text.startswith(expected):
            raise self._fail("differs from the text already delivered")
        self._skipped += len(expected)
        if self._skipped == len(self._text_to_skip):
            self._catch_up()
        return text[len(expected) :]

    def _catch_up(self) -> None:
        self._text_to_skip, self._skipped, self.shown = "", 0, None

    def _fail(self, what: str) -> RewindError:
        # A later error carries what another view has read since.
        self._rewind_error, self.shown = rewind_error(f"{RESTARTED} {what}.", self.shown), None
        return self._rewind_error


class TextAndEventsView(View[str | Event]):
    def __init__(self, inbox: Inbox, text_view: TextView) -> None:
        super().__init__(inbox)
        self._text_view = text_view

    def next(self) -> str | Event | None:
        item: str | Event | None = self._text_view.next(with_events=True)
        return item

    def leave(self) -> None:
        self._text_view.leave()
