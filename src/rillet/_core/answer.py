"""One answer: however many responses it takes, the reader gets one well-formed stream."""

from .._json import without_nulls
from .._types.builder import length_of
from .._types.events import MessageDeltaEvent, MessageStopEvent
from .._types.message import Usage
from .._wire.body import MessageBody
from .._wire.errors import IncompleteResponse
from .._wire.normalize import Normalizer
from .attempt import Stage
from .continuation import WOULD_REPEAT_EFFECT, RecoveryPlanner, has_content
from .failures import Failure, RecoveryOutlook
from .log import Log
from .spec import CallSpec
from .splice import ContinueSplice, RestartSplice, Splice


class Answer:
    def __init__(self, spec: CallSpec, log: Log, planner: RecoveryPlanner) -> None:
        self._spec = spec
        self._log = log
        self._planner = planner
        self._usual_stage = Stage.STREAMING if spec.streamed else Stage.DOCUMENT
        self._normalizer = Normalizer(spec.model)
        self._body = MessageBody(self._normalizer, spec.streamed)
        self._splice: Splice | None = None
        """The first response needs none: it goes to the reader as it is."""
        self._kept_size = 0
        self._message_id: str | None = None
        self._ended = False

    def next_spec(self, spec: CallSpec) -> CallSpec:
        self._normalizer, self._ended = Normalizer(spec.model), False
        self._body = MessageBody(self._normalizer, spec.streamed, self._kept_size)
        return self._planner.next_spec(spec)

    def begin_response(self) -> Stage:
        return self._usual_stage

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
        try:
            if cleanly:
                self._body.end()
            stop_reason = self._normalizer.finish()
        finally:
            self._pass_on()
        if self._splice:
            self._splice.finish(stop_reason)
        if self._spec.is_relayed and stop_reason in ("tool_use", "end_turn"):
            calls = (block for block in self._log.ahead().blocks if block.type == "tool_use")
            if any(call.build().get("input") is None for call in calls):
                raise IncompleteResponse("the input of a tool call does not parse")

    def _pass_on(self) -> None:
        events = self._normalizer.events
        try:
            (self._splice.feed if self._splice else self._log.extend)(events)
        finally:
            events.clear()

    @property
    def _joined(self) -> bool:
        return self._splice is not None and self._splice.joined

    def _note_id(self) -> None:
        """The message has the id of the response with which its content begins."""
        restarted = self._joined and self._planner.continuation is None
        if restarted or not (self._splice and self._message_id):
            self._message_id = self._normalizer.header.get("id")

    def reported(self) -> tuple[Usage, str | None]:
        return Usage(self._normalizer.usage), self._normalizer.header.get("id")

    def written(self) -> int:
        if self._splice and not self._joined:
            return 0
        return length_of(self._log.ahead().blocks) - self._planner.kept_length

    def result(self) -> MessageStopEvent:
        """The event that ends the answer. All before it is in the log."""
        self._note_id()
        self._log.append(self._closing_delta())
        return MessageStopEvent(self._normalizer.stop_fields or {"type": "message_stop"})

    def _closing_delta(self) -> MessageDeltaEvent:
        """All that the reader's `message_start` lacks, so that folding gives the final message."""
        last, start = self._normalizer, self._log.opening or {}
        changed = {
            key: value
            for key, value in without_nulls(last.header | {"id": self._message_id}).items()
            if value != start.get(key)
        }
        delta = changed | last.fields | {"stop_reason": last.stop_reason}
        ours = {"type": "message_delta", "delta": delta, "usage": last.usage}
        return MessageDeltaEvent(ours | last.extra_event_fields)

    def resume(self, failure: Failure) -> RecoveryOutlook:
        """`recovery_for`, where the answer so far has come from a journal."""
        so_far = self._log.ahead().fields or {}
        self._planner.note_response(False, so_far.get("container"))
        outlook = self.recovery_for(failure)
        self._message_id = so_far.get("id")
        return outlook

    def recovery_for(self, failure: Failure) -> RecoveryOutlook:
        planner, last = self._planner, self._normalizer
        turned_down = failure.kind == "ambiguous_reply"
        if self._splice and not turned_down:
            self._splice.interrupt()
        self._note_id()
        planner.note_response(self._joined, (last.header | last.fields).get("container"))
        follow_up_failed = planner.follow_up_failed(failure)
        if failure.kind == "final" and not follow_up_failed:
            return RecoveryOutlook()
        so_far = self._log.ahead()
        was_read_on = self._splice and self._splice.doubt
        if was_read_on and not turned_down:  # it was cut before it had shown all that it ran
            return RecoveryOutlook(obstacle=WOULD_REPEAT_EFFECT)
        is_unseen = was_read_on or (turned_down and not self._joined)
        unseen = [block.start for block in last.router.blocks] if is_unseen else []
        obstacle = planner.plan(so_far.blocks, unseen, so_far.fields is not None, failure)
        self._kept_size = self._body.size if planner.continuation else 0
        if planner.continuation:
            self._splice = ContinueSplice(self._log, planner.continuation)
        elif so_far.fields is not None:
            self._splice = RestartSplice(self._log)
        progress = sum(len(block.text) + has_content(block) for block in so_far.blocks)
        return RecoveryOutlook(progress, follow_up_failed, obstacle)
