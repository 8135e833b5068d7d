"""`rillet serve`, beside a relay that passes bytes on without reading them."""

import asyncio
import json
import re
import subprocess
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from statistics import median, quantiles

import aiohttp

from ..answers import blocks_of
from ..harness import Harness
from ..job import DUMMY_KEY, Order
from ..report import Table, at_most, number, ratio, spread

_STREAMS = 100
_MANY = Order("text", 250, pace_ms=20, quorum=_STREAMS)
_ONE = Order("text", 200, pace_ms=10)
_COMMANDS = {
    "rillet": ["-m", "rillet", "serve", "--port", "0", "--upstream"],
    "bare": ["-m", "benchmarks.bare_relay"],
}


async def _ask(session: aiohttp.ClientSession, order: Order) -> list[float]:
    """When each delta arrived. The text is checked afterwards, so that checking delays none."""
    messages = [{"role": "user", "content": order.prompt}]
    request = {"model": "benchmark", "max_tokens": 9999, "stream": True, "messages": messages}
    async with session.post("/v1/messages", json=request) as response:
        chunks = [(time.monotonic(), chunk) async for chunk in response.content.iter_any()]
    lines = re.findall(rb"(?m)^data: (.*)", b"".join(chunk for _, chunk in chunks))
    pieces = [
        event["delta"]["text"]
        for event in map(json.loads, lines)
        if "text" in event.get("delta", ())
    ]
    if pieces != blocks_of(order)[0].pieces:
        raise SystemExit(f"A relayed answer to {order} is wrong")
    return [at for at, chunk in chunks for _ in range(chunk.count(b"event: content_block_delta"))]


async def _ask_at_once(url: str, order: Order, streams: int) -> list[list[float]]:
    connector, headers = aiohttp.TCPConnector(limit=0), {"x-api-key": DUMMY_KEY}
    async with aiohttp.ClientSession(url, connector=connector, headers=headers) as session:
        return await asyncio.gather(*(_ask(session, order) for _ in range(streams)))


def _delays(harness: Harness, url: str) -> list[float]:
    (arrivals,) = asyncio.run(_ask_at_once(url, _ONE, 1))
    times = zip(harness.delta_times(), arrivals, strict=True)
    return [(arrived - written) * 1000 for written, arrived in times]


def _cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def peak_mebibytes(pid: int) -> float:
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert peak
    return int(peak[1]) / 1024


def _measure(harness: Harness, name: str) -> dict[str, list[float]]:
    command, began = [sys.executable, *_COMMANDS[name], harness.url], time.monotonic()
    with subprocess.Popen(command, env=harness.environment, stderr=subprocess.PIPE) as relay:
        assert relay.stderr
        log = threading.Thread(target=relay.stderr.read)
        try:
            url = re.findall(r"http://[\d.:]+", relay.stderr.readline().decode())[0]
            start = time.monotonic() - began
            log.start()
            delays, before = _delays(harness, url), _cpu_seconds(relay.pid)
            asyncio.run(_ask_at_once(url, _MANY, _STREAMS))
            cpu = (_cpu_seconds(relay.pid) - before) / (_STREAMS * _MANY.size) * 1e6
            memory = peak_mebibytes(relay.pid)
        finally:
            relay.kill()
        log.join()
    return {"cpu": [cpu], "memory": [memory], "start": [start], "delay": delays}


def _proxy(harness: Harness) -> list[list[str]]:
    figures = {name: defaultdict[str, list[float]](list) for name in _COMMANDS}
    names, direct = list(_COMMANDS), []
    for _ in range(harness.options.rounds):
        direct += _delays(harness, harness.url)
        for name in names:
            for figure, values in _measure(harness, name).items():
                figures[name][figure] += values
        names.reverse()
    ours, bare = figures["rillet"], figures["bare"]

    def line(title: str, figure: str, target: str) -> list[str]:
        return [title, spread(ours[figure]), spread(bare[figure]), target]

    def delay(values: list[float]) -> str:
        return f"{number(median(values))} / {number(quantiles(values, n=100)[-1])}"

    cpu_ratio = ratio(ours["cpu"], bare["cpu"])
    return [
        line("CPU for a delta, µs", "cpu", f"Ratio, at most 1.6: {at_most(cpu_ratio, 1.6)}"),
        line("Peak memory, MiB", "memory", f"At most 80: {at_most(max(ours['memory']), 80)}"),
        line(
            "Time until it listens, s",
            "start",
            f"At most 1.5: {at_most(median(ours['start']), 1.5)}",
        ),
        [
            "Delay of a lone stream's delta, median / 99th percentile, ms",
            delay(ours["delay"]),
            delay(bare["delay"]),
            f"With no relay: {delay(direct)}",
        ],
    ]


PROXY = Table(
    f"The proxy: {_STREAMS} streams of {_MANY.size} deltas, one every {_MANY.pace_ms} ms",
    ("", "rillet serve", "Bare relay", "To compare"),
    {"proxy": _proxy},
)
