"""The `Sleep` step, on an event loop."""

import asyncio
import time
from contextlib import suppress

from .._core.steps import Sleep


async def sleep(step: Sleep) -> None:
    seconds = step.until - time.monotonic()
    if step.wakeup is None:
        await asyncio.sleep(seconds)
        return
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(woken.set)

    step.wakeup.add_done_callback(wake)
    timer = loop.call_later(seconds, woken.set)
    try:
        await woken.wait()
    finally:
        timer.cancel()
