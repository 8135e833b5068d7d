"""The fake server: which step of the script answers which request."""

import copy
import ssl
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

from .._json import Json, as_object
from .._options import Retry
from .._sync.client import Client
from . import _responses
from ._cache import Prompt, PromptCache
from ._http import Listener
from ._responses import Limit, Playback, RenderedReply
from ._script import Answer, FakeModel, Fault, Raw, Reply, Request, Stall, Status, Step
from ._validation import SentThinking, turns_of, unmarked, validation_error

if TYPE_CHECKING:
    from .._async.client import AsyncClient

_PAGE_SIZE = 20


class FakeServer:
    """A Messages API on loopback that plays a script, one step for each request.

    A `Cut`, `Stall` or `ErrorEvent` spoils one try at the next `Reply`, which stays in the script
    until it has been sent whole. A client that leaves in the middle of a `Reply` with a `delay` may
    ask for its rest.

    Past the script's end, `respond` is asked for each answer: a
    step, or a fault and a reply as a pair. A history that the API would refuse gets a 400.

    A prompt larger than `context_window` is refused, and a reply stops when it fills the window.
    With `cuts_at_max_tokens`, a reply stops at the request's `max_tokens` too, with a resumption
    token if the request has enabled those. Four bytes are a token.
    """

    def __init__(
        self,
        *script: Step,
        respond: Callable[[Request], Answer] | None = None,
        models: Sequence[str] = ("fake-model",),
        tls: ssl.SSLContext | None = None,
        context_window: int | None = None,
        cuts_at_max_tokens: bool = False,
    ) -> None:
        self.requests: list[Request] = []
        self._script = deque[Step]()
        self._scripted: set[Reply | None] = set()
        """The replies that the server goes on with by itself. The others are up to `respond`."""
        self.add(*script)
        self._respond = respond
        self._models = list(models)
        self._lock = threading.Lock()
        self._model = FakeModel()
        self._thinking = SentThinking()
        self._window, self._cuts_at_max_tokens = context_window, cuts_at_max_tokens
        self._cache = PromptCache()
        self._tokens: dict[str, _Resumable] = {}
        self._clients: list[Client] = []
        self._listener = Listener(self._playback, tls)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.port}"

    def add(self, *steps: Step) -> None:
        """Lengthen the script."""
        replies = [step for step in steps if isinstance(step, Reply)]
        self._scripted.update(replies, (reply.on_restart for reply in replies))
        self._script.extend(steps)

    @property
    def connections(self) -> int:
        """How many have been made."""
        return self._listener.accepted

    @property
    def open_connections(self) -> int:
        return len(self._listener.open)

    def client(self, **options: Any) -> Client:
        """A client for this server, with a dummy key and no waits of its own between retries."""
        client = Client(**self._options() | options)
        client._pool.uses_proxies = False
        self._clients.append(client)
        return client

    def async_client(self, **options: Any) -> "AsyncClient":
        """The same for asyncio. Unlike `client()`, it is for the caller to close."""
        from .._async.client import AsyncClient

        client = AsyncClient(**self._options() | options)
        client._pool.uses_proxies = False
        return client

    def _options(self) -> Json:
        retry = Retry(network_delay=0, status_delay=0)
        return {"base_url": self.url, "api_key": "fake-server-key", "retry": retry}

    def close(self) -> None:
        for client in self._clients:
            client.close()
        self._listener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _playback(self, request: Request) -> Playback:
        with self._lock:
            self.requests.append(request)
            number = len(self.requests)
        try:
            playback = self._route(request, number)
        except Exception as error:  # as a 400, it fails the test at once and with its cause
            playback = _responses.status(Status(400, f"The fake server's script failed: {error!r}"))
        return playback._replace(headers={"request-id": f"req_fake_{number}", **playback.headers})

    def _route(self, request: Request, number: int) -> Playback:
        url = urlsplit(request.path)
        is_message = url.path.endswith("/v1/messages")
        if is_message and (problem := self._validation_error(request.body)):
            return _responses.status(Status(400, problem))
        prompt = Prompt(request.body if is_message else {})
        if is_message and (refusal := self._refusal(request.body, prompt)):
            return _responses.status(refusal)
        match self._next_answer(request, is_message):
            case Status() as step:
                return _responses.status(step)
            case Raw() as step:
                self._thinking.takes_unsigned = True  # what the bytes hold is not known
                return _responses.raw(step)
            case Reply() as step if is_message:
                return self._reply(step, None, request.body, prompt, number)
            case (fault, step) if is_message:
                return self._reply(step, fault, request.body, prompt, number)
        if url.path.endswith("/v1/messages/count_tokens"):
            return _responses.document({"input_tokens": Prompt(request.body).tokens})
        if url.path.endswith("/v1/models"):
            return _responses.document(self._page(dict(parse_qsl(url.query))))
        if is_message:
            raise LookupError(f"it has no step left for request {number}")
        return _responses.status(Status(404, f"There is nothing at {url.path}"))

    def _validation_error(self, body: Json) -> str | None:
        thread, resumption = as_object(body.get("thread")), as_object(body.get("resumption"))
        if thread.get("type") == "continue" or resumption.get("token"):
            return None  # the API would hold the rest of this history, and we do not
        with self._lock:
            return validation_error(body) or self._thinking.validation_error(body)

    def _refusal(self, body: Json, prompt: Prompt) -> Status | None:
        if self._window and prompt.tokens > self._window:
            sizes = f"{prompt.tokens} tokens > {self._window} maximum"
            return Status(400, f"prompt is too long: {sizes}")
        if prompt.has_too_many_marks:
            return Status(400, "A maximum of 4 blocks with cache_control may be provided.")
        if (stopped := self._resumed_by(body)) and stopped.request != _resumed_request(body, []):
            why = "The request is not the one that the token was given for."
            return Status(400, why, error_code="resumption_request_changed")
        return None

    def _resumed_by(self, body: Json) -> "_Resumable | None":
        return self._tokens.get(str(as_object(body.get("resumption")).get("token")))

    def _limit(self, body: Json, prompt: Prompt) -> Limit | None:
        limits = [Limit(body["max_tokens"], "max_tokens")] if self._cuts_at_max_tokens else []
        if self._window:
            limits.append(Limit(self._window - prompt.tokens, "model_context_window_exceeded"))
        return min(limits, default=None)

    def _render(
        self, reply: Reply, fault: Fault | None, body: Json, prompt: Prompt, number: int
    ) -> RenderedReply:
        if stopped := self._resumed_by(body):
            reply, said, replayed = stopped.reply, copy.copy(stopped.reply), stopped.sent.cut_at
            said.content = tuple(stopped.sent.rest)
        else:
            said, replayed = self._model.answer(reply, body, not _is_sent_whole(fault)), 0
        usage, limit = self._cache.input_usage(prompt), self._limit(body, prompt)
        rendered = RenderedReply(said, body, number, usage, limit, replayed)
        if rendered.token:
            request = _resumed_request(body, rendered.blocks)
            self._tokens[rendered.token] = _Resumable(reply, rendered, request)
        if rendered.rest:
            self._model.note_stopped(reply, body)
        elif _is_sent_whole(fault):
            self._model.note_finished(body)
        return rendered

    def _reply(
        self, reply: Reply, fault: Fault | None, body: Json, prompt: Prompt, number: int
    ) -> Playback:
        with self._lock:
            rendered = self._render(reply, fault, body, prompt, number)
            self._thinking.remember(body, rendered.blocks)
            if reply.delay and not fault and self._is_scripted(reply):
                self._model.note_paced(reply, body)
        return _responses.reply(rendered, fault, bool(body.get("stream")))

    def _next_answer(self, request: Request, is_message: bool) -> Answer | None:
        with self._lock:
            if is_message and (reply := self._model.unsettled_reply(request.body)):
                return reply
            if is_message and (reply := self._model.abandoned_reply(request.body)):
                return reply
            if is_message and (reply := self._stopped_reply(request.body)):
                step = self._script[0] if self._script else reply
                if isinstance(step, Reply):
                    return reply
                self._script.popleft()
                return (step, reply) if isinstance(step, Fault) else step
            if self._script:
                if not (is_message or isinstance(self._script[0], Status | Raw)):
                    return None
                step = self._script.popleft()
                return (step, self._reply_after(step)) if isinstance(step, Fault) else step
        return self._respond(request) if self._respond else None

    def _stopped_reply(self, body: Json) -> Reply | None:
        stopped = self._resumed_by(body)
        reply = stopped.reply if stopped else self._model.stopped_reply(body)
        return reply if self._is_scripted(reply) else None

    def _is_scripted(self, reply: Reply | None) -> bool:
        return not self._respond or reply in self._scripted

    def _reply_after(self, fault: Fault) -> Reply:
        reply = next((step for step in self._script if isinstance(step, Reply)), None)
        if reply is None:
            raise LookupError(f"no Reply follows {fault}")
        if _is_sent_whole(fault):
            self._script.remove(reply)
        return reply

    def _page(self, query: dict[str, str]) -> Json:
        start = self._models.index(query["after_id"]) + 1 if "after_id" in query else 0
        end = start + int(query.get("limit", _PAGE_SIZE))
        names = self._models[start:end]
        return {
            "data": [{"type": "model", "id": name, "display_name": name} for name in names],
            "has_more": end < len(self._models),
            "first_id": names[0] if names else None,
            "last_id": names[-1] if names else None,
        }


class _Resumable(NamedTuple):
    reply: Reply
    sent: RenderedReply
    request: object
    """What the request with its token must be."""


def _resumed_request(body: Json, blocks: list[Json]) -> object:
    """`body` and then the assistant's `blocks`, less what may change when a turn is resumed."""
    may_change = ("messages", "resumption", "max_tokens", "stream", "cache_control", "container")
    said = [(turn.role, unmarked(block)) for turn in turns_of(body) for block in turn.blocks]
    said += [("assistant", block) for block in blocks]
    return {name: body[name] for name in body if name not in may_change}, said


def _is_sent_whole(fault: Fault | None) -> bool:
    return fault is None or (isinstance(fault, Stall) and fault.seconds is not None)
