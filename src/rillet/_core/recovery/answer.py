"""One answer: however many responses it takes, the reader gets one well-formed stream."""

from collections import deque
from collections.abc import Sequence

import msgspec

from ..._json import without_nulls
from ..._types.builder import BlockBuilder
from ..._types.errors import APIStatusError
from ..._types.events import Event, MessageDeltaEvent, MessageStopEvent
from ..._types.http import Headers
from ..._types.message import Attempt, Message, Usage
from ..._wire.body import MessageBody
from ..._wire.normalize import Normalizer
from ..deadlines import Stage
from ..failures import Failure
from ..retry import GiveUp, RecoveryOutlook
from ..spec import CallSpec
from .continuation import Continuation, continuation, may_have_changed_something
from .splice import ContinueSplice, PassThrough, RestartSplice, Splice
from .transcript import Transcript

# The statuses with which a server turns down a request to go on.
_REFUSALS = (400, 413, 422)


class Answer:
    _body: MessageBody

    def __init__(self, spec: CallSpec, queue: deque[Event]) -> None:
        self._spec = spec
        # Nobody has seen part of an answer that is not streamed, so it can always start again.
        self._mode = spec.recovery if spec.streamed else "restart"
        self._usual_stage = Stage.STREAMING if spec.streamed else Stage.DOCUMENT
        self._transcript = Transcript(queue)
        self._normalizer = Normalizer(spec.model)
        self._splice: Splice = PassThrough(self._transcript)
        self._continuation: Continuation | None = None
        self._kept_size = 0
        self._must_restart = False
        self._ended = False

    def next_spec(self, spec: CallSpec) -> CallSpec:
        self._normalizer, self._ended = Normalizer(spec.model), False
        self._body = MessageBody(self._normalizer, spec.streamed, self._kept_size)
        if self._continuation is None:
            return spec
        body = spec.body.changed(add_turns=self._continuation.turns)
        return msgspec.structs.replace(spec, body=body)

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
            self._forward_events()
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
            self._forward_events()
        self._splice.finish(stop_reason)

    def _forward_events(self) -> None:
        events = self._normalizer.events
        try:
            self._splice.feed(events)
        finally:
            events.clear()

    def reported(self) -> tuple[Usage, str | None]:
        return Usage(self._normalizer.usage), self._normalizer.header.get("id")

    def result(self, attempts: Sequence[Attempt], headers: Headers) -> Message:
        self._transcript.append(self._closing_delta())
        return self._transcript.folded().build(attempts, headers)

    def _closing_delta(self) -> MessageDeltaEvent:
        """All that the reader's `message_start` lacks, so that folding gives the final message."""
        last, start = self._normalizer, self._transcript.folded().fields or {}
        changed = {
            key: value
            for key, value in without_nulls(last.header).items()
            if value != start.get(key) and not (key == "id" and start.get("id"))
        }
        delta = changed | last.fields | {"stop_reason": last.stop_reason}
        ours = {"type": "message_delta", "delta": delta, "usage": last.usage}
        return MessageDeltaEvent(ours | last.extra_event_fields)

    def stop_event(self, message: Message) -> MessageStopEvent:
        fields = self._normalizer.stop_fields or {"type": "message_stop"}
        return MessageStopEvent(fields, message=message)

    def recovery_for(self, failure: Failure) -> RecoveryOutlook:
        blocks = self._transcript.folded().blocks
        follow_up_failed = self._disable_failed_strategy(failure)
        if failure.kind == "final" and not follow_up_failed:
            return RecoveryOutlook()
        if self._mode == "off" and any(map(_has_content, blocks)):
            return RecoveryOutlook(obstacle=GiveUp('It was not retried, since recovery is "off".'))
        self._choose_request(blocks)
        keep = self._continuation.keep if self._continuation else 0
        lost = [block.fields for block in blocks[keep:]]
        if failure.kind == "ambiguous_reply":
            lost += [block.start for block in self._normalizer.router.blocks]
        obstacle = None
        if any(map(may_have_changed_something, lost)) and not self._spec.retry.rerun_server_tools:
            obstacle = GiveUp(
                "It was not retried, since a server-side tool that may have changed something "
                "would run again.",
                "allow_server_tool_rerun",
            )
        progress = sum(len(block.text) + _has_content(block) for block in blocks)
        return RecoveryOutlook(progress, follow_up_failed, obstacle)

    def _disable_failed_strategy(self, failure: Failure) -> bool:
        """Returns whether it was the way of going on that failed."""
        if self._splice.joined:
            self._must_restart = False
        error = failure.error
        refused = isinstance(error, APIStatusError) and error.response.status_code in _REFUSALS
        if not (self._continuation and (refused or failure.kind == "ambiguous_reply")):
            return False
        if refused and self._continuation.is_prefill:
            self._mode = "continue"
        else:
            self._must_restart = True
        return True

    def _choose_request(self, blocks: list[BlockBuilder]) -> None:
        self._continuation = None
        if blocks and self._mode in ("continue", "prefill") and not self._must_restart:
            fields = self._spec.body.fields
            self._continuation = continuation(fields, blocks, self._mode == "prefill")
        self._kept_size = self._body.size if self._continuation else 0
        if self._continuation:
            self._splice = ContinueSplice(self._transcript, self._continuation)
        elif self._transcript.folded().fields is not None:
            self._splice = RestartSplice(self._transcript)


def _has_content(block: BlockBuilder) -> bool:
    return bool(block.text) or block.type not in ("text", "thinking")
