"""`python -m benchmarks.worker.long_run URL CONTENDER CACHING`: print the figures of one run."""

import json
import sys
import time
from typing import Any

from ..job import DUMMY_KEY

MODEL = "claude-sonnet-4-6"
TURNS = 200
ENDING = "I have read every page, and the book is about a river that reaches the sea."
_REQUEST: dict[str, Any] = {
    "model": MODEL,
    "max_tokens": 1024,
    "messages": [{"role": "user", "content": "Read the whole book."}],
}
_times: list[float] = []


def read(page: int) -> str:
    """Read one page of the book."""
    _times.append(time.process_time())
    if page != len(_times):
        raise SystemExit(f"Page {page} was read out of turn.")
    return f"Page {page}. " + "rain " * 1600


def _with_rillet(url: str) -> str:
    import rillet

    retry = rillet.Retry(network_delay=0, status_delay=0)
    calls = rillet.Client(api_key=DUMMY_KEY, base_url=url, retry=retry).messages
    run = calls.run_tools(**_REQUEST, tools=[read], max_turns=None, compact_at=150_000)
    return run.get_final_text()


def _with_the_sdk(url: str, is_cached: bool) -> str:
    """It does not stream, so it can retry a cut. The fake server keeps no threads."""
    import anthropic

    calls = anthropic.Anthropic(api_key=DUMMY_KEY, base_url=url).beta.messages
    request = _REQUEST | ({"cache_control": {"type": "ephemeral"}} if is_cached else {})
    runner = calls.tool_runner(**request, tools=[anthropic.beta_tool(read)], thread=False)
    return "".join(block.text for block in runner.until_done().content if block.type == "text")


def main() -> None:
    url, contender, caching = sys.argv[1:]
    error = None
    try:
        ours = contender == "rillet"
        if (_with_rillet(url) if ours else _with_the_sdk(url, caching == "cached")) != ENDING:
            error = "A wrong answer"
    except Exception as raised:
        error = "Overflows" if "prompt is too long" in str(raised) else type(raised).__name__
    print(json.dumps({"times": _times, "error": error}))


if __name__ == "__main__":
    main()
