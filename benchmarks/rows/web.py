"""One uvicorn worker with `RunResponse` and a journal, beside a route that relays `text_stream`."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp

from ..answers import blocks_of
from ..harness import Harness
from ..job import Order
from ..report import Table, at_most, ratio, spread
from .proxy import peak_mebibytes

_RUNS = 500
# At the quick pace the worker is never idle, so it handles several deltas at a time.
_ORDERS = [Order("text", 150, pace_ms=20, quorum=_RUNS), Order("text", 60, 200, quorum=_RUNS)]


async def _read(session: aiohttp.ClientSession, route: str, order: Order) -> bytes:
    async with session.get(route, params={"prompt": order.prompt}) as response:
        return await response.read()


async def _read_at_once(url: str, route: str, order: Order, runs: int) -> None:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        bodies = await asyncio.gather(*(_read(session, route, order) for _ in range(runs)))
    for body in bodies:
        chunks = map(json.loads, re.findall(rb"(?m)^data: ({.*)", body))
        if "".join(chunk.get("delta", "") for chunk in chunks) != blocks_of(order)[0].content:
            raise SystemExit(f"An answer to {order} from {route} is wrong")


def _cpu_seconds(pid: int) -> float:
    """Also of threads that have ended, as the journal's does when it is idle."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _measure(harness: Harness, route: str, order: Order) -> tuple[float, float]:
    """The worker's CPU seconds, and its peak memory."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as port:
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        command = [*harness.options.under, sys.executable, "-m", "uvicorn"]
        command += ["benchmarks.web_app:app", "--fd", str(port.fileno()), "--log-level", "warning"]
        environment = harness.environment | {"UPSTREAM": harness.url}
        worker = subprocess.Popen(command, env=environment, cwd=folder, pass_fds=[port.fileno()])
        try:
            asyncio.run(_read_at_once(url, route, Order("text", 10), 1))
            before = _cpu_seconds(worker.pid)
            asyncio.run(_read_at_once(url, route, order, _RUNS))
            return _cpu_seconds(worker.pid) - before, peak_mebibytes(worker.pid)
        finally:
            worker.kill()
            worker.wait()


def _web(harness: Harness) -> list[list[str]]:
    lines = []
    for order in _ORDERS:
        cpu: dict[str, list[float]] = {"/stored": [], "/relayed": []}
        memory: dict[str, list[float]] = {route: [] for route in cpu}
        for round in range(min(harness.options.rounds, 3)):
            for route in sorted(cpu, reverse=round % 2 == 0):
                seconds, mebibytes = _measure(harness, route, order)
                cpu[route].append(seconds)
                memory[route].append(mebibytes)
        work = f"{order.size} deltas, one every {order.pace_ms} ms"
        cpu_verdict = f"Ratio, at most 2.5: {at_most(ratio(*cpu.values()), 2.5)}"
        memory_verdict = f"At most 250: {at_most(max(memory['/stored']), 250)}"
        lines.append([f"{work}: CPU, s", *map(spread, cpu.values()), cpu_verdict])
        lines.append([f"{work}: peak memory, MiB", *map(spread, memory.values()), memory_verdict])
    return lines


WEB = Table(
    f"To the browser: {_RUNS} runs with a reader each, in one uvicorn worker",
    ("", "RunResponse with a SQLite journal", "text_stream with no journal", "To compare"),
    {"web": _web},
)
