"""An example in a process of its own, which a test may kill."""

import os
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

EXAMPLES = Path(__file__).parents[2] / "examples"


class Example:
    def __init__(self, name, server, folder, **env):
        self._command, self._folder = [sys.executable, EXAMPLES / name], folder
        self._env = os.environ | {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "dummy"}
        self._env |= env
        self._started = []

    def start(self, *arguments):
        options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "text": True}
        command = [*self._command, *arguments]
        self._started.append(subprocess.Popen(command, cwd=self._folder, env=self._env, **options))
        return self._started[-1]

    def run(self, *arguments, typed=""):
        process = self.start(*arguments)
        stdout, stderr = process.communicate(typed, timeout=100)
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            with process:
                process.kill()


def wait_for_line(pipe, text):
    assert any(text in line for line in pipe), f"{text!r} never came"
