"""A program that makes one journaled call, and prints its text. The tests kill it."""

import sys
import time
from pathlib import Path

import rillet

url, location, effects, kind = sys.argv[1:]


def deploy(target: str) -> str:
    with Path(effects).open("a") as file:
        file.write(f"{target}\n")
    print("<deploying>", flush=True)
    time.sleep(60 if "slow" in kind else 0)
    return f"{target} is live"


client = rillet.Client(base_url=url, api_key="dummy", journal=rillet.Journal(location, lease=0.7))
run = client.messages.run_tools(
    model="m",
    max_tokens=500,
    messages=[{"role": "user", "content": "Deploy it."}],
    tools=[rillet.tool(deploy, idempotent="idempotent" in kind)],
    run_id="order-17",
)
for text in run.text_stream:
    print(text, end="", flush=True)
    if "exits" in kind:
        sys.exit()
