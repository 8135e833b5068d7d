import shlex
import subprocess
from contextlib import ExitStack, closing
from subprocess import DEVNULL, PIPE

import pytest
from cli_harness import COMMAND, PATIENCE, Terminal, environment


def command_line(arguments, shell):
    command = [*COMMAND, *arguments]
    return ["bash", "-c", shell.format(shlex.join(command))] if shell else command


@pytest.fixture
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def run(server, tmp_path, home):
    """Runs the command to its end in `tmp_path`, against `server`, through pipes.

    `shell` is a line for bash in which {} stands for the command.
    """

    def run(*arguments, stdin=b"", shell=None, **env):
        done = subprocess.run(
            command_line(arguments, shell),
            input=stdin,
            capture_output=True,
            cwd=tmp_path,
            env=environment(server, home, **env),
            timeout=PATIENCE,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def start(server, tmp_path, home):
    """The same, but it returns the process while it runs."""
    with ExitStack() as stack:

        def start(*arguments, stdin=DEVNULL):
            options = {
                "stdout": PIPE,
                "stderr": PIPE,
                "cwd": tmp_path,
                "env": environment(server, home),
            }
            process = stack.enter_context(
                subprocess.Popen([*COMMAND, *arguments], stdin=stdin, **options)
            )
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def on_terminal(server, tmp_path, home):
    """Starts the command on a pseudo-terminal. `shell` is a line in which {} stands for it."""
    with ExitStack() as stack:

        def on_terminal(*arguments, columns=80, rows=24, shell=None, **env):
            command = command_line(arguments, shell)
            terminal = Terminal(command, environment(server, home, **env), tmp_path, columns, rows)
            return stack.enter_context(closing(terminal))

        yield on_terminal


@pytest.fixture
def chat(on_terminal):
    """A chat that waits at its first prompt."""

    def chat(*arguments, **options):
        terminal = on_terminal("chat", *arguments, **options)
        terminal.prompt_after("Ctrl-D")
        return terminal

    return chat
