"""It prints a line when it is ready, begins when it reads one, and then prints how it went."""

import asyncio
import importlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import ANSWER, Crowd

crowd = Crowd(*json.loads(sys.argv[1]))
library = importlib.import_module(crowd.contender)


def make_client() -> Any:
    options: dict[str, Any] = {"base_url": crowd.url, "api_key": "dummy-key"}
    if crowd.contender != "rillet":
        return getattr(library, "Async" * (crowd.shell == "tasks") + "Anthropic")(**options)
    if crowd.redis:
        options["limiter"] = library.Limiter(crowd.requests_per_minute, crowd.redis)
    if crowd.second_url:
        options["failover"] = [library.Route(base_url=crowd.second_url, api_key="dummy-key")]
    return getattr(library, "Async" * (crowd.shell == "tasks") + "Client")(**options)


def stream(size: int) -> Any:
    return messages.stream(
        model="m", max_tokens=100, messages=[{"role": "user", "content": "x" * size}]
    )


def in_thread(number: int, size: int) -> bool:
    time.sleep(number * crowd.seconds_apart)
    try:
        with stream(size) as answer:
            return bool(answer.get_final_text() == ANSWER)
    except library.APIError:
        return False


async def in_task(number: int, size: int) -> bool:
    await asyncio.sleep(number * crowd.seconds_apart)
    try:
        async with room, stream(size) as answer:
            return bool(await answer.get_final_text() == ANSWER)
    except library.APIError:
        return False


async def in_tasks() -> list[bool]:
    async with client:
        return await asyncio.gather(*map(in_task, range(len(crowd.sizes)), crowd.sizes))


client = make_client()
messages = client.messages
room = asyncio.Semaphore(crowd.at_once or len(crowd.sizes))
print(flush=True)
input()
if crowd.shell == "tasks":
    results = asyncio.run(in_tasks())
else:
    with ThreadPoolExecutor(len(crowd.sizes)) as pool:
        results = list(pool.map(in_thread, range(len(crowd.sizes)), crowd.sizes))
print(json.dumps([results.count(False), time.monotonic()]))
