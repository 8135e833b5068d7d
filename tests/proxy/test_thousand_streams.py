"""1,000 streams at once through one proxy, in several waves."""

import asyncio
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from proxy_harness import STREAMED, command, events_in, text_in
from support import wire
from support.shells import eventually

STREAMS, WAVES = 1000, 3

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
]


def story(number):
    return f"Story {number}. {wire.STORY} That was story {number}."


class Upstream:
    """Stops each answer halfway until all have got there. `FakeServer` would need 1,000 threads."""

    def __init__(self):
        self.halfway = asyncio.Barrier(STREAMS + 1)
        self.continued = []

    async def answer(self, request):
        body = await request.json()
        number = int(body["messages"][0]["content"])
        text = story(number)
        if anchor := re.search("<anchor>(.*)</anchor>", str(body["messages"][-1])):
            text = text[text.index(anchor[1]) :]
        events = wire.saying(*re.findall(".{1,8}", text))
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(wire.sse(*events[:14]))
        if anchor:
            self.continued.append(number)
        else:
            await asyncio.shield(self.halfway.wait())
            if number % 10 == 0:
                await asyncio.Future()  # only the proxy can end this, when its client leaves
            if number % 3 == 0:
                request.transport.close()
                return response
        await response.write(wire.sse(*events[14:]))
        return response


async def ask(session, number, all_are_open):
    body = STREAMED | {"messages": [{"role": "user", "content": str(number)}]}
    async with session.post("/v1/messages", json=body) as response:
        if number % 10 == 0:
            await all_are_open
            response.close()
        else:
            events = events_in(await response.read())
            assert (text_in(events), events[-1]) == (story(number), wire.STOP)


async def wave(upstream, url):
    upstream.continued.clear()
    all_are_open = asyncio.ensure_future(upstream.halfway.wait())
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(ask(session, number, all_are_open) for number in range(STREAMS)))
    assert sorted(upstream.continued) == [n for n in range(0, STREAMS, 3) if n % 10]


def sockets_of(process):
    count = 0
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += descriptor.readlink().name.startswith("socket:")
    return count


def mebibytes_of(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024


def test_they_end_right_and_leave_no_socket_or_memory(tmp_path):
    async def main():
        upstream = Upstream()
        runner = web.ServerRunner(web.Server(upstream.answer, handler_cancellation=True))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        with command(f"http://127.0.0.1:{runner.addresses[0][1]}", tmp_path) as proxy:
            idle, memory = sockets_of(proxy), [mebibytes_of(proxy)]
            for _ in range(WAVES):
                await wave(upstream, proxy.url)
                memory.append(mebibytes_of(proxy))
            # The upstream's connections are kept for 15 s, to be used again.
            await asyncio.to_thread(eventually, lambda: sockets_of(proxy) == idle, 120)
            assert len(proxy.log().splitlines()) == 1 + STREAMS * WAVES
        await runner.cleanup()
        return memory

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    start, first, *later = memory = asyncio.run(main())
    print("MiB at the start, and after each wave:", *map(round, memory))
    # Python keeps what it has freed for reuse, so a leak shows as growth from wave to wave.
    assert max(later) - first < (first - start) / 4
