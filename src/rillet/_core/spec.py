"""What a call asks for, before it is addressed to any server."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol

import msgspec

from .._json import Json, encode_json
from .._options import Recovery, Retry, Timeouts
from .._types.errors import APIStatusError
from .._types.http import Request, Response
from .._wire.error_meaning import ErrorMeaning
from .steps import Flow

Operation = Literal["messages", "count_tokens", "list_models"]


class RequestBody:
    """A request's JSON fields, which nobody may change. Its history is encoded only once."""

    def __init__(self, fields: Json, as_received: bytes | None = None) -> None:
        """`as_received` is the JSON text of `fields`, where a relay has it already."""
        self.fields = fields
        self._as_received = as_received
        # The turns' JSON without its brackets, so that more can follow. Every variant shares it.
        self._history: list[msgspec.Raw] = []
        self._added_turns: Sequence[Json] = ()

    def changed(
        self,
        fields: Json | None = None,
        *,
        without: Sequence[str] = (),
        add_turns: Sequence[Json] = (),
    ) -> "RequestBody":
        """A variant of this body. `add_turns` follow the history, and are not in its `fields`."""
        merged = self.fields | (fields or {})
        variant = RequestBody({name: merged[name] for name in merged if name not in without})
        variant._added_turns = (*self._added_turns, *add_turns)
        if merged.get("messages") is self.fields.get("messages"):
            variant._history = self._history
        return variant

    def all_turns(self) -> list[Any]:
        history = self.fields.get("messages")
        return [*history, *self._added_turns] if isinstance(history, list) else []

    def encode(self) -> bytes:
        if self._as_received is not None:
            return self._as_received
        fields = {name: _raw(value) for name, value in self.fields.items() if name != "messages"}
        if "messages" in self.fields:
            fields["messages"] = self._turns(self.fields["messages"])
        return msgspec.json.encode({name: fields[name] for name in self.fields})

    def _turns(self, messages: object) -> Any:
        if not isinstance(messages, list):  # the server will say what is wrong with it
            return _raw(messages)
        if messages and not self._history:
            self._history.append(msgspec.Raw(memoryview(encode_json(messages))[1:-1]))
        return [*self._history, *map(_raw, self._added_turns)]


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(encode_json(value))


class CallSpec(msgspec.Struct, frozen=True):
    operation: Operation
    body: RequestBody
    retry: Retry
    timeouts: Timeouts
    recovery: Recovery
    headers: Mapping[str, Any] = {}
    query: Mapping[str, Any] = {}
    betas: Sequence[str] = ()
    retry_broken_calls: bool = False
    """Whether a client call whose input does not parse counts as a cut."""
    max_error_bytes: int = 64 << 10
    """How much of an error response's body to read."""
    follow_up: Literal["anchor", "prefill", "calls", "restart"] | None = None
    """In an attempt that follows a cut: how it asks for the rest of the answer."""

    @property
    def model(self) -> str | None:
        model = self.body.fields.get("model")
        return model if isinstance(model, str) else None

    @property
    def streamed(self) -> bool:
        return self.body.fields.get("stream") is True

    def __repr__(self) -> str:
        return f"<CallSpec {self.operation}>"  # the headers may hold a credential


class Translator(Protocol):
    """Turns a body in a platform's own format into the one that Anthropic's API would send."""

    def feed(self, chunk: bytes) -> Iterable[bytes]:
        """May raise a `ResponseError`, after it has given what came before the fault."""

    def end(self) -> bytes:
        """The rest, once the body has ended cleanly."""


class Target(Protocol):
    """A server, and the way to address and authenticate a request to it."""

    @property
    def base_url(self) -> str: ...

    @property
    def key(self) -> str:
        """A digest of the endpoint and the credential. Renewing a token does not change it."""

    @property
    def provider(self) -> str:
        """Its name in OpenTelemetry's conventions."""

    def check(self, spec: CallSpec) -> None:
        """Raise `UsageError` for what can be told, without I/O, to be wrong with `spec`."""

    def prepare(self, spec: CallSpec, deadline: float) -> Flow[Request]:
        """The request for one attempt. Credentials that may block are fetched with `Invoke`.

        Raises `CredentialsError` if there are none, or `APIConnectionError` if a retry may help.
        """

    def translator(self, spec: CallSpec, response: Response) -> Translator | None:
        """For a successful response whose body needs one."""

    def explain(self, meaning: ErrorMeaning, response: Response, body: object) -> ErrorMeaning:
        """Add what only this target knows about an error: its name, and a remedy that fits."""

    def renew_credentials(self, request: Request, error: APIStatusError) -> bool:
        """If `error` blames credentials that can be renewed, forget them and return true."""
