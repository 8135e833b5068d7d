"""What the tests of stored runs share."""

import rillet
from rillet.testing import Reply, ToolCall
from support.wire import STORY

QUESTION = [{"role": "user", "content": "Deploy it."}]
REQUEST = {"model": "m", "max_tokens": 500, "messages": QUESTION}
HALF = STORY[:64]


class Deploy:
    """A tool that counts its runs."""

    def __init__(self, during=lambda: None, **options):
        self.runs = []

        def deploy(target: str) -> str:
            self.runs.append(target)
            during()
            return f"{target} is live"

        self.tool = rillet.tool(deploy, **options)


def deploying(*targets):
    calls = [ToolCall("deploy", {"target": name}, id=f"toolu_{name}") for name in targets]
    return Reply("I will deploy.", *calls)


def read_until(stream, text):
    shown = ""
    for piece in stream.text_stream:
        if text in (shown := shown + piece):
            return shown
    raise AssertionError(f"{text!r} never came")


def read_up_to(run, kind):
    return next(event for event in run.events() if event.type == kind)


def results_in(messages):
    blocks = [b for turn in messages if isinstance(turn["content"], list) for b in turn["content"]]
    return [block["content"] for block in blocks if block["type"] == "tool_result"]
