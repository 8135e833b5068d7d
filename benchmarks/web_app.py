"""Two ways to send an answer to a browser, for uvicorn to serve."""

import json
import os
from collections.abc import AsyncIterator
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

import rillet
from rillet.web import RunResponse

from .job import DUMMY_KEY

client = rillet.AsyncClient(
    base_url=os.environ["UPSTREAM"], api_key=DUMMY_KEY, journal=rillet.Journal("runs.db")
)


def _params(request: Request) -> dict[str, Any]:
    messages = [{"role": "user", "content": request.query_params["prompt"]}]
    return {"model": "benchmark", "max_tokens": 9999, "messages": messages}


async def stored(request: Request) -> Response:
    return RunResponse(client.messages.run_tools(**_params(request), run_id=os.urandom(8).hex()))


async def relayed(request: Request) -> Response:
    async def frames() -> AsyncIterator[str]:
        async with client.messages.stream(**_params(request)) as stream:
            async for text in stream.text_stream:
                yield f"data: {json.dumps({'delta': text})}\n\n"

    return StreamingResponse(frames(), media_type="text/event-stream")


app = Starlette(routes=[Route("/stored", stored), Route("/relayed", relayed)])
