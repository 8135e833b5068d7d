"""Floods, read by a process whose memory is capped at 1 GiB."""

import itertools
import subprocess
import sys
import zlib

import pytest
from support.wire import START, sse, start, text

from rillet.testing import Raw

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap and the peak are Linux's")

READER = """
import asyncio, re, resource, sys
import rillet

resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
url, shell = sys.argv[1:]
ask = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}

async def read():
    import aiohttp
    async with aiohttp.ClientSession() as session:
        http = session if shell == "aiohttp" else None
        async with rillet.AsyncClient(base_url=url, http_client=http) as client:
            await client.messages.stream(**ask).until_done()

try:
    if shell == "sync":
        rillet.Client(base_url=url).messages.stream(**ask).until_done()
    else:
        asyncio.run(read())
except rillet.Error as error:
    peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    print(type(error).__name__, int(peak) >> 10, len(str(error)))
"""
MIB = b"x" * (1 << 20)
OPENING = sse(START, start(0))
GZIP = {"content-encoding": "gzip"}


def endless(first, piece):
    return itertools.chain([first], itertools.repeat(piece))


def bomb(first):
    """Each chunk of 2 MB unpacks to 2 GiB."""
    packer = zlib.compressobj(wbits=31)
    head = packer.compress(first) + packer.flush(zlib.Z_FULL_FLUSH)
    return endless(head, (packer.compress(MIB) + packer.flush(zlib.Z_FULL_FLUSH)) * 2048)


TOO_LARGE = "ResponseTooLargeError"
FLOODS = {
    "event": (lambda: Raw(endless(OPENING + b"data: ", MIB)), TOO_LARGE, 400),
    "compressed event": (lambda: Raw(bomb(OPENING + b"data: "), headers=GZIP), TOO_LARGE, 400),
    "message": (lambda: Raw(endless(OPENING, sse(text(0, MIB.decode())))), TOO_LARGE, 1024),
    "json body": (lambda: Raw(endless(b'{"content": "', MIB)), TOO_LARGE, 1024),
    "error body": (lambda: Raw(endless(b"No", MIB), status=400), "BadRequestError", 100),
    "compressed error": (
        lambda: Raw(bomb(b"No"), status=400, headers=GZIP),
        "BadRequestError",
        100,
    ),
}


@pytest.mark.parametrize(
    "shell",
    ["sync", *[pytest.param(shell, marks=pytest.mark.slow) for shell in ("async", "aiohttp")]],
)
@pytest.mark.parametrize(("flood", "expected", "most_mib"), FLOODS.values(), ids=FLOODS)
def test_a_flood_is_refused(server, shell, flood, expected, most_mib):
    server.add(flood())
    output = subprocess.check_output([sys.executable, "-c", READER, server.url, shell], text=True)
    error, peak_mib, length = output.split()
    assert (error, len(server.requests)) == (expected, 1)
    assert int(peak_mib) < most_mib
    assert int(length) < 2000
