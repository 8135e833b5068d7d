"""The HTTP side: the status, the ids of the chunks, and the comments between them."""

import asyncio
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from starlette.background import BackgroundTask
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .._async.stream import AsyncStoredEvents, AsyncStream
from .._json import Json, encode_json
from .._types.errors import UnknownRunError, UsageError
from ._chunks import Chunks, default_error_text, outcome_of
from ._feed import Feed
from ._shutdown import hand_over_at_shutdown

PING_SECONDS = 10.0
# It also sets how soon an `EventSource` comes back after a drop, in milliseconds.
_PING = b": ping\nretry: 1000\n\n"
_DONE = b"data: [DONE]\n\n"
_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-vercel-ai-ui-message-stream": "v1",
    "x-accel-buffering": "no",
}
_LAST_MARKS = "done|waiting|cancelled|failed"
_EVENT_ID = re.compile(rf"([0-9a-f]+)-(\d{{1,15}})-((?:call)?\d{{1,9}}|status|{_LAST_MARKS})", re.A)


class _EventId(NamedTuple):
    nonce: str
    """Tells the run from any other, also from an earlier one of the same id."""
    number: int
    """Of the event that the chunk comes from, or of the last event before an ending."""
    mark: str
    """The chunk's place among those of its event, or its name in the ending.

    An ending is no event: a run that has failed or waits may go on, and its ids must not shift.
    """


class RunResponse(Response):
    """Sends an `AsyncClient`'s unread stream or run to a browser.

    A run with a `run_id` goes on when the browser leaves, and `Last-Event-ID` resumes it. Any other
    ends then. The browser gets a tool's input and result unless `show_tool(name)` is false, and
    `error_text(error)` if the run fails. `message_id` names the message in place of a random id.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        run: AsyncStream[Any],
        *,
        show_tool: Callable[[str], bool] = lambda name: True,
        error_text: Callable[[Exception], str] = default_error_text,
        message_id: str | None = None,
        headers: Mapping[str, str] | None = None,
        background: BackgroundTask | None = None,
    ) -> None:
        if not isinstance(run, AsyncStream):
            raise UsageError(
                "RunResponse takes what an AsyncClient's stream, run_tools, runs.resume or "
                f"runs.events returns, not a {type(run).__name__}."
            )
        if isinstance(run, AsyncStoredEvents) and run._after:
            raise UsageError("Give runs.events no after=. RunResponse resumes by Last-Event-ID.")
        if not (callable(show_tool) and callable(error_text)):
            raise UsageError("show_tool= and error_text= each take a function.")
        self.status_code, self.background = 200, background
        self.init_headers(_HEADERS | {key.lower(): value for key, value in (headers or {}).items()})
        self._run, self._message_id = run, message_id
        self._chunks = Chunks(show_tool, error_text)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._run._state.closed or self._run._state.log.message.fields is not None:
            raise UsageError("RunResponse needs an open, unread stream. Use no `async with` block.")
        header = Headers(scope=scope).get("last-event-id")
        given = _EVENT_ID.fullmatch(header or "")
        last = given and _EventId(given[1], int(given[2]), given[3])
        is_stored = self._run._state.log.follower is not None
        if scope["method"] == "HEAD":
            status = 200
        elif header and not (last and is_stored):  # an `EventSource` must not pay for it again
            status = 204 if last and re.fullmatch(_LAST_MARKS, last.mark) else 400
        else:
            status = None
        if status:
            await self._run.close()
            await self._send_status(status, send)
        else:
            await self._serve(last, is_stored, scope, receive, send)
        if self.background:
            await self.background()

    async def _serve(
        self, last: _EventId | None, is_stored: bool, scope: Scope, receive: Receive, send: Send
    ) -> None:
        feed = Feed(self._run, is_reconnecting=last is not None)
        del self._run  # a slow reader must not keep a finished run in memory
        sending = asyncio.create_task(self._send(feed, last, send))
        listening = asyncio.create_task(_disconnect(receive))
        if is_stored:  # any other answer would be lost, so the server may as well wait for it
            hand_over_at_shutdown(feed, sending, scope)
        try:
            await asyncio.wait([sending, listening], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                with suppress(OSError):  # how some servers report that the browser has left
                    sending.result()
        finally:
            sending.cancel()
            listening.cancel()
            feed.leave()

    async def _send(self, feed: Feed, last: _EventId | None, send: Send) -> None:
        nonce = await asyncio.shield(feed.nonce)
        if feed.was_interrupted:
            return
        if nonce is None:
            if feed.error and not isinstance(feed.error, UnknownRunError):
                raise feed.error
            await self._send_status(204, send)
        elif last and (last.nonce != nonce or last.number > feed.count):
            await self._send_status(400, send)
        # A call that has nothing to do ends in the very step in which it catches up.
        elif feed.has_ended and last == (nonce, feed.count, outcome_of(feed.error)):
            await self._send_status(204, send)
        else:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            body = _Body(feed, self._chunks, nonce, last)
            await body.send(self._message_id or nonce, send)

    async def _send_status(self, status: int, send: Send) -> None:
        text = b"Last-Event-ID is no id of this answer." if status == 400 else b""
        if status != 200:
            self.headers["content-type"] = "text/plain"
        await send({"type": "http.response.start", "status": status, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": text})


class _Body:
    """Every chunk is made again from the run's first event, and those up to `last` are left out."""

    def __init__(self, feed: Feed, chunks: Chunks, nonce: str, last: _EventId | None) -> None:
        self._feed, self._chunks, self._nonce = feed, chunks, nonce
        self._last = last or _EventId(nonce, -1, "")
        _, number, mark = self._last
        self._sent_up_to = number, int(mark) if mark.isdigit() else math.inf
        self._frames: list[bytes] = []

    async def send(self, message_id: str, send: Send) -> None:
        feed = self._feed
        self._ping()
        try:
            self._add(0, self._chunks.opening(message_id))
            while not feed.is_drained:
                if self._frames:
                    body, self._frames = b"".join(self._frames), []
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                number = feed.taken
                for event in await feed.read():
                    number += 1
                    self._add(number, self._chunks.of(event))
        finally:
            self._timer.cancel()
        # The AI SDK takes a body that ends for a success, so this one must break off instead.
        if not feed.was_interrupted:
            self._add_ending()
            await send({"type": "http.response.body", "body": b"".join([*self._frames, _DONE])})

    def _ping(self) -> None:
        if not self._frames or self._frames[-1] is not _PING:
            self._frames.append(_PING)
        self._feed.wake()
        self._timer = asyncio.get_running_loop().call_later(PING_SECONDS, self._ping)

    def _add(self, number: int, chunks: list[Json]) -> None:
        for place, chunk in enumerate(chunks):
            if (number, place) > self._sent_up_to:
                self._add_frame(number, place, chunk)

    def _add_ending(self) -> None:
        number, ending = self._feed.taken, self._chunks.ending(self._feed.error)
        names = [*ending]
        if number == self._last.number and self._last.mark in names:
            del names[: names.index(self._last.mark) + 1]
        for name in names:
            self._add_frame(number, name, ending[name])

    def _add_frame(self, number: int, mark: int | str, chunk: Json) -> None:
        id = f"{self._nonce}-{number}-{mark}".encode()
        self._frames.append(b"id: %b\ndata: %b\n\n" % (id, encode_json(chunk)))


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
