"""The fake server: which step of the script answers which request."""

import ssl
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

from .._json import Json, as_object
from .._options import Retry
from .._sync.client import Client
from . import _responses, _script
from ._cache import Prompt, PromptCache
from ._http import Listener
from ._responses import Limit, Playback, RenderedReply
from ._script import Answer, Fault, Raw, Reply, Request, Stall, Status, Step
from ._validation import SentThinking, conversation_key, essence, turns_of, validation_error

if TYPE_CHECKING:
    from .._async.client import AsyncClient

_PAGE_SIZE = 20


class _Unfinished(NamedTuple):
    """A reply that the model may be asked for again, or for the rest of."""

    question: bytes
    reply: Reply
    is_scripted: bool
    """The server goes on with those by itself. The others are up to `respond`."""
    max_tokens: int
    """Of the first request for it."""
    why: Literal["fault", "disobeyed", "limit", "paced"] = "fault"


class _Token(NamedTuple):
    answer: _Unfinished
    sent: RenderedReply
    request: bytes
    """What the request with the token must be."""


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
        self._script = deque(script)
        self._respond = respond
        self._models = list(models)
        self._lock = threading.Lock()
        self._thinking = SentThinking()
        self._window, self._cuts_at_max_tokens = context_window, cuts_at_max_tokens
        self._cache = PromptCache()
        self._unfinished: dict[bytes, _Unfinished] = {}
        self._tokens: dict[str, _Token] = {}
        self._clients: list[Client] = []
        self._listener = Listener(self._playback, tls)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.port}"

    def add(self, *steps: Step) -> None:
        """Lengthen the script."""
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
            is_message = urlsplit(request.path).path.endswith("/v1/messages")
            answer = self._message(request, number) if is_message else self._other(request)
        except Exception as error:  # as a 400, it fails the test at once and with its cause
            answer = Status(400, f"The fake server's script failed: {error!r}")
        if isinstance(answer, Status):
            answer = _responses.status(answer)
        elif isinstance(answer, Raw):
            self._thinking.takes_unsigned = True  # what the bytes hold is not known
            answer = _responses.raw(answer)
        return answer._replace(headers={"request-id": f"req_fake_{number}", **answer.headers})

    def _other(self, request: Request) -> Playback | Status | Raw:
        """A request that is not for a message takes a step only if that is a `Status` or `Raw`."""
        with self._lock:
            has_ended = not self._script
            if self._script and isinstance(next_step := self._script[0], Status | Raw):
                self._script.popleft()
                return next_step
        if has_ended and self._respond and isinstance(step := self._respond(request), Status | Raw):
            return step
        url = urlsplit(request.path)
        if url.path.endswith("/v1/messages/count_tokens"):
            return _responses.document({"input_tokens": Prompt(request.body).tokens})
        if url.path.endswith("/v1/models"):
            return _responses.document(self._page(dict(parse_qsl(url.query))))
        return Status(404, f"There is nothing at {url.path}")

    def _message(self, request: Request, number: int) -> Playback | Status | Raw:
        body, prompt = request.body, Prompt(request.body)
        token = self._tokens.get(str(as_object(body.get("resumption")).get("token")))
        with self._lock:
            if refusal := self._refusal(body, prompt, token):
                return refusal
            earlier = token.answer if token else self._asked_again(body)
            scripted = self._next_step(earlier)
        step = scripted or (self._respond and self._respond(request))
        if isinstance(step, Status | Raw):
            return step
        if not step:
            raise LookupError(f"it has no step left for request {number}")
        fault, reply = (None, step) if isinstance(step, Reply) else step
        question = conversation_key(body["messages"])
        answer = earlier or _Unfinished(question, reply, bool(scripted), body.get("max_tokens", 0))
        said, has_disobeyed = answer.reply, False
        if not token:
            said, has_disobeyed = _script.answer_to(body, said, answer.question != question)
        with self._lock:
            usage, limit = self._cache.input_usage(prompt), self._limit(body, prompt)
            sent = RenderedReply(said, body, number, usage, limit, token.sent if token else None)
            self._thinking.remember(body, sent.blocks)
            self._remember(
                answer,
                fault,
                is_again=bool(earlier),
                disobeyed=has_disobeyed,
                stops=bool(sent.rest),
            )
            if sent.token:
                answer = self._unfinished.get(answer.question, answer)
                self._tokens[sent.token] = _Token(answer, sent, _resumed_request(body, sent.blocks))
        return _responses.reply(sent, fault, bool(body.get("stream")))

    def _validation_error(self, body: Json) -> str | None:
        thread, resumption = as_object(body.get("thread")), as_object(body.get("resumption"))
        if thread.get("type") == "continue" or resumption.get("token"):
            return None  # the API would hold the rest of this history, and we do not
        return validation_error(body) or self._thinking.problem(body)

    def _refusal(self, body: Json, prompt: Prompt, token: _Token | None) -> Status | None:
        if problem := self._validation_error(body):
            return Status(400, problem)
        if self._window and prompt.tokens > self._window:
            sizes = f"{prompt.tokens} tokens > {self._window} maximum"
            return Status(400, f"prompt is too long: {sizes}")
        if prompt.has_too_many_marks:
            return Status(400, "A maximum of 4 blocks with cache_control may be provided.")
        if token and token.request != _resumed_request(body, []):
            why = "The request is not the one that the token was given for."
            return Status(400, why, error_code="resumption_request_changed")
        return None

    def _limit(self, body: Json, prompt: Prompt) -> Limit | None:
        limits = [Limit(body["max_tokens"], "max_tokens")] if self._cuts_at_max_tokens else []
        if self._window:
            limits.append(Limit(self._window - prompt.tokens, "model_context_window_exceeded"))
        return min(limits, default=None)

    def _asked_again(self, body: Json) -> _Unfinished | None:
        if not self._unfinished:
            return None
        follow_up = _script.follow_up_in(body)
        if follow_up and (answer := self._unfinished.get(follow_up.question)):
            # A paced reply may well have arrived whole, and have ended in a pause.
            is_asked = answer.why != "paced" or follow_up.anchor or follow_up.wants_calls
            return answer if is_asked else None
        answer = self._unfinished.get(conversation_key(body["messages"]))
        if not answer or answer.why == "paced":
            return None
        if answer.why == "limit" and body.get("max_tokens", 0) <= answer.max_tokens:
            return None  # with no more room, this is another call
        return answer._replace(reply=answer.reply.on_restart or answer.reply)

    def _next_step(self, earlier: _Unfinished | None) -> Answer | None:
        """A reply that has left the script takes no other. After a limit, it still meets faults."""
        script = self._script
        if earlier and earlier.why in ("disobeyed", "paced"):
            return earlier.reply
        owed = earlier.reply if earlier and earlier.why == "limit" and earlier.is_scripted else None
        if not script or (owed and isinstance(script[0], Reply)):
            return owed
        if not isinstance(step := script.popleft(), Fault):
            return step
        reply = owed or next((later for later in script if isinstance(later, Reply)), None)
        if reply is None:
            raise LookupError(f"no Reply follows {step}")
        if _is_sent_whole(step) and not owed:
            script.remove(reply)
        return step, reply

    def _remember(
        self, answer: _Unfinished, fault: Fault | None, is_again: bool, disobeyed: bool, stops: bool
    ) -> None:
        reply, question = answer.reply, answer.question
        may_change = reply.on_continue or reply.on_restart
        # Any other reply is said the same way again, whichever step brings it back.
        is_followed = is_again or may_change or (stops and answer.is_scripted)
        if disobeyed:
            self._unfinished[question] = answer._replace(why="disobeyed")
        elif is_followed and not _is_sent_whole(fault):
            self._unfinished[question] = answer
        elif is_followed and stops:
            self._unfinished[question] = answer._replace(why="limit")
        elif reply.delay and answer.is_scripted and not fault:
            self._unfinished[question] = answer._replace(why="paced")
        else:
            self._unfinished.pop(question, None)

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


def _resumed_request(body: Json, blocks: list[Json]) -> bytes:
    """`body` and then the assistant's `blocks`, less what may change when a turn is resumed."""
    may_change = ("messages", "resumption", "max_tokens", "stream", "cache_control", "container")
    said = [[turn.role, block] for turn in turns_of(body) for block in turn.blocks]
    said += [["assistant", block] for block in blocks]
    return essence([{name: body[name] for name in body if name not in may_change}, said])


def _is_sent_whole(fault: Fault | None) -> bool:
    return fault is None or (isinstance(fault, Stall) and fault.seconds is not None)
