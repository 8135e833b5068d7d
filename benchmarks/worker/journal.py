"""Following a run that another process owns, and taking over a long one."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import httpx2

import rillet

from ..fingerprint import fingerprint
from ..job import DUMMY_KEY, Figures, Job
from .callers import journal_path, request_for

_RESULT = "a line of a file that the tool has read\n" * 500


def follow(url: str, job: Job) -> Figures:
    client = rillet.Client(api_key=DUMMY_KEY, base_url=url, journal=rillet.Journal(journal_path()))
    owner = [sys.executable, "-m", "benchmarks.worker", url, json.dumps(job._replace(probe="cost"))]
    pieces, arrivals = [], []
    with subprocess.Popen([*owner, os.devnull]):
        while not (found := client.runs.list(job.order.prompt)):
            time.sleep(0.005)
        for piece in client.runs.events(found[0].id).text_stream:
            arrivals.append(time.monotonic())
            pieces.append(piece)
    return {"answers": [{"pieces": fingerprint(pieces)}], "arrivals": arrivals}


def take_over(url: str, job: Job) -> Figures:
    """The time from `resume` until the new owner's request is sent, after `repeats` turns."""
    request, sent_at = request_for(job.order), []
    answer = httpx2.post(
        f"{url}/v1/messages", json=request | {"stream": True}, trust_env=False
    ).text
    head, _, _ = answer.partition("event: message_delta")
    call = {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {}}
    ending = [
        {"type": "content_block_start", "index": 1, "content_block": call},
        {"type": "content_block_stop", "index": 1},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {}},
        {"type": "message_stop"},
    ]
    calling = head + "".join(f"data: {json.dumps(event)}\n\n" for event in ending)

    def respond(_: httpx2.Request) -> httpx2.Response:
        sent_at.append(time.monotonic())
        text = calling if len(sent_at) <= job.repeats else answer
        return httpx2.Response(200, content=iter([text.encode()]))

    def read() -> str:
        return _RESULT

    def client() -> rillet.Client:
        # No socket: sending ever longer histories would take far longer than what is measured.
        http_client = httpx2.Client(transport=httpx2.MockTransport(respond))
        journal = rillet.Journal(journal_path())
        return rillet.Client(
            api_key=DUMMY_KEY, base_url=url, http_client=http_client, journal=journal
        )

    with suppress(rillet.TurnLimitError):
        first = client().messages.run_tools
        first(**request, tools=[read], max_turns=job.repeats, run_id="long").until_done()
    time.sleep(1)  # until the file has been closed, and so holds everything
    size, began = journal_path().stat().st_size, time.monotonic()
    run = client().runs.resume("long", tools=[read], max_turns=None)
    content = fingerprint([run.get_final_text()])
    turns = sum(turn["role"] == "assistant" for turn in run.messages) - 1
    return {"answers": [{"message": content}] * turns, "wall": sent_at[-1] - began, "size": size}
