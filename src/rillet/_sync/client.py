"""The blocking client."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from .._client import calls
from .._client.calls import BaseClient, Resource
from .._http.sync import ClientPool
from .._options import DEFAULT_MAX_TURNS
from .._types.blocks import ToolUseBlock
from .._types.message import Message, ModelList, Output, TokenCount
from .stream import Driver, RawStream, Stream

if TYPE_CHECKING:
    from .._client.params import CallOptions, MessageParams, PromptParams
    from .run import Run


class Messages(Resource[ClientPool]):
    """Keywords are the API's fields; those that rillet does not know are passed on."""

    @overload
    def create(
        self, *, stream: Literal[False] = False, **params: "Unpack[MessageParams]"
    ) -> Message: ...
    @overload
    def create(self, *, stream: Literal[True], **params: "Unpack[MessageParams]") -> Stream: ...
    def create(
        self, *, stream: bool = False, **params: "Unpack[MessageParams]"
    ) -> Message | Stream:
        """The whole answer, in one piece. With `stream=True`, an open stream of plain events."""
        state = calls.message(self._settings, params, streamed=bool(stream))
        if stream:
            return RawStream(state, self._pool).__enter__()
        return Driver(state, self._pool).result()

    def parse(
        self, *, output_format: type[Output], **params: "Unpack[MessageParams]"
    ) -> Message[Output]:
        """`create`, with the answer as a value of `output_format` in `parsed_output`.

        Raises `OutputError` if the answer is cut short, refused or invalid.
        """
        arguments = {**params, "output_format": output_format}
        state = calls.message(self._settings, arguments, streamed=False, parses=True)
        return Driver(state, self._pool).result()

    def stream(
        self, *, output_format: type[Output] | None = None, **params: "Unpack[MessageParams]"
    ) -> Stream[Output]:
        """The answer as it is written. Entering the `with` block sends the request."""
        arguments = {**params, "output_format": output_format}
        state = calls.message(self._settings, arguments, streamed=True, parses=True)
        return Stream(state, self._pool)

    def run_tools(
        self,
        *,
        approve: Callable[[ToolUseBlock], Any] | None = None,
        max_turns: int | None = DEFAULT_MAX_TURNS,
        sequential: bool | None = None,
        output_format: type[Output] | None = None,
        **params: "Unpack[MessageParams]",
    ) -> "Run[Output]":
        """Stream turn after turn, running `tools` for the model, until it is done.

        `approve` is asked before each call: true allows it, and false or a string, which tells
        the model why, refuses it. Past `max_turns`, reading raises `TurnLimitError`.
        A turn's calls run in order. `AsyncClient` runs neighbouring `read_only` calls together;
        with `sequential=True` it runs none together, and with `sequential=False` all.
        """
        from .._tools.loop import RunOptions, ToolLoop
        from .run import Run

        arguments = {**params, "output_format": output_format} if output_format else params
        loop = ToolLoop(self._settings, arguments, RunOptions(approve, max_turns, sequential))
        return Run(loop, self._pool)

    def count_tokens(
        self, *, output_format: Any = None, **params: "Unpack[PromptParams]"
    ) -> TokenCount:
        arguments = {**params, "output_format": output_format}
        return Driver(calls.count_tokens(self._settings, arguments), self._pool).result()


class Models(Resource[ClientPool]):
    def list(self, **params: "Unpack[CallOptions]") -> ModelList:
        """The endpoint's models, from every page."""
        return Driver(calls.list_models(self._settings, params), self._pool).result()


class Client(BaseClient[ClientPool]):
    """A client for the Messages API. One serves many threads, and needs no `with`."""

    def _make_pool(self, http_client: Any) -> ClientPool:
        return ClientPool(http_client)

    @property
    def messages(self) -> Messages:
        return Messages(self)

    @property
    def models(self) -> Models:
        return Models(self)

    def close(self) -> None:
        """End the calls in progress and close the connections."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
