"""Measure how often a model does what rillet asks of it after a cut.

Each trial asks for an answer, cuts the connection partway, and lets rillet ask the model to go on.
After a cut in text, the model must begin with the anchor, which is the end of that text. After a
cut in a tool call, it must make every call again. No tool is run.

A trial sends at most two requests, and both are billed. The key and the server are the usual
ones: ANTHROPIC_API_KEY and ANTHROPIC_BASE_URL.
"""

import argparse
import random
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from typing import NamedTuple

import httpx2

import rillet

PROMPTS = (
    "Explain in three paragraphs how a river shapes its valley.",
    "Write a Python class for an LRU cache, with docstrings.",
    "请用三段话介绍长江的地理和历史。",
    "Make a Markdown table of twelve European capitals, their rivers and their populations.",
    "Write a ballad of six verses about a lighthouse, with a refrain.",
    "List ten steps for baking bread, each with a sentence on why it matters.",
)
CALL_PROMPTS = (
    "Say in a sentence what you will do. Then write lru.py, an LRU cache, and a test file for it.",
    "Say in a sentence what you will do. Then write a README.md for a tide-table program.",
    "Say in a sentence what you will do. Then write index.html and style.css for a bakery.",
)
WRITE_TOOL = {
    "name": "write_file",
    "description": "Write a file.",
    "input_schema": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
        "required": ["path", "content"],
    },
    "eager_input_streaming": True,  # or the input would come too fast to be cut
}
KEPT, MISSED = "kept", "missed"
CUT_RANGE = (60, 300)
SHOWN_CHARACTERS = 30


class Trial(NamedTuple):
    verdict: str
    """`KEPT` or `MISSED`; anything else says why the trial does not count."""
    detail: str = ""


class Cutter:
    """Fails the next read of a response once `cut_next` is set, as a dropped connection does."""

    def __init__(self) -> None:
        self.cut_next = False
        self.request_bodies: list[bytes] = []

    def hook(self, response: httpx2.Response) -> None:
        assert isinstance(response.stream, httpx2.SyncByteStream)
        self.request_bodies.append(response.request.content)
        if len(self.request_bodies) == 1:
            response.stream = CuttableBody(response.stream, self)


class CuttableBody(httpx2.SyncByteStream):
    def __init__(self, body: httpx2.SyncByteStream, cutter: Cutter) -> None:
        self._body = body
        self._cutter = cutter

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._body:
            yield chunk
            if self._cutter.cut_next:
                raise httpx2.ReadError("cut on purpose")

    def close(self) -> None:
        self._body.close()


def run_trial(options: argparse.Namespace, prompt: str, cut_after: int, in_call: bool) -> Trial:
    """Raises a `rillet.Error` that comes before any text, such as that for a bad key."""
    cutter, before, after = Cutter(), "", ""
    # No third request: the restart that follows a miss would cost tokens and tell nothing.
    retry = rillet.Retry(network_delay=0, max_requests=2)
    request = {
        "model": options.model,
        "max_tokens": options.max_tokens,
        "messages": [{"role": "user", "content": prompt}],
    }
    if in_call:
        request |= {"tools": [WRITE_TOOL], "max_tokens": options.call_max_tokens}
    cut_in = "input_json_delta" if in_call else "text_delta"
    with (
        httpx2.Client(event_hooks={"response": [cutter.hook]}) as http,
        rillet.Client(base_url=options.base_url, http_client=http, retry=retry) as client,
        client.messages.stream(**request) as stream,
    ):
        retried = False
        try:
            for event in stream.events():
                retried |= event.type == "retry"
                if event.type == "content_block_delta" and event.delta.type == cut_in:
                    piece = event.delta.partial_json if in_call else event.delta.text
                    if retried:
                        after += piece
                    else:
                        before += piece
                        cutter.cut_next = len(before) >= cut_after
            message = stream.get_final_message()
        except rillet.APIError as error:
            if not before:
                raise
            doubted = error.attempts[-1].outcome == "continuation_rejected"
            return Trial(MISSED if doubted else "failed", error.cause)
    if not retried:
        return Trial("ended before the cut")
    if cutter.request_bodies[0] == cutter.request_bodies[-1]:
        return Trial("restarted, as there was no text to go on from")
    if message.stop_reason == "refusal":
        return Trial("refused")
    if in_call:
        return Trial(KEPT, ", ".join(f"{call.name} ({call.status})" for call in message.tool_calls))
    return Trial(KEPT, f"{before[-SHOWN_CHARACTERS:]!r} + {after[:SHOWN_CHARACTERS]!r}")


def summary(model: str, verdicts: Counter[str], in_call: bool) -> str:
    asked = verdicts[KEPT] + verdicts[MISSED]
    did = "made its calls again" if in_call else "kept to the anchor"
    lines = [f"{model} {did} in {verdicts[KEPT]} of {asked} continuations."]
    others = (item for item in verdicts.items() if item[0] not in (KEPT, MISSED))
    return "\n".join([*lines, *(f"Not counted, {why}: {count}" for why, count in others)])


def run_trials(options: argparse.Namespace, prompts: Iterator[str], in_call: bool) -> None:
    rng, verdicts = random.Random(options.seed), Counter[str]()
    try:
        for number, prompt in enumerate(prompts, 1):
            trial = run_trial(options, prompt, rng.randint(*CUT_RANGE), in_call)
            verdicts[trial.verdict] += 1
            print(f"{number:3} {trial.verdict:6} {trial.detail}".rstrip(), flush=True)
    finally:
        if verdicts:  # trials that were paid for are reported, however the run ends
            print(summary(options.model, verdicts, in_call))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for flag, default, meaning in (
        ("--trials", 24, "cuts in text"),
        ("--call-trials", 12, "cuts in a tool call"),
        ("--max-tokens", 400, "for each request of a text trial"),
        ("--call-max-tokens", 2000, "for each request of a call trial"),
    ):
        parser.add_argument(flag, type=int, default=default, help=f"{meaning}; default: {default}")
    parser.add_argument("--prompt", action="append", help="your own, for text; may be repeated")
    parser.add_argument("--base-url")
    parser.add_argument("--seed", type=int, default=0, help="fixes where the answers are cut")
    options = parser.parse_args()
    if min(options.trials, options.call_trials) < 0:
        parser.error("a number of trials must be 0 or more")
    try:
        run_trials(options, islice(cycle(options.prompt or PROMPTS), options.trials), in_call=False)
        run_trials(options, islice(cycle(CALL_PROMPTS), options.call_trials), in_call=True)
    except rillet.Error as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
