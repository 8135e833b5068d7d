import shlex
import subprocess
from contextlib import ExitStack, closing
from subprocess import DEVNULL, PIPE

import pytest
from cli_harness import COMMAND, PATIENCE, Terminal, environment


@pytest.fixture
def run(server, tmp_path):
    """Runs the command to its end in `tmp_path`, against `server`, through pipes."""

    def run(*arguments, stdin=b"", **env):
        done = subprocess.run(
            [*COMMAND, *arguments],
            input=stdin,
            capture_output=True,
            cwd=tmp_path,
            env=environment(server, **env),
            timeout=PATIENCE,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def start(server, tmp_path):
    """The same, but it returns the process while it runs."""
    with ExitStack() as stack:

        def start(*arguments, stdin=DEVNULL):
            options = {"stdout": PIPE, "stderr": PIPE, "cwd": tmp_path, "env": environment(server)}
            process = stack.enter_context(
                subprocess.Popen([*COMMAND, *arguments], stdin=stdin, **options)
            )
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def on_terminal(server, tmp_path):
    """Starts the command on a pseudo-terminal. `shell` is a line in which {} stands for it."""
    with ExitStack() as stack:

        def on_terminal(*arguments, columns=80, rows=24, shell=None, **env):
            command = [*COMMAND, *arguments]
            if shell:
                command = ["bash", "-c", shell.format(shlex.join(command))]
            terminal = Terminal(command, environment(server, **env), tmp_path, columns, rows)
            return stack.enter_context(closing(terminal))

        yield on_terminal
