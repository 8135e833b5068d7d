"""From a client's keywords to a state that either shell can run, with a journal or without.

The imports are late, so that a program with no journal and no tools loads the code of neither.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._client import calls
from .._client.settings import Settings
from .._options import is_given
from .._stream.state import StreamState
from .._types.message import Message

if TYPE_CHECKING:
    from .._tools.loop import ToolLoop
    from .stored import StoredRuns

Arguments = Mapping[str, Any]


def message(
    settings: Settings, arguments: Arguments, streamed: bool, parses: bool = False
) -> StreamState[Message]:
    if not _has_run_id(arguments):
        return calls.message(settings, arguments, streamed, parses)
    return tool_loop(settings, arguments, runs_tools=False, streamed=streamed).state


def tool_loop(settings: Settings, arguments: Arguments, **options: Any) -> "ToolLoop":
    from .._tools.loop import RunOptions, ToolLoop

    arguments = dict(arguments)
    if "max_answer_tokens" in arguments:
        options["max_answer_tokens"] = arguments.pop("max_answer_tokens")
    options = {name: value for name, value in options.items() if is_given(value)}
    if not _has_run_id(arguments):
        return ToolLoop(settings, arguments, RunOptions(**options))
    from .loop import JournaledLoop

    return JournaledLoop(settings, arguments.pop("run_id"), arguments, options)


def stored(settings: Settings) -> "StoredRuns":
    from .stored import StoredRuns

    return StoredRuns(settings)


def _has_run_id(arguments: Arguments) -> bool:
    return arguments.get("run_id") is not None and is_given(arguments["run_id"])
