"""The chat's keyboard: line editing at the prompt, and the pause key during an answer."""

import os
import select
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input import Input
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

import rillet

from .display import Display, write_stderr

_BINDINGS = KeyBindings()


@_BINDINGS.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


class Editor:
    def __init__(self, questions: Iterable[str]) -> None:
        """Up brings back `questions`. The editor writes no history file."""
        self._session: PromptSession[str] = PromptSession(
            [("bold", "> ")],
            prompt_continuation="  ",
            history=InMemoryHistory(list(questions)),
            key_bindings=_BINDINGS,
            enable_suspend=True,
            enable_open_in_editor=True,
            tempfile_suffix=".md",
            output=create_output(always_prefer_tty=True),  # whichever stream is not redirected
        )

    def ask(self, given: str = "") -> str | None:
        """The next question, or `None` to leave. A `given` one is entered as if it were typed."""
        write_stderr("\n")
        while True:
            try:
                question = self._session.prompt(default=given, accept_default=bool(given))
            except KeyboardInterrupt:
                if not self._session.default_buffer.text:
                    write_stderr("Ctrl-D leaves the chat.\n")
            except EOFError:
                return None
            else:
                if question.strip():
                    write_stderr("\n")
                    return question.strip("\n")

    @contextmanager
    def pause_key(self, stream: rillet.Stream, display: Display) -> Iterator[None]:
        """Within the block, Space pauses `stream`, and other typing waits for the prompt."""
        if os.name != "posix":
            yield
            return
        from .terminal import silent_keys

        keyboard, screen = self._session.input, self._session.output
        stop_signal, stopper = os.pipe()
        listener = threading.Thread(
            target=_listen, args=(keyboard, stop_signal, stream, display), daemon=True
        )
        with silent_keys(sys.stdin):
            screen.enable_bracketed_paste()  # or each pasted line would be sent as a question
            screen.flush()
            listener.start()
            try:
                yield
            finally:
                os.close(stopper)
                listener.join()
                os.close(stop_signal)
                screen.disable_bracketed_paste()
                screen.flush()


def _listen(keyboard: Input, stop_signal: int, stream: rillet.Stream, display: Display) -> None:
    typing = False  # then a space is part of the next question
    while not keyboard.closed:
        if stop_signal in select.select([keyboard.fileno(), stop_signal], [], [])[0]:
            return
        for press in keyboard.read_keys():
            if press.key == " " and stream.paused:
                display.show_paused(False)
                stream.resume()
            elif press.key == " " and not typing:
                stream.pause()
                display.show_paused(True)
            else:
                typing = typing or not isinstance(press.key, Keys)
                store_typeahead(keyboard, [press])
    stream.resume()
