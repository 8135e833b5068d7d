"""A caller's code. It is the same for rillet and for the SDK, which spell these things alike."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from ..history import history_of
from ..job import DUMMY_KEY, Job, Order

Take = Callable[[Any], object]
"""Is given each piece of the answer as it arrives."""
Read = Callable[[Order, Take], Any]
"""Streams one answer, and returns the final message if there is one."""
AsyncRead = Callable[[Order, Take], Awaitable[Any]]

NAP_SECONDS = 1.0
_run_numbers = count()


def request_for(order: Order, history: Sequence[Any] = ()) -> dict[str, Any]:
    messages = [*history, {"role": "user", "content": order.prompt}]
    return {"model": "benchmark", "max_tokens": 64_000, "messages": messages}


def history_for(job: Job, order: Order) -> list[dict[str, Any]]:
    """A warm-up builds the history but does not send it, which would raise the peak of memory."""
    history = history_of(job.history)
    return history if order == job.order else []


def _options(url: str, job: Job) -> dict[str, Any]:
    options: dict[str, Any] = {"api_key": DUMMY_KEY, "base_url": url}
    if job.order.cuts:
        options["retry"] = import_module("rillet").Retry(network_delay=0)
    if job.journal:
        options["journal"] = import_module("rillet").Journal(journal_path())
    return options


def journal_path() -> Path:
    return Path.home() / "journal" / "runs.db"


def _call_for(job: Job, order: Order) -> dict[str, Any]:
    request = request_for(order, history_for(job, order))
    return request | {"run_id": f"{order.prompt} {next(_run_numbers)}"} if job.journal else request


def _text(stream: Any, take: Take) -> None:
    for text in stream.text_stream:
        take(text)


def _events(stream: Any, take: Take) -> None:
    for event in stream:
        if event.type == "input_json":
            take(event.partial_json)
        elif event.type == "text":
            take(event.text)


def _changes(stream: Any, take: Take) -> None:
    for event in stream:
        if event.type == "input_json":
            take(event.changes)


@contextmanager
def sync_reader(url: str, job: Job) -> Iterator[Read]:
    view = {"text": _text, "events": _events, "changes": _changes}[job.view]

    def read(order: Order, take: Take) -> Any:
        with client.messages.stream(**_call_for(job, order)) as stream:
            if job.probe == "nap" and order == job.order:
                take(next(stream.text_stream))
                time.sleep(NAP_SECONDS)
            view(stream, take)
            return stream.get_final_message()

    library = import_module(job.contender)
    with library.Client(**_options(url, job)) as client:
        yield read


@contextmanager
def crowd_reader(url: str, job: Job) -> Iterator[Callable[[Order, list[Take]], list[Any]]]:
    """Opens many streams in one thread, and then reads each to its end."""

    def read(order: Order, takes: list[Take]) -> list[Any]:
        with ExitStack() as stack:
            request = request_for(order)
            streams = [stack.enter_context(client.messages.stream(**request)) for _ in takes]
            for stream, take in zip(streams, takes, strict=True):
                _text(stream, take)
            return [stream.get_final_message() for stream in streams]

    with import_module(job.contender).Client(**_options(url, job)) as client:
        yield read


@asynccontextmanager
async def async_reader(url: str, job: Job) -> AsyncIterator[AsyncRead]:
    import asyncio

    async def read(order: Order, take: Take) -> Any:
        async with client.messages.stream(**_call_for(job, order)) as stream:
            if job.probe == "nap" and order == job.order:
                take(await anext(stream.text_stream))
                await asyncio.sleep(NAP_SECONDS)
            async for text in stream.text_stream:
                take(text)
            return await stream.get_final_message()

    library = import_module(job.contender)
    async with (
        _http_client(job) as http_client,
        library.AsyncClient(**_options(url, job), http_client=http_client) as client,
    ):
        yield read


@asynccontextmanager
async def _http_client(job: Job) -> AsyncIterator[Any]:
    if job.transport != "aiohttp":
        yield None
    elif job.contender == "anthropic":
        yield import_module("anthropic").DefaultAioHttpClient()
    else:
        async with aiohttp_session() as session:
            yield session


def aiohttp_session() -> Any:
    import aiohttp

    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
