"""A recording, played through the real client without a socket."""

import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterator

import httpx2

from .._client.arguments import call_spec
from .._client.calls import client_context
from .._core.call import create_message
from .._core.continuation import Continuation, RecoveryPlanner, continuation, text_in
from .._core.failures import Failure, GiveUp
from .._core.join import unique_anchor
from .._core.log import Log, StoppedShort
from .._core.spec import CallSpec
from .._integrations.recorder import RecordedResponse, split_recording
from .._json import Json
from .._options import Retry
from .._stream.state import StreamState
from .._sync.client import Client
from .._sync.stream import Stream
from .._types.builder import BlockBuilder
from .._wire.eventstream import as_sse
from ._old_recordings import Format2Check, format_1_continuation

# What `curl -i` puts before the body. A proxy or a 100 Continue makes more than one.
_HEAD = re.compile(rb"HTTP/[\d.]+ (\d{3})[^\n]*\n(?:[^\r\n][^\n]*\n)*+\r?\n")
_CHUNK = 1 << 16
_REQUEST = {
    "model": "unknown",
    "max_tokens": 1,
    "max_answer_tokens": 1,
    "messages": [{"role": "user", "content": "?"}],
}


def replay(recording: bytes) -> Iterator[Stream]:
    """A stream for each call in a `Recorder`'s file, or in a response that `curl` saved.

    Read each stream before taking the next. Retries take the recording's next response, at once.
    """
    responses = deque(_responses(recording.removeprefix(BOM_UTF8)))

    def answer(request: httpx2.Request) -> httpx2.Response:
        status, body, *_ = responses.popleft()
        body = as_sse(body)
        chunks = (body[start : start + _CHUNK] for start in range(0, len(body), _CHUNK))
        # The call went on, with other credentials, a mend or another route, after this status.
        went_on = responses and responses[0].request not in (None, "new")
        headers = {"x-should-retry": "true"} if went_on and status >= 300 else {}
        return httpx2.Response(status, headers=headers, content=chunks)

    with httpx2.Client(transport=httpx2.MockTransport(answer), trust_env=False) as http:
        while left := len(responses):
            retry = Retry(left, 0, 0, max_requests=left, rerun_server_tools=True)
            client = Client(api_key="-", base_url="http://recording", http_client=http, retry=retry)
            spec = call_spec(client._settings, "messages", _REQUEST, streamed=True)
            context, _ = client_context(client._settings, _REQUEST)
            flow = create_message(spec, context, _RecordedPlanner(spec, context.log, responses))
            yield Stream(StreamState(context.log, flow), client._pool)
            if len(responses) == left:  # the stream was never read
                return


class _RecordedPlanner(RecoveryPlanner):
    """Asks for whatever the recording's next response is the reply to."""

    def __init__(self, spec: CallSpec, log: Log, responses: deque[RecordedResponse]) -> None:
        super().__init__(spec, log)
        self._responses = responses

    def plan(
        self, blocks: list[BlockBuilder], unseen: list[Json], begun: bool, failure: Failure | None
    ) -> GiveUp | None:
        asked = self._responses[0].request if self._responses else "new"
        if asked == "new" or (asked is None and failure is None):
            return GiveUp()
        return super().plan(blocks, unseen, begun, failure)

    def _usable_token(self) -> str | None:
        return self._log.token if self._responses[0].request == "token" else None

    def _make_room(self, short: StoppedShort, lost_length: int) -> bool:
        return True

    def _choose(self, blocks: list[BlockBuilder]) -> Continuation | None:
        asked = self._responses[0].request
        if asked is None:
            return None if self._doubts else format_1_continuation(blocks)
        if asked in ("restart", "token"):
            return None
        plan = continuation(blocks, self._calls_begun, prefill=asked == "prefill")
        if plan and plan.strategy == "anchor" and self._responses[0].format == 2:
            kept = text_in(blocks[: plan.keep])
            return plan._replace(check=Format2Check(kept, unique_anchor(kept) or ""))
        return plan


def _responses(recording: bytes) -> list[RecordedResponse]:
    status, position = None, 0
    while head := _HEAD.match(recording, position):
        status, position = int(head[1]), head.end()
    return (
        [RecordedResponse(status, recording[position:])] if status else split_recording(recording)
    )
