"""What a call asks for, before it is addressed to any server."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Raw

from .._json import Json, as_object, encode_json, load_json, objects_in
from .._options import Recovery, Retry, Timeouts
from .._types.errors import APIStatusError
from .._types.http import Request, Response, Secrets
from .._wire.errors import ErrorMeaning
from .steps import Flow

Operation = Literal["messages", "count_tokens", "list_models"]

MCP_TOKEN = "authorization_token"
_PLAIN_URL = re.compile(r"\w+://[^/@?#]*(/mcp|/sse)?/?")
_URL_PART = re.compile(r"(?:([\w-]+)=)?([^/?&=#:;@]+)")  # with its name, if it is in the query

CHARACTERS_PER_TOKEN = 4
# An image costs about this much whatever its size, and so does a page of a PDF.
_TOKENS_PER_FILE = 1600
_FILE = re.compile(rb'"data": ?"[A-Za-z0-9+/=\\]{%d,}+' % (_TOKENS_PER_FILE * CHARACTERS_PER_TOKEN))
CACHE_MARK = re.compile(rb'"cache_control": ?\{')

_split_list = msgspec.json.Decoder(list[Raw]).decode


def mcp_credentials(server: Json) -> list[str]:
    """The only ones that a request's body may hold. Many servers have a key in their URL."""
    token, url = (str(server.get(name) or "") for name in (MCP_TOKEN, "url"))
    found = [each for each in (url, url.partition("?")[0]) if not _PLAIN_URL.fullmatch(each)]
    if found:  # an error may quote only a part of the URL
        parts = _URL_PART.findall(url)
        found += [value for name, value in parts if Secrets(()).may_be_in(name, value)]
    return [*filter(None, [token, *found])]


class RequestBody:
    """A request's fields, each as its JSON text. Only those that a rule asks about are parsed."""

    def __init__(self, fields: Mapping[str, Raw | list[Raw]], text: bytes = b"") -> None:
        """`text` is that of the whole body, where the caller has it already."""
        self.fields = fields
        self._text = text

    @classmethod
    def of(cls, fields: Json) -> "RequestBody":
        return cls({name: encoded(value) for name, value in fields.items()})

    def get(self, name: str, default: Any = None) -> Any:
        if (value := self.fields.get(name)) is None:
            return default
        return [load_json(item) for item in value] if isinstance(value, list) else load_json(value)

    def get_object(self, name: str) -> Json:
        return as_object(self.get(name))

    @cached_property
    def encoded_turns(self) -> list[Raw]:
        turns = self.fields.get("messages", [])
        try:
            return turns if isinstance(turns, list) else _split_list(turns)
        except msgspec.DecodeError:  # the server will say what is wrong with them
            return []

    def mcp_credentials(self) -> list[str]:
        servers = objects_in(self.get("mcp_servers"))
        return [value for server in servers for value in mcp_credentials(server)]

    def turns_from_last(self) -> Iterator[Json]:
        return (as_object(load_json(turn)) for turn in reversed(self.encoded_turns))

    def changed(
        self, fields: Json | None = None, *, without: Collection[str] = ()
    ) -> "RequestBody":
        merged = {**self.fields, **RequestBody.of(fields or {}).fields}
        return RequestBody({name: merged[name] for name in merged if name not in without})

    def with_turns(self, turns: Sequence[Json], replacing: int = 0) -> "RequestBody":
        """With `turns` at the end of the history, in place of its last `replacing` turns."""
        kept = self.encoded_turns[: len(self.encoded_turns) - replacing]
        return RequestBody({**self.fields, "messages": [*kept, *map(encoded, turns)]})

    def encode(self) -> bytes:
        return self._text or msgspec.json.encode(self.fields)


def encoded(value: object) -> Raw:
    return Raw(encode_json(value))


def estimated_tokens(text: bytes | Raw) -> int:
    """In a request or a part of one."""
    files = [match.end() - match.start() for match in _FILE.finditer(memoryview(text))]
    return (len(text) - sum(files)) // CHARACTERS_PER_TOKEN + len(files) * _TOKENS_PER_FILE


