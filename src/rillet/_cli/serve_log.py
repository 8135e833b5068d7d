"""Where the log of `rillet serve` goes, and in which format."""

import json
import logging
import queue
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import TextIO

MAX_WAITING_LINES = 10_000
_LAST_WRITE_SECONDS = 2.0


class QueuedHandler(logging.Handler):
    """Writes in a thread, so that a stalled reader of the log cannot stall the calls."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(MAX_WAITING_LINES)
        self._dropped = 0
        threading.Thread(target=self._write, args=[stream], name="rillet-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        text = f"{self.format(record)}\n"
        if self._dropped:
            loss = f"{self._dropped} lines were dropped while nothing read the log."
            warning = logging.makeLogRecord({"msg": loss, "levelname": "WARNING"})
            text = f"{self.format(warning)}\n{text}"
        try:
            self._lines.put_nowait(text)
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def _write(self, stream: TextIO) -> None:
        while text := self._lines.get():
            with suppress(OSError):
                stream.write(text)
                stream.flush()
            self._lines.task_done()

    def flush(self) -> None:
        """`logging` calls it when the process exits."""
        deadline = time.monotonic() + _LAST_WRITE_SECONDS
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.01)

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait("")  # which ends the thread
        super().close()


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = getattr(record, "fields", None) or {"message": super().format(record)}
        return json.dumps({"time": when, "level": record.levelname.lower(), **fields})


def log_to_stderr(log_format: str) -> None:
    # Not `sys.stderr` itself, whose lock a blocked write would still hold at the exit.
    descriptor, encoding = sys.stderr.fileno(), sys.stderr.encoding
    stream = open(descriptor, "w", encoding=encoding, errors="replace", closefd=False)  # noqa: SIM115
    handler = QueuedHandler(stream)
    text = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else text)
    for log in map(logging.getLogger, ("rillet.serve", "rillet.redis", "asyncio")):
        log.addHandler(handler)
        log.setLevel(logging.INFO)
