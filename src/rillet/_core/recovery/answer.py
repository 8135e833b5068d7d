"""One answer: however many responses it takes, the caller gets one well-formed stream."""

import json
import math
from contextlib import suppress

import msgspec

from ..._json import Json, dump_json, without_nulls
from ..._stream.outbox import Outbox
from ..._types.builder import BlockBuilder
from ..._types.errors import APIConnectionError, APIStatusError
from ..._types.events import MessageDeltaEvent, MessageStopEvent
from ..._types.message import Message, Usage
from ..._wire.body import MessageBody
from ..._wire.errors import IncompleteResponse, InStreamError
from ..._wire.normalize import Normalizer
from ..call import Call, Plan, amended
from ..failures import Setback
from ..steps import Flow, Read, TransportFailure, WaitForReader
from .continuation import Continuation, continuation, may_have_changed_something
from .matchers import AmbiguousContinuation
from .splice import Restart, Seam

# After `message_stop`: long enough for the last chunk, so that the connection can be reused.
_LINGER_SECONDS = 0.05
# After a stop reason alone: long enough for a late usage report.
_GRACE_SECONDS = 1.0
# The statuses with which a server turns down a request to go on.
_REFUSALS = (400, 413, 422)


class Turn(Call[Normalizer]):
    def __init__(self, plan: Plan, outbox: Outbox, streamed: bool = True) -> None:
        super().__init__(plan, outbox, billed_whole=not streamed)
        self._streamed = streamed
        # Nobody has seen part of an answer that is not streamed, so it can always start again.
        self._recovery = plan.recovery if streamed else "restart"
        self._response: Normalizer | None = None
        self._start: Json | None = None  # the message as the caller's `message_start` has it
        self._seam: Restart | None = None
        self._continuation: Continuation | None = None
        self._size = 0
        self._must_restart = False

    def answer(self) -> Flow[Message]:
        response = yield from self.run()
        self._outbox.queue.append(self._closing_delta(response))
        yield WaitForReader()
        message = self._outbox.snapshot()
        stop = response.stop_fields or {"type": "message_stop"}
        self._outbox.queue.append(MessageStopEvent(stop, message=message))
        return message

    def _read_body(self) -> Flow[Normalizer]:
        response = self._response = Normalizer(self._plan.model)
        body = MessageBody(response, self._streamed, self._size)
        try:
            try:
                yield from self._read_events(response, body)
            except (TransportFailure, Setback, IncompleteResponse, InStreamError):
                if not (response.stop_reason or response.stop_came_early):
                    raise
            stop_reason = response.finish()
            self._pass_on(response)
            if self._seam:
                self._seam.finish(stop_reason)
        except AmbiguousContinuation as doubt:
            text = f"The cut answer could not be continued: {doubt}. Try again."
            raise Setback("seam_in_doubt", APIConnectionError(text), "at once") from None
        finally:
            self._size = body.size
        return response

    def _read_events(self, response: Normalizer, body: MessageBody) -> Flow[None]:
        now, recorder, deadline = self._now, self._plan.recorder, self._deadline
        progress_limit = (self._streamed and self._plan.timeouts.progress) or math.inf
        usual_patience = min(self._silence, progress_limit)
        read = Read(now, deadline)
        read.patience = usual_patience
        idle = 0.0
        while True:
            try:
                chunk = yield read
            except TransportFailure as failure:
                if failure.kind != "deadline" or now() >= deadline:
                    raise
                silent = read.patience >= self._silence
                raise self._diagnosis.timeout("read" if silent else "progress") from None
            if recorder:
                recorder._add(chunk)
            try:
                if not chunk:
                    body.end()
                    return
                moved_on = body.feed(chunk)
            finally:
                self._pass_on(response)
            if response.stopped:
                yield from self._linger()
                return
            if moved_on:
                idle, read.patience = 0.0, usual_patience
                if response.stop_reason or response.stop_came_early:
                    progress_limit = usual_patience = read.patience = _GRACE_SECONDS
            else:
                idle += now() - read.began
                read.patience = min(self._silence, progress_limit - idle)
                if idle >= progress_limit:
                    raise self._diagnosis.timeout("progress")
            if deadline < math.inf and now() >= deadline:
                raise self._diagnosis.timeout("total")

    def _linger(self) -> Flow[None]:
        with suppress(TransportFailure):
            yield from self._read_all(lambda _: None, self._now() + _LINGER_SECONDS, optional=True)

    def _pass_on(self, response: Normalizer) -> None:
        events = response.events
        try:
            if self._seam:
                for event in events:
                    if event.type != "message_start":
                        self._seam.feed(event)
            else:
                if self._start is None:
                    starts = (event for event in events if event.type == "message_start")
                    self._start = next((event.to_dict()["message"] for event in starts), None)
                self._outbox.queue.extend(events)
        finally:
            events.clear()

    def _closing_delta(self, response: Normalizer) -> MessageDeltaEvent:
        """All that the caller's `message_start` lacks, so that folding gives the final message."""
        start = self._start or {}
        changed = {
            key: value
            for key, value in without_nulls(response.header).items()
            if value != start.get(key) and not (key == "id" and start.get("id"))
        }
        delta = changed | response.fields | {"stop_reason": response.stop_reason}
        ours = {"type": "message_delta", "delta": delta, "usage": response.usage}
        return MessageDeltaEvent(ours | response.extra_event_fields)

    def _report(self) -> tuple[Usage, str | None]:
        response = self._response
        return (Usage(response.usage), response.header.get("id")) if response else super()._report()

    def _prepare_retry(self, setback: Setback) -> int:
        response, self._response = self._response, None
        blocks = self._outbox.ahead().blocks
        self._learn_from(setback)
        if setback.pace is None:
            return 0
        if self._recovery == "off" and any(map(_has_content, blocks)):
            setback.pace = None
            amended(setback.error, 'It was not retried, as recovery is "off".')
            return 0
        self._choose_request(blocks)

        keep = self._continuation.keep if self._continuation else 0
        lost = [block.fields for block in blocks[keep:]]
        if response and setback.outcome == "seam_in_doubt":
            lost += [block.start for block in response.router.blocks]
        if any(map(may_have_changed_something, lost)) and not self._plan.retry.rerun_server_tools:
            setback.pace = None
            amended(
                setback.error,
                "It was not retried, as a server-side tool that may have changed something would "
                "run again; Retry(rerun_server_tools=True) allows that.",
            )
        return sum(len(block.text) + _has_content(block) for block in blocks)

    def _learn_from(self, setback: Setback) -> None:
        """A way of going on that has just failed is not tried again."""
        if self._seam and self._seam.joined:
            self._must_restart = False
        error = setback.error
        refused = isinstance(error, APIStatusError) and error.response.status_code in _REFUSALS
        if self._continuation and refused:
            setback.pace = "at once"
            if self._continuation.is_prefill:
                self._recovery = "continue"
                return
        if setback.pace == "at once":
            self._must_restart = True

    def _choose_request(self, blocks: list[BlockBuilder]) -> None:
        first, emit = self._plan.request, self._outbox.queue.append
        self._continuation = None
        if blocks and self._recovery in ("continue", "prefill") and not self._must_restart:
            body = json.loads(first.body)
            self._continuation = continuation(body, blocks, self._recovery == "prefill")
        if self._continuation:
            body["messages"] += self._continuation.turns
            self._request = msgspec.structs.replace(first, body=dump_json(body))
            self._seam = Seam(emit, blocks, self._continuation)
        else:
            self._request, self._size = first, 0
            self._seam = Restart(emit, blocks) if self._start else None


def _has_content(block: BlockBuilder) -> bool:
    return bool(block.text) or block.type not in ("text", "thinking")
