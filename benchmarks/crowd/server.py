"""It prints its port. When its standard input closes, it prints each request's time and status."""

import asyncio
import json
import math
import random
import re
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime

from . import ANSWER, BYTES_PER_TOKEN, SECONDS_TO_ANSWER, Rules

_ERRORS = {429: "rate_limit_error", 529: "overloaded_error"}


class Server:
    def __init__(self, rules: Rules) -> None:
        self.log: list[tuple[float, int, float]] = []
        """The time, the status and the cost."""
        self._rules = rules
        self._level, self._level_at = rules.burst, time.monotonic()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)content-length: *(\d+)", head)
                size = len(await reader.readexactly(int(length[1]) if length else 0))
                tokens, now = math.ceil(size / BYTES_PER_TOKEN), time.monotonic()
                cost = tokens if self._rules.counts_tokens else 1
                status, headers = self._judge(cost, now)
                self.log.append((now, status, cost))
                if status == 200:
                    await asyncio.sleep(SECONDS_TO_ANSWER)
                writer.write(_response(status, headers, tokens))
        writer.close()

    def _judge(self, cost: float, now: float) -> tuple[int, dict[str, object]]:
        rate, burst, counts_tokens, outage, strays = self._rules
        if random.Random(len(self.log)).random() < strays:
            return 429, {"retry-after": 2}
        if now < (self.log[0][0] if self.log else now) + outage:
            return 529, {}
        if not rate:
            return 200, {}
        level = min(self._level + (now - self._level_at) * rate, burst)
        fits = level >= cost
        self._level, self._level_at = level - cost * fits, now
        headers: dict[str, object] = {}
        if counts_tokens:
            name = "anthropic-ratelimit-input-tokens"
            full_at = math.ceil(time.time() + (burst - self._level) / rate)
            headers = {
                f"{name}-limit": round(rate * 60),
                f"{name}-remaining": int(round(self._level, -3)),
                f"{name}-reset": datetime.fromtimestamp(full_at, UTC).isoformat(),
            }
            if not fits:
                headers["retry-after"] = math.ceil((cost - level) / rate)
        return 200 if fits else 429, headers


def _response(status: int, headers: dict[str, object], tokens: int) -> bytes:
    kind = "text/event-stream" if status == 200 else "application/json"
    error = {"type": "error", "error": {"type": _ERRORS.get(status), "message": "Not now"}}
    body = _answer(tokens) if status == 200 else json.dumps(error)
    headers = headers | {"content-type": kind, "content-length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Status\r\n{lines}\r\n{body}".encode()


def _answer(tokens: int) -> str:
    usage = {"input_tokens": tokens, "output_tokens": 5}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": []}
    events = {
        "message_start": {"message": message | {"usage": usage}},
        "content_block_start": {"index": 0, "content_block": {"type": "text", "text": ""}},
        "content_block_delta": {"index": 0, "delta": {"type": "text_delta", "text": ANSWER}},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": "end_turn"}, "usage": usage},
        "message_stop": {},
    }
    frames = ((kind, json.dumps({"type": kind, **fields})) for kind, fields in events.items())
    return "".join(f"event: {kind}\ndata: {data}\n\n" for kind, data in frames)


async def main(rules: Rules) -> None:
    server = Server(rules)
    listener = await asyncio.start_server(server.serve, "127.0.0.1", 0, backlog=1024)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    print(json.dumps(server.log))


asyncio.run(main(Rules(*json.loads(sys.argv[1]))))
