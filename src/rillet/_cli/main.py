"""The entry point: which command runs, and how the process ends."""

import io
import os
import sys
from typing import Any, NoReturn

import click

import rillet

from .commands.ask import ask
from .commands.chat import chat
from .commands.doctor import doctor
from .commands.history import history
from .commands.models import models
from .commands.playback import demo, replay
from .commands.serve import serve
from .display import say
from .errors import CommandError, ExitCode, exit_code, reason, sentence
from .signals import die_of_interrupt, exit_when_terminated, interrupt_once

_COMMANDS = {
    str(command.name): command for command in (chat, demo, doctor, history, models, replay, serve)
}
_VALUE_COUNTS = {
    name: option.nargs
    for option in ask.params
    if isinstance(option, click.Option) and not option.is_flag
    for name in option.opts
}
_COMPLETE_VARIABLE = "_RILLET_COMPLETE"


class _Rillet(click.Command):
    """Like a `click.Group`, but a first word that names no command begins a prompt."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any
    ) -> click.Context:
        command, name, rest = _choose(args)
        extra |= {"help_option_names": ["-h", "--help"], "obj": [*_COMMANDS, "help"]}
        return command.make_context(name, rest, **extra)


def main() -> NoReturn:
    _prepare_streams()
    exit_when_terminated()
    try:
        interrupt_once()
        code = _run(sys.argv[1:])
    except KeyboardInterrupt:
        code = ExitCode.INTERRUPTED
    _discard_unwritten()
    if code == ExitCode.INTERRUPTED:
        die_of_interrupt()
    sys.exit(code)


def _run(arguments: list[str]) -> int:
    root = _Rillet("rillet")
    if instruction := os.environ.get(_COMPLETE_VARIABLE):
        from click.shell_completion import shell_complete

        return shell_complete(root, {}, "rillet", _COMPLETE_VARIABLE, instruction)
    try:
        with root.make_context("rillet", list(arguments)) as context:
            return int(context.command.invoke(context) or ExitCode.OK)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        say(_usage_sentence(error, _choose(arguments)[1]))
        return ExitCode.USAGE
    except (rillet.Error, CommandError) as error:
        say(sentence(error))
        return exit_code(error)
    except BrokenPipeError:
        return ExitCode.PIPE_CLOSED
    except OSError as error:  # every input reports its own, which leaves the output
        say(f"The output cannot be written: {reason(error)}.")
        return ExitCode.FAILED


def _choose(arguments: list[str]) -> tuple[click.Command, str, list[str]]:
    """The first word that is neither an option nor an option's value may name a command."""
    if arguments[:1] == ["help"] and set(arguments[1:]) <= _COMMANDS.keys():
        arguments = [*arguments[1:], "--help"]
    at = 0
    while at < len(arguments) and (word := arguments[at]) != "--":
        if word in _COMMANDS:
            return _COMMANDS[word], f"rillet {word}", arguments[:at] + arguments[at + 1 :]
        if not word.startswith("-"):
            break
        at += 1 + _VALUE_COUNTS.get(word, 0)
    return ask, "rillet", arguments


def _usage_sentence(error: click.ClickException, name: str) -> str:
    problem = error.format_message()
    if "unexpected extra argument" in problem or "No such command" in problem:
        problem, word = problem.rstrip(".?"), name.split()[-1]
        advice = f"For a prompt that begins with '{word}', quote it or put -- before it."
        return f"{problem}. See {name} --help. {advice}"
    return f"{problem}{'' if problem.endswith(('.', '?', ')')) else '.'} See {name} --help."


def _prepare_streams() -> None:
    """A pipe gets UTF-8 whatever the locale. A terminal gets what it can show."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the caller, as with <&-
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            if stream.isatty():
                stream.reconfigure(errors="replace")
            else:
                stream.reconfigure(encoding="utf-8", errors="replace", newline="")


def _discard_unwritten() -> None:
    """Or Python would try a broken stream once more as it exits, and complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
