"""A model that works through numbered pages, and writes a summary when it is asked for one."""

import json
import re

from rillet.testing import Reply, Thinking, ToolCall

SONNET = "claude-sonnet-4-6"
JOB = {"model": SONNET, "max_tokens": 500, "messages": [{"role": "user", "content": "Read all."}]}
ENDING = "I have read every page, and the book is about a river that reaches the sea at last."


def read(page: int) -> str:
    return f"Page {page}. " + "rain " * 800  # a thousand tokens


def asks_for_summary(request):
    return "your summary of it" in json.dumps(request.body["messages"][-3:])


def pages_read(request):
    said = json.dumps(request.body["messages"])
    return max(map(int, re.findall(r"Page (\d+)\.", said)), default=0)


def summary(request):
    return Reply(f"I have read up to Page {pages_read(request)}. Nothing else has happened so far.")


def reader(pages, at_once=1, thinks=False, summarise=summary):
    def respond(request):
        if asks_for_summary(request):
            return summarise(request)
        done = pages_read(request)
        thought = [Thinking(f"After {done}.", f"signature-{done}")] if thinks else []
        if done >= pages:
            return Reply(*thought, ENDING)
        calls = [ToolCall("read", {"page": done + more}) for more in range(1, at_once + 1)]
        return Reply(*thought, f"After page {done}, the next is due.", *calls, delta_size=16)

    return respond


def failing(respond, faults):
    """`faults` has a `Status`, or a fault for the reply, under the number of a request."""
    count = 0

    def spoil(request):
        nonlocal count
        count += 1
        fault = faults.get(count)
        if hasattr(fault, "code"):
            return fault
        return (fault, respond(request)) if fault else respond(request)

    return spoil