def uncached_tokens(body: RequestBody) -> int:
    """Roughly what a request counts toward a limit on input tokens, which leaves out cache reads.

    A request that uses the cache is taken to find there all that its last request had. Too low an
    estimate is corrected by the next response, while too high a one would hold it up for nothing.
    """
    text = body.encode()
    if CACHE_MARK.search(text):
        roles = (turn.get("role") for turn in body.turns_from_last())
        new = next((at for at, role in enumerate(roles, 1) if role == "assistant"), 0)
        text = b"".join(body.encoded_turns[-new:])
    return estimated_tokens(text)


def blocks_in(turn: object) -> list[Json]:
    content = as_object(turn).get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return objects_in(content)


class CallSpec(msgspec.Struct, frozen=True):
    operation: Operation
    body: RequestBody
    retry: Retry
    timeouts: Timeouts
    recovery: Recovery
    headers: Mapping[str, Any] = {}
    query: Mapping[str, Any] = {}
    betas: Sequence[str] = ()
    is_relayed: bool = False
    """Whether the request is another client's. That deals with the refusals which it causes, but it
    would repair and run a call whose input does not parse, so such a call counts as a cut."""
    max_queue_wait: float | None = None
    """The seconds that each request may wait for its turn under a rate limit."""
    thread_body: RequestBody | None = None
    """The same request with only its new turns, for a server that holds the rest in a thread."""
    follow_up: Literal["anchor", "prefill", "calls", "token", "restart"] | None = None
    """In an attempt that follows a cut: how it asks for the rest of the answer."""
    max_answer_tokens: int | None = None
    max_cost: Decimal | None = None
    """For all the requests in the call's log."""
    may_shorten: bool = False
    """Whether the caller shortens the history after a `ContextOverflowError`, and then goes on."""
    is_turn_of_run: bool = False
    """Whether the request before it is known to be in the prompt cache, if it had a mark."""

    @property
    def model(self) -> str | None:
        model = self.body.get("model")
        return model if isinstance(model, str) else None

    @property
    def streamed(self) -> bool:
        return self.body.get("stream") is True

    def with_body(self, body: RequestBody, **changes: Any) -> "CallSpec":
        return msgspec.structs.replace(self, body=body, thread_body=None, **changes)

    def __repr__(self) -> str:
        return f"<CallSpec {self.operation}>"  # the headers may hold a credential


class Translator(Protocol):
    """Turns a body in a platform's own format into the one that Anthropic's API would send."""

    def feed(self, chunk: bytes) -> Iterable[bytes]:
        """May raise a `ResponseError`, after it has given what came before the fault."""

    def end(self) -> bytes:
        """The rest, once the body has ended cleanly."""


class Endpoint(Protocol):
    """A server, and the way to address and authenticate a request to it."""

    base_url: str
    provider: str
    """Its name in OpenTelemetry's conventions."""
    takes_top_level_mark: bool
    """Otherwise it wants `cache_control` on blocks."""

    @property
    def secrets(self) -> Secrets:
        """The credentials that each of its requests holds."""

    def owner(self, spec: CallSpec) -> object:
        """The endpoint, and whose limits apply there. Renewing a token does not change it."""

    def check(self, spec: CallSpec) -> None:
        """Raise `UsageError` for what can be told, without I/O, to be wrong with `spec`."""

    def prepare(self, spec: CallSpec, deadline: float) -> Flow[Request]:
        """The request for one attempt. Credentials that may block are fetched with `Invoke`.

        Raises `CredentialsError` if there are none, or `APIConnectionError` if a retry may help.
        """

    def translator(self, spec: CallSpec, response: Response) -> Translator | None:
        """For a successful response whose body needs one."""

    def explain(self, meaning: ErrorMeaning, response: Response, body: object) -> ErrorMeaning:
        """Add what only this endpoint knows about an error: its name, and a remedy that fits."""

    def renew_credentials(self, request: Request, error: APIStatusError) -> bool:
        """If `error` blames credentials that can be renewed, forget them and return true."""
