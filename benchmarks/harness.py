"""Starts the server, runs each job in a fresh process, and checks every answer."""

import compileall
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path

from .answers import blocks_of
from .fingerprint import fingerprint
from .job import Contender, Figures, Job, Order

_ROOT = Path(__file__).parent.parent
_HOST = "127.0.0.1"
_JOB_SECONDS = 900
# Credentials, proxies and colour settings must not reach a contender.
_INHERITED = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONPATH")


@dataclass(frozen=True)
class Options:
    rounds: int
    only: Contender | None
    profile: bool
    under: Sequence[str]
    """A command, such as a profiler, to put before each measured process."""


class Harness:
    def __init__(self, options: Options, port: int, home: Path) -> None:
        self.options = options
        self.url = f"http://{_HOST}:{port}"
        self.environment = _environment(home)
        self._port = port
        self._home = home

    def interleave(
        self, jobs: Sequence[Job], rounds: int | None = None
    ) -> dict[Job, list[Figures]]:
        """Each job once a round, in an order that rotates, so that drift hits all alike."""
        jobs = [job for job in jobs if self.options.only in (None, job.contender)]
        runs: dict[Job, list[Figures]] = {job: [] for job in jobs}
        for _ in range(min(rounds or self.options.rounds, self.options.rounds)):
            for job in jobs:
                runs[job].append(self._run(job))
            jobs = jobs[1:] + jobs[:1]
        return runs

    def _run(self, job: Job) -> Figures:
        report = self._home / "report.json"
        report.unlink(missing_ok=True)
        shutil.rmtree(journal := self._home / "journal", ignore_errors=True)
        journal.mkdir()
        command = [*self.options.under, sys.executable, "-m", "benchmarks.worker"]
        command += [self.url, json.dumps(job), str(report)]
        command += ["--profile"] * self.options.profile
        began = time.monotonic()
        process = subprocess.run(
            command, env=self.environment, stdout=sys.stderr, timeout=_JOB_SECONDS
        )
        if not report.exists():
            raise SystemExit(f"Exit status {process.returncode} and no figures from {job}")
        figures: Figures = json.loads(report.read_text())
        _check(job, figures["answers"])
        if job.probe == "start":
            figures["wall"] = figures["finished_at"] - began
        if job.probe in ("arrivals", "follower"):
            times = zip(self.delta_times(), figures["arrivals"], strict=True)
            figures["delays"] = [arrived - written for written, arrived in times]
        return figures

    def delta_times(self) -> list[float]:
        connection = HTTPConnection(_HOST, self._port)
        try:
            connection.request("GET", "/delta-times")
            times: list[float] = json.load(connection.getresponse())
            return times
        finally:
            connection.close()


@cache
def _expected(order: Order) -> dict[str, str]:
    blocks = blocks_of(order)
    pieces = [piece for block in blocks for piece in block.pieces]
    content = fingerprint([block.content for block in blocks])
    headings = fingerprint(re.findall(r"Section\d+", "".join(pieces)))
    return {
        "pieces": fingerprint(pieces),
        "joined": fingerprint("".join(pieces)),
        "message": content,
        "preview": content,
        "headings": headings,
    }


def _check(job: Job, answers: list[dict[str, str]]) -> None:
    expected = _expected(job.order).items()
    right = sum(bool(answer) and answer.items() <= expected for answer in answers)
    if right != (due := job.streams * job.repeats):
        raise SystemExit(f"{due - right} of {due} answers are wrong in {job}")


def _environment(home: Path) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    path = os.pathsep.join(filter(None, [inherited.get("PYTHONPATH"), str(_ROOT)]))
    return inherited | {"HOME": str(home), "PYTHONPATH": path, "PYTHONHASHSEED": "0"}


def _byte_compile() -> None:
    """Otherwise a package that was installed without bytecode would pay for it at its start."""
    rillet = find_spec("rillet")
    folders = list(rillet.submodule_search_locations or ()) if rillet else []
    for folder in (*folders, _ROOT / "benchmarks", sysconfig.get_path("purelib")):
        compileall.compile_dir(folder, quiet=2)


@contextmanager
def started(options: Options) -> Iterator[Harness]:
    _byte_compile()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_environment(Path(home)),
        ) as server,
    ):
        assert server.stdout
        yield Harness(options, int(server.stdout.readline()), Path(home))
