"""An application for uvicorn. Its lease is so long that only a clean exit frees a run in time."""

import time

from fastapi import FastAPI

import rillet
from rillet.web import RunResponse

client = rillet.AsyncClient(journal=rillet.Journal("runs.db", lease=3600))
app = FastAPI()


@app.middleware("http")
async def end_every_body(request, call_next):
    """Middleware of this kind ends a body cleanly even where the response has broken it off."""
    return await call_next(request)


def nap(seconds: float) -> str:
    print("Napping.", flush=True)
    time.sleep(seconds)
    return "Rested."


@app.post("/")
async def send(id: str | None = None):
    messages = [{"role": "user", "content": id or "Hello"}]
    request = {"model": "m", "max_tokens": 99, "messages": messages}
    return RunResponse(client.messages.run_tools(**request, tools=[nap], run_id=id))


@app.get("/")
def again(id: str):
    return RunResponse(client.runs.resume(id, tools=[nap]))
