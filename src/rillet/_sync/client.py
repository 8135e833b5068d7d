"""The blocking client."""

from collections.abc import Callable
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, overload

from .._client import calls
from .._client.calls import BaseClient, Resource
from .._core.log import Log
from .._core.steps import Flow
from .._http.sync import ClientPool
from .._json import Json
from .._options import NOT_GIVEN, NotGiven
from .._runs import calls as runs
from .._stream.state import StreamState
from .._types.blocks import ToolUseBlock
from .._types.message import Message, ModelList, Output, TokenCount
from .stream import Driver, RawStream, StoredEvents, Stream

if TYPE_CHECKING:
    from .._client.params import CallOptions, MessageParams, PromptParams, ResumeParams
    from .._journal.store import Status
    from .._runs.stored import RunSummary, StoredRun, StoredRuns
    from .run import Run

T = TypeVar("T")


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
        state = runs.message(self._settings, params, streamed=bool(stream))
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
        state = runs.message(self._settings, arguments, streamed=False, parses=True)
        return Driver(state, self._pool).result()

    def stream(
        self, *, output_format: type[Output] | None = None, **params: "Unpack[MessageParams]"
    ) -> Stream[Output]:
        """The answer as it is written. Entering the `with` block sends the request."""
        arguments = {**params, "output_format": output_format}
        state = runs.message(self._settings, arguments, streamed=True, parses=True)
        return Stream(state, self._pool)

    def run_tools(
        self,
        *,
        approve: Callable[[ToolUseBlock], Any] | None = None,
        max_turns: int | NotGiven | None = NOT_GIVEN,
        sequential: bool | NotGiven | None = NOT_GIVEN,
        compact_at: int | NotGiven | None = NOT_GIVEN,
        max_cost: float | Decimal | NotGiven | None = NOT_GIVEN,
        output_format: type[Output] | None = None,
        **params: "Unpack[MessageParams]",
    ) -> "Run[Output]":
        """Stream turn after turn, running `tools` for the model, until it is done.

        `approve` is asked before each call: true allows it, and false or a string, which tells
        the model why, refuses it. Past `max_turns`, 50 by default, reading raises
        `TurnLimitError`. A stored run keeps each limit until a call gives another.
        A turn's calls run in order. `AsyncClient` runs neighbouring `read_only` calls together;
        with `sequential=True` it runs none together, and with `sequential=False` all.

        Past `compact_at` input tokens, the older turns are summarised. Once the run has cost
        `max_cost` US dollars, reading raises `BudgetError`.
        """
        from .run import Run

        arguments = {**params, "output_format": output_format} if output_format else params
        options: Json = {"approve": approve, "max_turns": max_turns, "sequential": sequential}
        options |= {"compact_at": compact_at, "max_cost": max_cost}
        return Run(runs.tool_loop(self._settings, arguments, **options), self._pool)

    def count_tokens(
        self, *, output_format: Any = None, **params: "Unpack[PromptParams]"
    ) -> TokenCount:
        arguments = {**params, "output_format": output_format}
        return Driver(calls.count_tokens(self._settings, arguments), self._pool).result()


class Models(Resource[ClientPool]):
    def list(self, **params: "Unpack[CallOptions]") -> ModelList:
        """The endpoint's models, from every page."""
        return Driver(calls.list_models(self._settings, params), self._pool).result()


class Runs(Resource[ClientPool]):
    """The runs in the client's journal."""

    @property
    def _stored(self) -> "StoredRuns":
        return runs.stored(self._settings)

    def _result(self, flow: Flow[T]) -> T:
        return Driver(StreamState(Log(), flow), self._pool).result()

    def resume(self, run_id: str, **params: "Unpack[ResumeParams]") -> "Run":
        """Make the run's call again, with the request that is stored."""
        from .run import Run

        return Run(self._stored.resume(run_id, params, can_overlap=False), self._pool)

    def get(self, run_id: str) -> "StoredRun | None":
        return self._result(self._stored.get(run_id))

    def list(self, prefix: str = "", status: "Status | None" = None) -> "list[RunSummary]":
        """In the order of their ids."""
        return self._result(self._stored.summaries(prefix, status))

    def events(self, run_id: str, after: int = 0) -> StoredEvents:
        """Follow the run from the event after number `after`. It sends nothing and runs no tool."""
        return StoredEvents(self._stored.events(run_id, after), self._pool)

    def approve(self, run_id: str, call_id: str, verdict: bool | str) -> None:
        """True allows the call. False refuses it, as does a string, which tells the model why."""
        self._result(self._stored.approve(run_id, call_id, verdict))

    def cancel(self, run_id: str) -> bool:
        """Stop the run for good, in whichever process. False if it is done or unknown."""
        return self._result(self._stored.cancel(run_id))

    def delete(self, run_id: str) -> bool:
        """False if it is unknown."""
        return self._result(self._stored.delete(run_id))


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

    @property
    def runs(self) -> Runs:
        return Runs(self)

    def close(self) -> None:
        """End the calls in progress and close the connections."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
