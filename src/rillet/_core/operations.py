"""The API's operations, each as a flow."""

from collections.abc import Sequence

import msgspec

from .._json import Json, as_object
from .._types.errors import APIResponseValidationError
from .._types.http import Headers
from .._types.message import Attempt, Message, ModelInfo, ModelList, TokenCount, Usage
from .._wire.body import Document
from .call import call
from .context import CallContext
from .deadlines import Stage
from .failures import Failure
from .recovery.answer import Answer
from .recovery.planner import RecoveryPlanner
from .retry import RecoveryOutlook
from .spec import CallSpec
from .steps import Flow, WaitForReader


def create_message(
    spec: CallSpec, context: CallContext, planner: RecoveryPlanner | None = None
) -> Flow[Message]:
    answer = Answer(spec, context.queue, planner or RecoveryPlanner(spec))
    message = yield from call(spec, context, answer)
    # A reader that leaves before this point has not had the whole answer.
    yield WaitForReader()
    context.queue.append(answer.stop_event(message))
    return message


def count_tokens(spec: CallSpec, context: CallContext) -> Flow[TokenCount]:
    return TokenCount((yield from call(spec, context, _DocumentHandler("input_tokens", int))))


def list_models(spec: CallSpec, context: CallContext) -> Flow[ModelList]:
    backward = bool(spec.query.get("before_id"))
    cursor, edge = ("before_id", "first_id") if backward else ("after_id", "last_id")
    models, visited = ModelList(), set[str]()
    while True:
        page = yield from call(spec, context, _DocumentHandler("data", list))
        found = [ModelInfo(as_object(model)) for model in page["data"]]
        models += found
        if not (page.get("has_more") and found):
            return models
        position = str(page.get(edge) or found[0 if backward else -1].id)
        if position in visited:
            raise APIResponseValidationError(
                f"{context.target.base_url} sends the same page of models again and again, "
                f"as if it had not been given {cursor}.",
                remedy="check_gateway",
            )
        visited.add(position)
        spec = msgspec.structs.replace(spec, query={**spec.query, cursor: position})


class _DocumentHandler:
    """For a call whose answer is one JSON object, which must have `field`, of type `kind`."""

    can_end = False
    _value: Json

    def __init__(self, field: str, kind: type) -> None:
        self._field, self._kind = field, kind

    def next_spec(self, spec: CallSpec) -> CallSpec:
        return spec

    def begin_response(self) -> Stage:
        self._document = Document()
        return Stage.DOCUMENT

    def feed(self, chunk: bytes) -> Stage:
        self._document.feed(chunk)
        return Stage.DOCUMENT

    def end(self, cleanly: bool) -> None:
        self._value = self._document.finish(self._field, self._kind)

    def reported(self) -> tuple[Usage, None]:
        return Usage({}), None

    def recovery_for(self, failure: Failure) -> RecoveryOutlook:
        return RecoveryOutlook()

    def result(self, attempts: Sequence[Attempt], headers: Headers) -> Json:
        return self._value
