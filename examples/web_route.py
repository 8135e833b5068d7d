"""Stream an answer to a browser: uvicorn --app-dir examples web_route:app

If a cut answer has to start again, the page replaces the text that it has shown.
When the browser leaves, the server cancels `answer`, and the `async with` closes the upstream.
"""

import json
from collections.abc import AsyncIterator

from fastapi import FastAPI
from fastapi.responses import HTMLResponse, StreamingResponse

import rillet

PAGE = """<!doctype html>
<form><input name="q" autofocus> <button>Ask</button></form>
<p id="answer" style="white-space: pre-wrap"></p>
<script>
  if (location.search) {
    const source = new EventSource("/ask" + location.search);
    source.onmessage = (event) => answer.append(JSON.parse(event.data));
    // Left open, the browser would ask again when the stream ends.
    source.onerror = () => source.close();
    source.addEventListener("replace", (event) => (answer.textContent = JSON.parse(event.data)));
    source.addEventListener("failed", (event) => answer.append("\\n" + JSON.parse(event.data)));
  }
</script>
"""

app = FastAPI()
client = rillet.AsyncClient()


async def answer(question: str) -> AsyncIterator[str]:
    try:
        async with client.messages.stream(
            model="claude-sonnet-4-6",
            max_tokens=1024,
            messages=[{"role": "user", "content": question}],
        ) as stream:
            async for event in stream.events():
                if event.type == "content_block_delta" and event.delta.type == "text_delta":
                    yield f"data: {json.dumps(event.delta.text)}\n\n"
                elif event.type == "rewind":
                    yield f"event: replace\ndata: {json.dumps(stream.snapshot.text)}\n\n"
    except rillet.Error as error:
        yield f"event: failed\ndata: {json.dumps(str(error))}\n\n"


@app.get("/ask")
def ask(q: str) -> StreamingResponse:
    return StreamingResponse(answer(q), media_type="text/event-stream")


@app.get("/")
def page() -> HTMLResponse:
    return HTMLResponse(PAGE)
