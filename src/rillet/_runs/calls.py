"""From a client's keywords to a state that either shell can run, with a journal or without.

The imports are late, so that a program with no journal and no tools loads the code of neither.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from .._client import calls
from .._client.settings import Settings
from .._core.log import Log
from .._core.steps import Flow
from .._options import is_given
from .._stream.state import StreamState
from .._types.errors import UsageError
from .._types.message import Message

if TYPE_CHECKING:
    from .._journal.store import Status
    from .._journal.worker import Worker
    from .._tools.loop import ToolLoop
    from .stored import RunSummary, StoredRun

T = TypeVar("T")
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
    if is_given(most := arguments.pop("max_answer_tokens", None)):
        options["max_answer_tokens"] = most
    if not _has_run_id(arguments):
        return ToolLoop(settings, arguments, RunOptions(**options))
    from .loop import JournaledLoop

    return JournaledLoop(_worker(settings), settings, arguments, RunOptions(**options))


def resume(settings: Settings, run_id: str, arguments: Arguments, can_overlap: bool) -> "ToolLoop":
    from .._tools.loop import CALLERS_OPTIONS, RunOptions
    from .loop import JournaledLoop

    given = {name: value for name, value in arguments.items() if is_given(value)}
    left_out = frozenset({"tools", *CALLERS_OPTIONS} - given.keys())
    names = ("approve", *CALLERS_OPTIONS)
    options = RunOptions(**{n: given.pop(n) for n in names if n in given}, can_overlap=can_overlap)
    return JournaledLoop(_worker(settings), settings, given | {"run_id": run_id}, options, left_out)


def events(settings: Settings, run_id: str, after: int) -> StreamState[Message]:
    from .stored import RunReader

    if not (type(after) is int and after >= 0):
        raise UsageError(f"after must be an event's number or 0, not {after!r}.")
    reader = RunReader(_worker(settings), run_id, after)
    return StreamState(reader.log, reader.follow(), settings.hold)


def get(settings: Settings, run_id: str) -> "StreamState[StoredRun | None]":
    from .stored import RunReader

    return _state(RunReader(_worker(settings), run_id, after=math.inf).get())


def list_runs(
    settings: Settings, prefix: str, status: "Status | None"
) -> "StreamState[list[RunSummary]]":
    from . import stored

    return _state(stored.list_runs(_worker(settings), prefix, status))


def approve(
    settings: Settings, run_id: str, call_id: str, verdict: bool | str
) -> StreamState[None]:
    from . import stored

    return _state(stored.approve(_worker(settings), run_id, call_id, verdict))


def cancel(settings: Settings, run_id: str) -> StreamState[bool]:
    from . import stored

    return _state(stored.cancel(_worker(settings), run_id))


def delete(settings: Settings, run_id: str) -> StreamState[bool]:
    from . import stored

    return _state(stored.delete(_worker(settings), run_id))


def _state(flow: Flow[T]) -> StreamState[T]:
    return StreamState(Log(), flow)


def _has_run_id(arguments: Arguments) -> bool:
    return arguments.get("run_id") is not None and is_given(arguments["run_id"])


def _worker(settings: Settings) -> "Worker":
    if settings.journal is None:
        raise UsageError(
            'A run with an id needs a journal, as in Client(journal=rillet.Journal("runs.db")).'
        )
    return settings.journal._worker
