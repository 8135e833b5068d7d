"""The chat's prompt: line editing, history and paste."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

import rillet

from ..output.display import Display, write_stderr


class Editor:
    def __init__(self, questions: Iterable[str]) -> None:
        """Up brings back `questions`. The editor writes no history file."""
        self._session: PromptSession[str] = PromptSession(
            [("bold", "> ")],
            multiline=True,
            prompt_continuation="  ",
            history=InMemoryHistory(list(questions)),
            key_bindings=_bindings(),
            enable_suspend=True,
            enable_open_in_editor=True,
            tempfile_suffix=".md",
            output=create_output(always_prefer_tty=True),  # whichever stream is not redirected
        )

    def remember(self, question: str) -> None:
        self._session.history.append_string(question)

    def ask(self) -> str | None:
        """The next question, or `None` to leave."""
        write_stderr("\n")
        while True:
            try:
                question = self._session.prompt()
            except KeyboardInterrupt:
                if not self._session.default_buffer.text:
                    write_stderr("Ctrl-D leaves the chat.\n")
            except EOFError:
                return None
            else:
                if question.strip():
                    write_stderr("\n")
                    return question.strip("\n")

    def watch(self, stream: rillet.Stream, display: Display) -> AbstractContextManager[object]:
        if os.name != "posix":
            return nullcontext()
        from .keys import pausing

        return pausing(self._session.input, self._session.output, stream, display)


def _bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings
