"""The asyncio client. Its calls are `Client`'s, and are documented there."""

from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, overload

from .._client import calls
from .._client.calls import BaseClient, Resource
from .._core.log import Log
from .._core.steps import Flow
from .._http.async_httpx import ClientPool
from .._json import Json
from .._options import NOT_GIVEN, NotGiven
from .._runs import calls as runs
from .._stream.state import StreamState
from .._types.blocks import ToolUseBlock
from .._types.message import Message, ModelInfo, ModelList, Output, TokenCount
from .stream import AsyncRawStream, AsyncStoredEvents, AsyncStream, Driver

if TYPE_CHECKING:
    from .._client.params import CallOptions, MessageParams, PromptParams, ResumeParams
    from .._journal.store import Status
    from .._runs.stored import RunSummary, StoredRun, StoredRuns
    from .run import AsyncRun

T = TypeVar("T")


class AsyncMessages(Resource[ClientPool]):
    @overload
    def create(
        self, *, stream: Literal[False] = False, **params: "Unpack[MessageParams]"
    ) -> Coroutine[Any, Any, Message]: ...
    @overload
    def create(
        self, *, stream: Literal[True], **params: "Unpack[MessageParams]"
    ) -> Coroutine[Any, Any, AsyncStream]: ...
    def create(
        self, *, stream: bool = False, **params: "Unpack[MessageParams]"
    ) -> Coroutine[Any, Any, Message | AsyncStream]:
        # Not `async def`, so that the request is copied at the call and not at the first await.
        state = runs.message(self._settings, params, streamed=bool(stream))
        if stream:
            return AsyncRawStream(state, self._pool).__aenter__()
        return Driver(state, self._pool).result()

    def parse(
        self, *, output_format: type[Output], **params: "Unpack[MessageParams]"
    ) -> Coroutine[Any, Any, Message[Output]]:
        arguments = {**params, "output_format": output_format}
        state = runs.message(self._settings, arguments, streamed=False, parses=True)
        return Driver(state, self._pool).result()

    def stream(
        self, *, output_format: type[Output] | None = None, **params: "Unpack[MessageParams]"
    ) -> AsyncStream[Output]:
        arguments = {**params, "output_format": output_format}
        state = runs.message(self._settings, arguments, streamed=True, parses=True)
        return AsyncStream(state, self._pool)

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
    ) -> "AsyncRun[Output]":
        from .run import AsyncRun

        arguments = {**params, "output_format": output_format} if output_format else params
        options: Json = {"approve": approve, "max_turns": max_turns, "sequential": sequential}
        options |= {"compact_at": compact_at, "max_cost": max_cost}
        loop = runs.tool_loop(self._settings, arguments, **options, can_overlap=True)
        return AsyncRun(loop, self._pool)

    def count_tokens(
        self, *, output_format: Any = None, **params: "Unpack[PromptParams]"
    ) -> Coroutine[Any, Any, TokenCount]:
        arguments = {**params, "output_format": output_format}
        return Driver(calls.count_tokens(self._settings, arguments), self._pool).result()


class PendingModels:
    """Await it for the list, or loop over it with `async for`."""

    def __init__(self, driver: Driver[ModelList]) -> None:
        self._driver = driver

    def __await__(self) -> Generator[Any, None, ModelList]:
        return self._driver.result().__await__()

    async def __aiter__(self) -> AsyncIterator[ModelInfo]:
        for model in await self:
            yield model


class AsyncModels(Resource[ClientPool]):
    def list(self, **params: "Unpack[CallOptions]") -> PendingModels:
        return PendingModels(Driver(calls.list_models(self._settings, params), self._pool))


class AsyncRuns(Resource[ClientPool]):
    @property
    def _stored(self) -> "StoredRuns":
        return runs.stored(self._settings)

    async def _result(self, flow: Flow[T]) -> T:
        return await Driver(StreamState(Log(), flow), self._pool).result()

    def resume(self, run_id: str, **params: "Unpack[ResumeParams]") -> "AsyncRun":
        from .run import AsyncRun

        return AsyncRun(self._stored.resume(run_id, params, can_overlap=True), self._pool)

    async def get(self, run_id: str) -> "StoredRun | None":
        return await self._result(self._stored.get(run_id))

    async def list(self, prefix: str = "", status: "Status | None" = None) -> "list[RunSummary]":
        return await self._result(self._stored.summaries(prefix, status))

    def events(self, run_id: str, after: int = 0) -> AsyncStoredEvents:
        events = AsyncStoredEvents(self._stored.events(run_id, after), self._pool)
        events._after = after
        return events

    async def approve(self, run_id: str, call_id: str, verdict: bool | str) -> None:
        await self._result(self._stored.approve(run_id, call_id, verdict))

    async def cancel(self, run_id: str) -> bool:
        return await self._result(self._stored.cancel(run_id))

    async def delete(self, run_id: str) -> bool:
        return await self._result(self._stored.delete(run_id))


class AsyncClient(BaseClient[ClientPool]):
    """`Client` for asyncio. One serves many tasks, and can be made before a loop exists.

    `http_client` may be an `httpx2.AsyncClient` or an `aiohttp.ClientSession`.
    """

    def _make_pool(self, http_client: Any) -> ClientPool:
        return ClientPool(http_client)

    @property
    def messages(self) -> AsyncMessages:
        return AsyncMessages(self)

    @property
    def models(self) -> AsyncModels:
        return AsyncModels(self)

    @property
    def runs(self) -> AsyncRuns:
        return AsyncRuns(self)

    async def close(self) -> None:
        """End the calls in progress and close the connections."""
        await self._pool.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
