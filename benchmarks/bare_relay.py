"""`python -m benchmarks.bare_relay UPSTREAM`: the least that a proxy on aiohttp can do."""

import asyncio
import socket
import sys

import aiohttp
from aiohttp import web


async def main(upstream: str) -> None:
    async def relay(request: web.BaseRequest) -> web.StreamResponse:
        async with session.post(request.raw_path, data=await request.read()) as answer:
            response = web.StreamResponse(headers={"content-type": answer.content_type})
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
        return response

    async with aiohttp.ClientSession(upstream, connector=aiohttp.TCPConnector(limit=0)) as session:
        runner = web.ServerRunner(web.Server(relay, access_log=None))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=socket.SOMAXCONN).start()
        print(f"http://127.0.0.1:{runner.addresses[0][1]}", file=sys.stderr, flush=True)
        await asyncio.Future()


asyncio.run(main(sys.argv[1]))
