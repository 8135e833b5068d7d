"""One answer: however many responses it takes, the reader gets one well-formed stream."""

from collections import deque
from collections.abc import Sequence

from ..._json import without_nulls
from ..._types.events import Event, MessageDeltaEvent, MessageStopEvent
from ..._types.http import Headers
from ..._types.message import Attempt, Message, Usage
from ..._wire.body import MessageBody
from ..._wire.errors import IncompleteResponse
from ..._wire.normalize import Normalizer
from ..deadlines import Stage
from ..failures import Failure
from ..retry import RecoveryOutlook
from ..spec import CallSpec
from .planner import RecoveryPlanner, has_content
from .splice import ContinueSplice, PassThrough, RestartSplice, Splice
from .transcript import Transcript


class Answer:
    _body: MessageBody

    def __init__(self, spec: CallSpec, queue: deque[Event], planner: RecoveryPlanner) -> None:
        self._spec = spec
        self._planner = planner
        self._usual_stage = Stage.STREAMING if spec.streamed else Stage.DOCUMENT
        self._transcript = Transcript(queue)
        self._normalizer = Normalizer(spec.model)
        self._splice: Splice = PassThrough(self._transcript)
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
            self._splice.drain(normalizer.events)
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
            self._splice.drain(self._normalizer.events)
        self._splice.finish(stop_reason)
        if self._spec.retry_broken_calls and stop_reason in ("tool_use", "end_turn"):
            calls = (
                block for block in self._transcript.folded().blocks if block.type == "tool_use"
            )
            if any(call.build().get("input") is None for call in calls):
                raise IncompleteResponse("the input of a tool call does not parse")

    def _note_id(self) -> None:
        """The message has the id of the response with which its content begins."""
        restarted = self._splice.joined and self._planner.continuation is None
        if restarted or isinstance(self._splice, PassThrough) or not self._message_id:
            self._message_id = self._normalizer.header.get("id")

    def reported(self) -> tuple[Usage, str | None]:
        return Usage(self._normalizer.usage), self._normalizer.header.get("id")

    def result(self, attempts: Sequence[Attempt], headers: Headers) -> Message:
        self._note_id()
        self._transcript.append(self._closing_delta())
        return self._transcript.folded().build(attempts, headers)

    def _closing_delta(self) -> MessageDeltaEvent:
        """All that the reader's `message_start` lacks, so that folding gives the final message."""
        last, start = self._normalizer, self._transcript.folded().fields or {}
        changed = {
            key: value
            for key, value in without_nulls(last.header | {"id": self._message_id}).items()
            if value != start.get(key)
        }
        delta = changed | last.fields | {"stop_reason": last.stop_reason}
        ours = {"type": "message_delta", "delta": delta, "usage": last.usage}
        return MessageDeltaEvent(ours | last.extra_event_fields)

    def stop_event(self, message: Message) -> MessageStopEvent:
        fields = self._normalizer.stop_fields or {"type": "message_stop"}
        return MessageStopEvent(fields, message=message)

    def recovery_for(self, failure: Failure) -> RecoveryOutlook:
        planner, last = self._planner, self._normalizer
        turned_down = failure.kind == "ambiguous_reply"
        if not turned_down:
            self._splice.interrupt()
        self._note_id()
        planner.note_response(self._splice.joined, (last.header | last.fields).get("container"))
        follow_up_failed = planner.follow_up_failed(failure)
        if failure.kind == "final" and not follow_up_failed:
            return RecoveryOutlook()
        so_far = self._transcript.folded()
        unseen = [block.start for block in last.router.blocks] * (
            turned_down and not self._splice.joined
        )
        obstacle = planner.plan(so_far.blocks, unseen, so_far.fields is not None, failure)
        self._kept_size = self._body.size if planner.continuation else 0
        if planner.continuation:
            self._splice = ContinueSplice(self._transcript, planner.continuation)
        elif so_far.fields is not None:
            self._splice = RestartSplice(self._transcript)
        progress = sum(len(block.text) + has_content(block) for block in so_far.blocks)
        return RecoveryOutlook(progress, follow_up_failed, obstacle)
