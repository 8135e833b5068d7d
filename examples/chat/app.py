"""A chat that survives a reload, a second tab, Stop and a deploy.

    uvicorn --app-dir examples/chat app:app

Each question is one run in the journal, under the id "browser/chat/turn", and the journal is the
only database. Without ANTHROPIC_API_KEY, a scripted model answers.
"""

import hashlib
import os
import secrets
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import scripted
from fastapi import APIRouter, Cookie, Depends, FastAPI, HTTPException, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

import rillet
from rillet.web import RunResponse

STATIC = Path(__file__).parent / "static"
MODEL = os.environ.get("CHAT_MODEL", "claude-sonnet-4-6")
HOSTS = os.environ.get("CHAT_HOSTS", "localhost,127.0.0.1").split(",")
MAX_QUESTION_LENGTH = 20_000

# A chat is read from its first turn on, so no turn may expire.
journal = rillet.Journal(os.environ.get("CHAT_JOURNAL", "chat.db"), lease=4, keep=None)
is_scripted = not os.environ.get("ANTHROPIC_API_KEY")
client = scripted.client(journal) if is_scripted else rillet.AsyncClient(journal=journal)


@rillet.tool(requires_approval=True)
def send_postcard(to: str, message: str) -> str:
    """Send somebody a postcard."""
    print(f"A postcard to {to!r}: {message!r}", flush=True)
    return f"The postcard to {to} is on its way."


TOOLS = [send_postcard]


def refuse_other_sites(request: Request) -> None:
    """A browser sends its cookie with other sites' requests too, but says whose they are."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    is_ours = origin is None or urlsplit(origin).netloc == request.headers["host"]
    if not (site == "same-origin" if site else is_ours):
        raise HTTPException(403, "The request comes from another site.")


def owner_of(browser: Annotated[str, Cookie()] = "") -> str:
    """Put your own login here. The cookie is hashed, so that the journal holds no secret."""
    if not browser:
        raise HTTPException(401, "The chat needs its cookie. Reload the page.")
    return hashlib.sha256(browser.encode()).hexdigest()


ChatId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Owner = Annotated[str, Depends(owner_of)]


class Chat:
    """A chat's id means something only together with its owner, so another's opens nothing."""

    def __init__(self, id: ChatId, owner: Owner) -> None:
        self._prefix = f"{owner}/{id}/"

    def run_id(self, turn: int) -> str:
        return f"{self._prefix}{turn:06}"

    async def turns(self) -> list[rillet.RunSummary]:
        return await client.runs.list(prefix=self._prefix)

    async def last_run_id(self) -> str:
        return self.run_id(max(len(await self.turns()) - 1, 0))

    async def history_before(self, turn: int) -> list[dict[str, Any]]:
        if turn == 0:
            return []
        earlier = await client.runs.get(self.run_id(turn - 1))
        if earlier is None or earlier.status == "running":
            raise HTTPException(409, "The last answer is not finished.")
        if earlier.status in ("done", "cancelled"):
            return earlier.messages
        await client.runs.cancel(earlier.id)  # the user has moved on, so it must never go on
        return await self.history_before(turn)


class Part(BaseModel):
    text: str = ""


class Message(BaseModel):
    role: str
    parts: list[Part] = []


class Question(BaseModel):
    """What `useChat` posts. Only the last question and its place are taken from it."""

    id: ChatId
    messages: list[Message]


class Verdict(BaseModel):
    call_id: str
    approved: bool


api = APIRouter(prefix="/api/chat", dependencies=[Depends(refuse_other_sites)])
OwnChat = Annotated[Chat, Depends()]


@api.post("")
async def ask(question: Question, owner: Owner) -> Response:
    """Posting the same question again is safe: it is the same call, and so the same run."""
    asked = [message for message in question.messages if message.role == "user"]
    text = "".join(part.text for part in asked[-1].parts).strip() if asked else ""
    if not 0 < len(text) <= MAX_QUESTION_LENGTH:
        raise HTTPException(422, f"A question has 1 to {MAX_QUESTION_LENGTH:,} characters.")
    chat = Chat(question.id, owner)
    turn = min(len(asked) - 1, len(await chat.turns()))  # useChat keeps questions that were refused
    run = client.messages.run_tools(
        model=MODEL,
        max_tokens=4096,
        system="Answer in plain text, since the page shows no Markdown.",
        messages=[*await chat.history_before(turn), {"role": "user", "content": text}],
        tools=TOOLS,
        run_id=chat.run_id(turn),
    )
    return RunResponse(run)


@api.get("/{id}/stream")
async def answer(chat: OwnChat, turn: int | None = None, watch: bool = False) -> Response:
    """Goes on with an answer that has failed or lost its worker, unless it is only to `watch`."""
    id = await chat.last_run_id() if turn is None else chat.run_id(turn)
    return RunResponse(client.runs.events(id) if watch else client.runs.resume(id, tools=TOOLS))


@api.get("/{id}")
async def questions(chat: OwnChat) -> dict[str, Any]:
    turns = []
    for summary in await chat.turns():
        if run := await client.runs.get(summary.id):
            asked = [turn["content"] for turn in run.messages if isinstance(turn["content"], str)]
            turns.append({"question": asked[-1], "status": run.status})
    return {"model": "a scripted model" if is_scripted else MODEL, "turns": turns}


@api.post("/{id}/stop", status_code=204)
async def stop(chat: OwnChat) -> None:
    await client.runs.cancel(await chat.last_run_id())


@api.post("/{id}/verdict", status_code=204)
async def decide(chat: OwnChat, verdict: Verdict) -> None:
    await client.runs.approve(await chat.last_run_id(), verdict.call_id, verdict.approved)


app = FastAPI(openapi_url=None)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=HOSTS)
app.include_router(api)
app.mount("/static", StaticFiles(directory=STATIC))


@app.exception_handler(rillet.UsageError)
def conflict(request: Request, error: rillet.UsageError) -> Response:
    """Such as another question in the same turn, or a second verdict on a call."""
    if isinstance(error, rillet.CredentialsError):
        raise error
    return JSONResponse({"detail": "The chat has changed in another tab."}, 409)


@app.get("/")
def new_chat() -> Response:
    return RedirectResponse(f"/chat/{secrets.token_urlsafe(12)}")


@app.get("/chat/{id}")
def page(id: ChatId, request: Request, browser: Annotated[str, Cookie()] = "") -> Response:
    policy = "default-src 'self'; frame-ancestors 'none'"
    headers = {"content-security-policy": policy, "cache-control": "no-store"}
    response = FileResponse(STATIC / "index.html", headers=headers)
    # Another site's frame or image comes without the cookie, and must not replace it.
    if request.headers.get("sec-fetch-dest", "document") == "document":
        secret, is_secure = browser or secrets.token_urlsafe(32), request.url.scheme == "https"
        response.set_cookie("browser", secret, 365 * 86400, secure=is_secure, httponly=True)
    return response
