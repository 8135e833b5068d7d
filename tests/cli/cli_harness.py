"""The real command in another process, through pipes or on a pseudo-terminal."""

import json
import os
import select
import subprocess
import sys
import termios
import threading
import time

import pyte

from rillet.testing import Cut, FakeServer, Raw, Reply

KEY = "sk-dummy-key-for-tests"
COMMAND = [sys.executable, "-m", "rillet"]
PATIENCE = 30
# Makes the pseudo-terminal the controlling one, so that Ctrl-C is a signal.
_LOGIN = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"


def environment(server, home, **more):
    """`home` stands in for the user's own folders, which no test may touch."""
    names = ("PATH", "PYTHONPATH", "AWS_EC2_METADATA_DISABLED", "BOTO_CONFIG", "NO_GCE_CHECK")
    kept = {name: os.environ[name] for name in names if name in os.environ}
    ours = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": KEY}
    ours |= {"HOME": str(home), "XDG_DATA_HOME": str(home / "data")}
    return kept | ours | {"TERM": "xterm-256color", "PYTHONUTF8": "1"} | more


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def fickle_server():
    """Its first answer is cut after "First", and its second is a different one."""
    answers = iter([(Cut(after="First"), Reply("First try", delta_size=1)), Reply("Second try")])
    return FakeServer(respond=lambda _: next(answers))


def texts(messages):
    contents = [message["content"] for message in messages]
    return [content if isinstance(content, str) else content[-1]["text"] for content in contents]


def last_sent(server):
    return texts(server.requests[-1].body["messages"])


def frames(*events):
    return b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in events)


def delta(text):
    added = {"type": "text_delta", "text": text}
    return {"type": "content_block_delta", "index": 0, "delta": added}


START = (
    {"type": "message_start", "message": {"id": "msg_1", "role": "assistant", "model": "m"}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
)
END = (
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
    {"type": "message_stop"},
)


class Stepped:
    """An answer whose pieces, after the first, each wait for `step()`. So does its end."""

    def __init__(self, server, first, *later):
        self._steps = threading.Semaphore(0)
        server.add(Raw(self._chunks(first, later)))

    def step(self, times=1):
        self._steps.release(times)

    def _chunks(self, first, later):
        yield frames(*START, delta(first))
        for chunk in [*(frames(delta(piece)) for piece in later), frames(*END)]:
            self._steps.acquire(timeout=PATIENCE)
            yield chunk


class Terminal:
    def __init__(self, command, env, cwd, columns=80, rows=24):
        self.raw = b""
        self.screen = pyte.HistoryScreen(columns, rows, history=100_000)
        self.screen.write_process_input = self.type  # the line editor asks where the cursor is
        self._stream = pyte.ByteStream(self.screen)
        self._ours, self._theirs = os.openpty()
        termios.tcsetwinsize(self._theirs, (rows, columns))
        self.process = subprocess.Popen(
            [sys.executable, "-c", _LOGIN, *command], stdin=self._theirs, env=env, cwd=cwd
        )

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def resize(self, columns):
        self.screen.resize(columns=columns)
        termios.tcsetwinsize(self._theirs, (self.screen.lines, columns))

    @property
    def lines(self):
        """The scrollback and the screen."""
        rows = [*self.screen.history.top, *map(self.screen.buffer.get, range(self.screen.lines))]
        lines = [
            "".join(row[x].data for x in range(self.screen.columns)) if row else "" for row in rows
        ]
        return "\n".join(line.rstrip() for line in lines).rstrip().split("\n")

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def is_as_found(self):
        wanted = termios.ECHO | termios.ICANON
        modes = termios.tcgetattr(self._ours)[3]
        return modes & wanted == wanted and not self.screen.cursor.hidden

    def look_of(self, word):
        """The cell where `word` begins, on a screen without wide characters."""
        row, line = next(pair for pair in enumerate(self.screen.display) if word in pair[1])
        return self.screen.buffer[row][line.index(word)]

    def read(self, seconds=0.02):
        if not select.select([self._ours], [], [], seconds)[0]:
            return False
        data = os.read(self._ours, 1 << 16)
        self.raw += data
        self._stream.feed(data)
        return True

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"it never happened:\n{self.text}"
            self.read()

    def expect(self, text):
        self.until(lambda: text in self.text)

    def prompt_after(self, text):
        self.until(lambda: text in self.text and self.lines[-1] == ">")

    def finish(self):
        self.until(lambda: self.process.poll() is not None)
        while self.read(0.05):
            pass
        return self.process.returncode

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
        os.close(self._theirs)
