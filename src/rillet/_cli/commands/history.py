"""`rillet history`: list, show, search and delete the stored conversations."""

import sys
import time
from typing import Any

import click

from ..conversation import first_question, is_question, texts_of
from ..display import Display, say
from ..errors import CommandError
from ..options import Options, flag, plain_option
from ..reporter import open_display
from ..storage import open_history

_UNITS = {"d": 86400, "h": 3600, "min": 60}


@click.group(invoke_without_command=True)
@click.pass_context
def history(context: click.Context) -> None:
    """List the stored conversations, the latest first: id, age and first question.

    To go on with one, give its id to --resume.
    """
    if not context.invoked_subcommand:
        _list([])


@history.command()
@click.argument("words", nargs=-1, required=True)
def search(words: tuple[str, ...]) -> None:
    """List the conversations that have all of WORDS, in any letter case."""
    _list([word.casefold() for word in words])


@history.command()
@click.argument("id")
@flag("--json", help="Print all of it, as it is stored.")
@plain_option
def show(id: str, **given: Any) -> None:
    """Print a conversation's questions and answers."""
    body, options = open_history().load(id), Options(**given)
    if options.json:
        Display().json(body, spread=True)
        return
    with open_display(options.markdown) as display:
        for message in body.get("messages", []):
            texts = texts_of(message)
            if is_question(message):
                display.text("\n".join(f"> {line}" for line in "\n".join(texts).splitlines()))
            else:
                display.text("".join(texts))
            display.end_text()


@history.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@flag("--all", "everything", help="Delete every conversation.")
def delete(ids: tuple[str, ...], everything: bool) -> None:
    """Delete conversations."""
    if bool(ids) == everything:
        raise CommandError("Give the ids of the conversations to delete, or else --all.")
    stored = open_history()
    stored.delete(ids or stored.by_last_use())


def _list(words: list[str]) -> None:
    stored, display, is_empty = open_history(), Display(), True
    for id, last_use in stored.by_last_use().items():
        try:
            messages = stored.load(id).get("messages", [])
        except CommandError as error:
            say(str(error))
            messages = []
        text = "\n".join("".join(texts_of(message)) for message in messages).casefold()
        if all(word in text for word in words):
            layout = "{}  {:>10}  {}" if sys.stdout.isatty() else "{}\t{}\t{}"
            display.text(layout.format(id, _age(last_use), first_question(messages)) + "\n")
            is_empty = False
    if is_empty:
        say("No conversation has those words." if words else "No conversation is stored.")


def _age(moment: float) -> str:
    seconds = time.time() - moment
    ages = (f"{seconds // size:.0f} {unit} ago" for unit, size in _UNITS.items() if seconds >= size)
    return next(ages, "just now")
