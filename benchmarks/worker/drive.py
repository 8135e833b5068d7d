"""One job: warm up, read under the meter, and then describe what arrived."""

from collections.abc import Callable
from typing import Any

from ..fingerprint import fingerprint
from ..job import Figures, Job, Order
from . import callers
from .meter import Meter


def _readers(job: Job) -> Any:
    if job.contender != "floor":
        return callers
    from . import floor

    return floor


def _warm_up(job: Job) -> Order:
    """A small answer of the same shape pays for late imports and for the connection."""
    return Order(job.order.shape, min(job.order.size // 10, 1000))


def run_sync(url: str, job: Job, profile: bool) -> Figures:
    meter = Meter(job, profile)
    streams: list[list[Any]] = [[] for _ in range(job.streams * job.repeats)]
    with _readers(job).sync_reader(url, job) as read:
        if job.probe != "start":
            read(_warm_up(job), lambda _: None)
        each = map if job.streams == 1 else _in_threads
        with meter.running():
            messages = list(each(lambda pieces: read(job.order, meter.taker(pieces)), streams))
    return meter.figures | _answers(job, streams, messages)


def run_sync_crowd(url: str, job: Job, profile: bool) -> Figures:
    """With thousands of threads, the contest for the GIL would hide what the pool costs."""
    meter = Meter(job, profile)
    streams: list[list[Any]] = [[] for _ in range(job.streams)]
    with callers.crowd_reader(url, job) as read:
        read(_warm_up(job), [lambda _: None])
        with meter.running():
            messages = read(job.order, [pieces.append for pieces in streams])
    return meter.figures | _answers(job, streams, messages)


def _in_threads(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


async def run_async(url: str, job: Job, profile: bool) -> Figures:
    import asyncio

    meter = Meter(job, profile)
    streams: list[list[Any]] = [[] for _ in range(job.streams)]
    async with _readers(job).async_reader(url, job) as read:
        await read(_warm_up(job), lambda _: None)
        with meter.running():
            if job.probe == "stall":
                meter.watch_event_loop(asyncio.get_running_loop())
            messages = await asyncio.gather(*(read(job.order, meter.taker(s)) for s in streams))
    return meter.figures | _answers(job, streams, messages)


def _answers(job: Job, streams: list[list[Any]], messages: list[Any]) -> Figures:
    return {"answers": [_describe(job, *stream) for stream in zip(streams, messages, strict=True)]}


def _describe(job: Job, pieces: list[Any], message: Any) -> dict[str, str]:
    if job.view == "changes":
        answer = {"preview": fingerprint([_apply_changes(pieces)])}
    elif job.order.cuts:  # a join may regroup the pieces
        answer = {"joined": fingerprint("".join(pieces))}
    else:
        answer = {"pieces": fingerprint(pieces)}
    if job.contender != "floor":
        content = [block.text if block.type == "text" else block.input for block in message.content]
        answer["message"] = fingerprint(content)
    return answer


def _apply_changes(batches: list[Any]) -> Any:
    top: dict[str, Any] = {}
    for batch in batches:
        for op, path, value in batch:
            *parents, key = "input", *path
            holder: Any = top
            for parent in parents:
                holder = holder[parent]
            if op == "append":
                # Taken out first, so that CPython can grow the string in place.
                text, holder[key] = holder[key], ""
                text += value
                holder[key] = text
            elif isinstance(holder, list) and key == len(holder):
                holder.append(value)
            else:
                holder[key] = value
    return top["input"]
