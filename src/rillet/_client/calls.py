"""Each API call as a session that either shell can run."""

from collections.abc import Mapping
from typing import Any

from .._core.call import DocumentCall, Plan
from .._core.recovery.answer import Turn
from .._core.steps import Flow
from .._json import as_object
from .._stream.outbox import Outbox
from .._stream.state import Session
from .._types.errors import APIResponseValidationError, UsageError
from .._types.message import Message, ModelInfo, ModelList, TokenCount
from .settings import Settings

Arguments = Mapping[str, Any]


def message_plan(settings: Settings, arguments: Arguments, streamed: bool) -> Plan:
    _require(arguments, "model", "max_tokens", "messages")
    if streamed:
        return settings.plan("/v1/messages", {**arguments, "stream": None}, stream=True)
    return settings.plan("/v1/messages", arguments)


def message(settings: Settings, arguments: Arguments, streamed: bool) -> Session[Message]:
    outbox = Outbox()
    turn = Turn(message_plan(settings, arguments, streamed), outbox, streamed)
    return Session(outbox, turn.answer())


def count_tokens(settings: Settings, arguments: Arguments) -> Session[TokenCount]:
    _require(arguments, "model", "messages")
    outbox, plan = Outbox(), settings.plan("/v1/messages/count_tokens", arguments)

    def flow() -> Flow[TokenCount]:
        # Counting has a rate limit of its own, so it does not share the model's gate.
        call = DocumentCall(plan._replace(model=None), outbox, ("input_tokens", int))
        return TokenCount((yield from call.run()))

    return Session(outbox, flow())


def list_models(settings: Settings, arguments: Arguments) -> Session[ModelList]:
    outbox = Outbox()
    cursor, edge = (
        ("before_id", "first_id") if arguments.get("before_id") else ("after_id", "last_id")
    )

    def flow() -> Flow[ModelList]:
        models, visited = ModelList(), set[str]()
        position: dict[str, str] = {}
        while True:
            plan = settings.plan("/v1/models", arguments, "GET", **position)
            page = yield from DocumentCall(plan, outbox, ("data", list)).run()
            found = [ModelInfo(as_object(model)) for model in page["data"]]
            models += found
            if not (page.get("has_more") and found):
                return models
            position = {cursor: str(page.get(edge) or found[0 if edge == "first_id" else -1].id)}
            if position[cursor] in visited:
                raise APIResponseValidationError(
                    f"{plan.request.shown_url} sends the same page again and again. Check that "
                    f"the gateway passes on {cursor}."
                )
            visited.add(position[cursor])

    return Session(outbox, flow())


def _require(arguments: Arguments, *names: str) -> None:
    given = {*arguments, *(arguments.get("extra_body") or ())}
    if missing := [name for name in names if name not in given]:
        raise UsageError(f"The request lacks {' and '.join(missing)}; pass each as a keyword.")
