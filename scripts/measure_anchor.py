"""Measure how often a model keeps to the anchor, the quoted text by which rillet mends a cut.

Each trial asks for an answer, cuts the connection partway, and lets rillet ask the model to go on.
It sends at most two requests, and both are billed. The key and the server are the usual ones:
ANTHROPIC_API_KEY and ANTHROPIC_BASE_URL.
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
KEPT, MISSED = "kept", "missed"
CUT_RANGE = (60, 300)
SHOWN_CHARACTERS = 30


class Trial(NamedTuple):
    verdict: str
    """`KEPT` or `MISSED`; anything else says why the trial does not count."""
    detail: str = ""


class Scissors:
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
    def __init__(self, body: httpx2.SyncByteStream, scissors: Scissors) -> None:
        self._body = body
        self._scissors = scissors

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._body:
            yield chunk
            if self._scissors.cut_next:
                raise httpx2.ReadError("cut on purpose")

    def close(self) -> None:
        self._body.close()


def run_trial(options: argparse.Namespace, prompt: str, cut_after: int) -> Trial:
    """Raises a `rillet.Error` that comes before any text, such as that for a bad key."""
    scissors, before, after = Scissors(), "", ""
    # No third request: the restart that follows a miss would cost tokens and tell nothing.
    retry = rillet.Retry(network_delay=0, max_requests=2)
    request = {
        "model": options.model,
        "max_tokens": options.max_tokens,
        "messages": [{"role": "user", "content": prompt}],
    }
    with (
        httpx2.Client(event_hooks={"response": [scissors.hook]}) as http,
        rillet.Client(base_url=options.base_url, http_client=http, retry=retry) as client,
        client.messages.stream(**request) as stream,
    ):
        retried = False
        try:
            for event in stream.events():
                retried |= event.type == "retry"
                if event.type == "content_block_delta" and event.delta.type == "text_delta":
                    if retried:
                        after += event.delta.text
                    else:
                        before += event.delta.text
                        scissors.cut_next = len(before) >= cut_after
            message = stream.get_final_message()
        except rillet.APIError as error:
            if not before:
                raise
            doubted = error.attempts[-1].outcome == "seam_in_doubt"
            return Trial(MISSED if doubted else "failed", str(error).partition(". Try again")[0])
    if not retried:
        return Trial("ended before the cut")
    if scissors.request_bodies[0] == scissors.request_bodies[-1]:
        return Trial("sent again without an anchor")
    if message.stop_reason == "refusal":
        return Trial("refused")
    return Trial(KEPT, f"{before[-SHOWN_CHARACTERS:]!r} + {after[:SHOWN_CHARACTERS]!r}")


def summary(model: str, verdicts: Counter[str]) -> str:
    asked = verdicts[KEPT] + verdicts[MISSED]
    lines = [f"{model} kept to the anchor in {verdicts[KEPT]} of {asked} continuations."]
    others = (item for item in verdicts.items() if item[0] not in (KEPT, MISSED))
    return "\n".join([*lines, *(f"Not counted, {why}: {count}" for why, count in others)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--trials", type=int, default=24, help="default: %(default)s")
    parser.add_argument("--max-tokens", type=int, default=400, help="default: %(default)s")
    parser.add_argument("--prompt", action="append", help="your own; may be given more than once")
    parser.add_argument("--base-url")
    parser.add_argument("--seed", type=int, default=0, help="fixes where the answers are cut")
    options = parser.parse_args()
    if options.trials < 1:
        parser.error("--trials must be 1 or more")

    rng, verdicts = random.Random(options.seed), Counter[str]()
    prompts = islice(cycle(options.prompt or PROMPTS), options.trials)
    try:
        for number, prompt in enumerate(prompts, 1):
            trial = run_trial(options, prompt, rng.randint(*CUT_RANGE))
            verdicts[trial.verdict] += 1
            print(f"{number:3} {trial.verdict:6} {trial.detail}".rstrip(), flush=True)
    except rillet.Error as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        if verdicts:  # trials that were paid for are reported, however the run ends
            print(summary(options.model, verdicts))


if __name__ == "__main__":
    main()
