"""The keyboard during a chat's answer: Space pauses, and other typing waits for the prompt."""

import os
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from prompt_toolkit.input import Input
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import Output

import rillet

from ..output.display import Display
from ..output.terminal.modes import silent_keys


@contextmanager
def pausing(
    keyboard: Input, screen: Output, stream: rillet.Stream, display: Display
) -> Iterator[None]:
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
