"""A recording, played through the real client without a socket."""

import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterator

import httpx2

from .._integrations.recorder import split_recording
from .._options import Retry
from .._sync.client import Client
from .._sync.stream import Stream

# What `curl -i` puts before the body. A proxy or a 100 Continue makes more than one.
_HEAD = re.compile(rb"HTTP/[\d.]+ (\d{3})[^\n]*\n(?:[^\r\n][^\n]*\n)*+\r?\n")
_CHUNK = 1 << 16


def replay(recording: bytes) -> Iterator[Stream]:
    """A stream for each call in a `Recorder`'s file, or in a response that `curl` saved.

    Read each stream before taking the next. Retries take the recording's next response, at once.
    """
    responses = deque(_responses(recording.removeprefix(BOM_UTF8)))

    def answer(_: httpx2.Request) -> httpx2.Response:
        status, body = responses.popleft()
        chunks = (body[start : start + _CHUNK] for start in range(0, len(body), _CHUNK))
        return httpx2.Response(status, content=chunks)

    with httpx2.Client(transport=httpx2.MockTransport(answer), trust_env=False) as http:
        while left := len(responses):
            retry = Retry(left, 0, 0, max_requests=left, rerun_server_tools=True)
            client = Client(api_key="-", base_url="http://recording", http_client=http, retry=retry)
            question = [{"role": "user", "content": "The recorded request"}]
            yield client.messages.stream(model="unknown", max_tokens=1, messages=question)
            if len(responses) == left:  # the stream was never read
                return


def _responses(recording: bytes) -> list[tuple[int, bytes]]:
    status, position = None, 0
    while head := _HEAD.match(recording, position):
        status, position = int(head[1]), head.end()
    return [(status, recording[position:])] if status else split_recording(recording)
