"""One answer: however many responses it takes, the reader gets one well-formed stream."""

from .._json import Json, without_nulls
from .._types.builder import length_of
from .._types.errors import ContextOverflowError
from .._types.events import (
    NO_INDEX,
    Event,
    MessageDeltaEvent,
    MessageStopEvent,
    PlainDeltaEvent,
    block_start,
    block_stop,
    index_of,
    rewind,
)
from .._types.http import Secrets
from .._types.message import Usage, resumption_token
from .._types.record import wire_of
from .._wire.body import MessageBody
from .._wire.errors import IncompleteResponse
from .._wire.normalize import Normalizer
from .attempt import BodyReader, Stage
from .continuation import NO_ROOM, WOULD_REPEAT_EFFECT, RecoveryPlanner, extent_of, has_content
from .failures import Failure, GiveUp, RecoveryOutlook
from .log import Log, StoppedShort
from .spec import CallSpec
from .splice import ContinueSplice, RestartSplice, ResumeSplice, Splice


class Answer(BodyReader):
    def __init__(self, spec: CallSpec, log: Log, planner: RecoveryPlanner) -> None:
        self._spec = self._sent = spec
        self._log = log
        self._planner = planner
        self._usual_stage = Stage.STREAMING if spec.streamed else Stage.DOCUMENT
        self._normalizer = Normalizer(spec.model)
        self._body = MessageBody(self._normalizer, spec.streamed)
        self._splice: Splice | None = None
        """The first response needs none: it goes to the reader as it is."""
        self._never_stored = Secrets(spec.body.mcp_credentials() if log.writer else ())
        self._kept_size = 0
        self._message_id: str | None = None
        self._ended = False
        self._block_end: Event | None = None
        """The end of the latest block waits for what follows, since the block may yet go on."""
        self._incomplete: list[Json] = []
        self._is_short = False
        """Whether the answer stands where `max_tokens` has left it."""

    def next_spec(self, spec: CallSpec) -> CallSpec:
        self._normalizer, self._ended, self._is_short = Normalizer(spec.model), False, False
        self._body = MessageBody(self._normalizer, spec.streamed, self._kept_size)
        self._block_end, self._incomplete = None, []
        self._sent = self._planner.next_spec(spec)
        return self._sent

    @property
    def can_end(self) -> bool:
        return bool(self._normalizer.stop_reason or self._normalizer.stop_came_early)

    def feed(self, chunk: bytes) -> Stage | None:
        normalizer = self._normalizer
        try:
            moved_on = self._body.feed(chunk)
        finally:
            self._pass_on()
        if normalizer.stopped:
            ended_before, self._ended = self._ended, True
            return None if ended_before else Stage.ENDED
        self._ended = False
        if not moved_on:
            return None
        stopping = normalizer.stop_reason or normalizer.stop_came_early
        return Stage.STOPPING if stopping else self._usual_stage

    def end(self, cleanly: bool) -> None:
        plan = self._planner.continuation
        try:
            if cleanly:
                self._body.end()
            stop_reason = self._normalizer.finish(bool(plan and plan.token and plan.calls))
        finally:
            self._pass_on()
        if stop_reason == "max_tokens" and (self._spec.max_answer_tokens or self._is_withdrawn):
            self._stop_short()
        elif self._overflows:
            self._finish(stop_reason, is_whole=False)
        else:
            self._incomplete = self._open_block() if self._is_withdrawn else []
            self._end_block()
            self._finish(stop_reason, is_whole=True)
        if self._spec.is_relayed and stop_reason in ("tool_use", "end_turn"):
            calls = (block for block in self._log.ahead().blocks if block.type == "tool_use")
            if any(call.build().get("input") is None for call in calls):
                raise IncompleteResponse("the input of a tool call does not parse")

    @property
    def _overflows(self) -> bool:
        """Whether the context window has filled up, and the caller can make room to go on."""
        is_full = self._normalizer.stop_reason == "model_context_window_exceeded"
        return is_full and self._spec.may_shorten

    def _finish(self, stop_reason: str, is_whole: bool) -> None:
        if self._splice:
            self._splice.finish(stop_reason, is_whole)
        self._note_response()

    def _pass_on(self) -> None:
        events = self._normalizer.events
        if self._never_stored.values:
            events[:] = map(self._fit_to_store, events)
        if events and (self._block_end or type(events[-1]) is not PlainDeltaEvent):
            self._keep_back_block_end(events)
        try:
            (self._splice.feed if self._splice else self._log.extend)(events)
        finally:
            events.clear()

    def _fit_to_store(self, event: Event) -> Event:
        """An MCP server may quote its own URL or token, above all in an error."""
        if event.type != "content_block_start" or event.content_block.type != "mcp_tool_result":
            return event
        block = wire_of(event)["content_block"]
        if (content := self._never_stored.redact(block.get("content"))) == block.get("content"):
            return event
        return block_start(event.index, block | {"content": content})

    def _keep_back_block_end(self, events: list[Event]) -> None:
        if self._block_end:
            events.insert(0, self._block_end)
        self._block_end = None
        for at in reversed(range(len(events))):
            if (event := events[at]).type == "rewind":
                waits = bool(event.withdrawn) and not self._spec.is_relayed
            elif event.type == "content_block_stop":
                waits = bool(self._spec.max_answer_tokens or self._spec.may_shorten)
            elif index_of(event) == NO_INDEX:
                continue
            else:
                return
            self._block_end = events.pop(at) if waits else None
            return

    def _end_block(self) -> None:
        if event := self._block_end:
            self._block_end = None
            (self._splice.feed if self._splice else self._log.extend)([event])

    @property
    def _is_withdrawn(self) -> bool:
        return self._block_end is not None and self._block_end.type == "rewind"

    def _open_block(self) -> list[Json]:
        """The last block if it is open, as an item of `incomplete_content`."""
        return [
            block.as_incomplete() for block in self._log.ahead().blocks[-1:] if not block.closed
        ]

    @property
    def _joined(self) -> bool:
        return self._splice is not None and self._splice.joined

    def _note_response(self) -> None:
        last = self._normalizer
        # The message has the id of the response with which its content begins.
        if not self._message_id or (self._joined and not self._planner.continuation):
            self._message_id = last.header.get("id")
        self._planner.note_response(self._joined, (last.header | last.fields).get("container"))

    def reported(self) -> tuple[Usage, str | None]:
        return Usage(self._normalizer.usage), self._normalizer.header.get("id")

    def written(self) -> int:
        if self._splice and not self._joined:
            return 0
        return length_of(self._log.ahead().blocks) - self._planner.kept_length

    def _stop_short(self) -> None:
        """Leave the last block open, and note all that is needed to go on, or to end here."""
        last, sent = self._normalizer, self._sent
        # A token is bound to its request, which must then hold no turn of ours.
        is_plain = sent.follow_up in (None, "restart", "token") and not sent.body.get("thread")
        token = resumption_token(last.fields) if is_plain else None
        hides_block = bool(last.header.get("incomplete_content"))
        if (token or hides_block) and not self._is_withdrawn:
            self._end_block()
        self._finish("max_tokens", is_whole=False)
        fields = {
            "closing": wire_of(self._closing_delta()),
            "is_withdrawn": self._is_withdrawn,
            "hides_block": hides_block,
            "token": token,
            "extent": extent_of(self._log.ahead().blocks),
            "max_tokens": sent.body.get("max_tokens"),
        }
        self._log.append(StoppedShort(fields))
        self._is_short = True

    def goes_on(self) -> bool:
        if self._overflows:
            cause = "The context window was full before the answer was complete."
            error = ContextOverflowError(cause, remedy="shorten_conversation")
            vars(error).update(response=self._log.response)
            raise error
        return self._is_short and self._plan([], None) is None

    def result(self) -> MessageStopEvent:
        """The event that ends the answer. All before it is in the log."""
        if self._is_short and self._log.stopped_short:
            self._log.extend(self._short_ending(self._log.stopped_short))
        else:
            self._log.append(self._closing_delta())
        return MessageStopEvent(self._normalizer.stop_fields or {"type": "message_stop"})

    def _short_ending(self, short: StoppedShort) -> list[Event]:
        blocks, closing = self._log.ahead().blocks, short["closing"]
        ends: list[Event] = [block_stop(at) for at, block in enumerate(blocks) if not block.closed]
        if short.is_withdrawn and (incomplete := self._open_block()):
            ends[-1] = rewind(len(blocks) - 1, withdrawn=True)
            closing["delta"]["incomplete_content"] = incomplete
        return [*ends, MessageDeltaEvent(closing)]

    def _closing_delta(self) -> MessageDeltaEvent:
        """All that the reader's `message_start` lacks, so that folding gives the final message."""
        last, start = self._normalizer, self._log.opening or {}
        changed = {
            key: value
            for key, value in without_nulls(last.header | {"id": self._message_id}).items()
            if value != start.get(key)
        }
        incomplete = self._incomplete or last.header.get("incomplete_content") or []
        if incomplete != (start.get("incomplete_content") or []):
            changed["incomplete_content"] = incomplete
        delta = changed | last.fields | {"stop_reason": last.stop_reason}
        ours = {"type": "message_delta", "delta": delta, "usage": last.usage}
        return MessageDeltaEvent(ours | last.extra_event_fields)

    def take_over(self) -> bool:
        """The answer so far is another's. Returns whether `max_tokens` is what has stopped it."""
        log = self._log
        closing = log.stopped_short["closing"]["delta"] if log.stopped_short else {}
        so_far = (log.ahead().fields or {}) | closing
        self._planner.note_response(False, so_far.get("container"))
        self._message_id = so_far.get("id")
        self._is_short = bool(closing) and log.attempts[-1].outcome == "complete"
        return self._is_short

    def recovery_for(self, failure: Failure) -> RecoveryOutlook:
        turned_down = failure.kind == "ambiguous_reply"
        if not (turned_down or self._is_withdrawn):
            self._end_block()
        if self._splice and not turned_down:
            self._splice.interrupt()
        self._note_response()
        follow_up_failed = self._planner.follow_up_failed(failure)
        if failure.kind == "final" and not follow_up_failed:
            return RecoveryOutlook()
        was_read_on = self._splice and self._splice.doubt
        if was_read_on and not turned_down:  # it was cut before it had shown all that it ran
            return RecoveryOutlook(obstacle=WOULD_REPEAT_EFFECT)
        is_unseen = was_read_on or (turned_down and not self._joined)
        unseen = [block.start for block in self._normalizer.router.blocks] if is_unseen else []
        obstacle = self._plan(unseen, failure)
        self._is_short = obstacle is NO_ROOM
        progress = sum(len(block.text) + has_content(block) for block in self._log.ahead().blocks)
        return RecoveryOutlook(progress, follow_up_failed, obstacle, is_over=self._is_short)

    def _plan(self, unseen: list[Json], failure: Failure | None) -> GiveUp | None:
        """Choose the next request, and the way in which its reply joins the answer."""
        so_far = self._log.ahead()
        obstacle = self._planner.plan(so_far.blocks, unseen, so_far.fields is not None, failure)
        plan = self._planner.continuation
        self._kept_size = self._body.size if plan else 0
        if plan and plan.token:
            self._splice = ResumeSplice(self._log, plan.keep)
        elif plan:
            self._splice = ContinueSplice(self._log, plan)
        elif so_far.fields is not None:
            self._splice = RestartSplice(self._log, keep=0)
        return obstacle
