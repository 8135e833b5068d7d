"""With --events, a last line that says that the answer failed, in the shape of the API's own."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import rillet

from ..errors import CommandError, exit_code, sentence
from .display import Display
from .reporter import Format


@contextmanager
def error_event(output: Format) -> Iterator[None]:
    try:
        yield
    except (rillet.Error, CommandError) as error:
        kind = error.type if isinstance(error, rillet.APIStatusError) else None
        _print_error(output, kind or f"{exit_code(error).name.lower()}_error", sentence(error))
        raise
    except KeyboardInterrupt:
        _print_error(output, "interrupted", "The answer was stopped with Ctrl-C.")
        raise


def _print_error(output: Format, kind: str, message: str) -> None:
    if output == "events":
        with suppress(OSError):  # the failure itself matters more
            Display().json({"type": "error", "error": {"type": kind, "message": message}})
