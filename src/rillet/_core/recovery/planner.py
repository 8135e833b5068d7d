"""Choosing the next request after a failure: a continuation, or the first request again."""

from collections import Counter

from ..._json import Json, as_object
from ..._types.builder import BlockBuilder
from ..._types.errors import APIStatusError, ContextOverflowError
from ..failures import Failure
from ..retry import GiveUp
from ..spec import CallSpec, RequestBody, blocks_in
from .continuation import Continuation, calls_in, can_only_restart, continuation, continued

# The statuses with which a server turns down a request to go on.
_REFUSALS = (400, 413, 422)
_MOST_DOUBTS = 2
_SEARCHES = ("web_search", "web_fetch")
_READ_ONLY_TOOLS = (*_SEARCHES, "tool_search", "advisor")


class RecoveryPlanner:
    def __init__(self, spec: CallSpec) -> None:
        self.continuation: Continuation | None = None
        """What the next request asks for; `None` for the whole answer."""
        self._spec = spec
        # Nobody has seen part of an answer that is not streamed, so it can always start again.
        self._mode = spec.recovery if spec.streamed else "restart"
        self._doubts = 0
        self._calls_begun: Counter[str] = Counter()
        self._kept_length = 0
        self._container_id: str | None = None
        self._is_follow_up = False

    def next_spec(self, spec: CallSpec) -> CallSpec:
        if (plan := self.continuation) is None:
            return spec.with_body(spec.body, follow_up="restart") if self._is_follow_up else spec
        body = continued(spec.body, plan, self._kept_length)
        if self._container_id and not isinstance(given := body.get("container"), str):
            with_id = as_object(given) | {"id": self._container_id}
            body = body.changed({"container": with_id if given else self._container_id})
        return spec.with_body(body, follow_up=plan.strategy)

    def note_response(self, joined: bool, container: object) -> None:
        """A response has ended. `joined` is whether the reader was given any of it."""
        if joined and self.continuation is None:  # it has replaced all that came before
            self._calls_begun, self._doubts, self._container_id = Counter(), 0, None
        elif joined and self.continuation and self.continuation.strategy != "calls":
            self._doubts = 0
        self._container_id = as_object(container).get("id") or self._container_id

    def follow_up_failed(self, failure: Failure) -> bool:
        """Whether it was the way of going on that failed. One that keeps failing is given up."""
        error = failure.error
        bad_request = isinstance(error, APIStatusError) and error.response.status_code in _REFUSALS
        refused = failure.kind == "final" and (bad_request or type(error) is ContextOverflowError)
        if not (self.continuation and (refused or failure.kind == "ambiguous_reply")):
            return False
        if refused and self.continuation.strategy == "prefill":
            self._mode = "continue"
        else:
            self._doubts += _MOST_DOUBTS if refused else 1
        return True

    def plan(
        self, blocks: list[BlockBuilder], unseen: list[Json], begun: bool, failure: Failure
    ) -> GiveUp | None:
        """Set `continuation`, or say why no further request may be sent.

        `blocks` is the answer so far, and `unseen` the blocks of a reply that was turned down.
        `begun` is whether any response has begun.
        """
        if self._mode == "off" and any(map(has_content, blocks)):
            return GiveUp('It was not retried, since recovery is "off".')
        self._is_follow_up = begun
        # The calls of a follow-up replace those before them, which are due all the same.
        self._calls_begun |= calls_in(blocks)
        self.continuation = self._choose(blocks)
        keep = self.continuation.keep if self.continuation else 0
        self._kept_length = sum(len(block.text) for block in blocks[:keep])
        kept = [block.fields for block in blocks[:keep]]
        lost = [*(block.fields for block in blocks[keep:]), *unseen]
        if not self._spec.retry.rerun_server_tools and self._may_repeat_effect(kept, lost, failure):
            return GiveUp(
                "It was not retried, since a server-side tool that may have changed something "
                "would run again.",
                "allow_server_tool_rerun",
            )
        return None

    def _choose(self, blocks: list[BlockBuilder]) -> Continuation | None:
        request = self._spec.body
        if self._mode in ("restart", "off") or self._doubts >= _MOST_DOUBTS or not blocks:
            return None
        if can_only_restart(request):
            return None
        thinks = request.get_object("thinking").get("type", "disabled") != "disabled"
        return continuation(blocks, self._calls_begun, self._mode == "prefill" and not thinks)

    def _may_repeat_effect(self, kept: list[Json], lost: list[Json], failure: Failure) -> bool:
        """Whether the next request may make the server run a tool with effects once more."""
        request = self._spec.body
        if failure.may_have_run:
            if not self._spec.streamed and _declares_effects(request):
                return True  # nothing shows what it ran
            lost = [*lost, *_unanswered_server_calls(request, kept)]
        return any(_may_have_effects(block, request) for block in lost)


def may_cause_effects(request: RequestBody) -> bool:
    """Whether the server may run a tool with effects for `request`."""
    pending = _unanswered_server_calls(request, [])
    return _declares_effects(request) or any(_may_have_effects(call, request) for call in pending)


def _may_have_effects(block: Json, request: RequestBody) -> bool:
    """Whether `block` shows a server-side call that is not known to be read-only."""
    kind = str(block.get("type"))
    if not kind.endswith(("_tool_use", "_tool_result")):
        return False
    name = str(block.get("name")) if kind == "server_tool_use" else kind
    if name.startswith("code_execution"):  # unless the search tools use it to filter their results
        return _has_tool(request, "code_execution") or not _has_tool(request, *_SEARCHES)
    return not name.startswith(_READ_ONLY_TOOLS)


def _declares_effects(request: RequestBody) -> bool:
    is_on_thread = request.get_object("thread").get("type") == "continue"  # which hides its tools
    return bool(request.get("mcp_servers") or (is_on_thread and request.get("container"))) or (
        _has_tool(request, "code_execution", "mcp_")
    )


def _has_tool(request: RequestBody, *kinds: str) -> bool:
    tools = request.get("tools")
    declared = (as_object(tool).get("type") for tool in tools) if isinstance(tools, list) else ()
    return any(str(kind).startswith(kinds) for kind in declared)


def _unanswered_server_calls(request: RequestBody, kept: list[Json]) -> list[Json]:
    """Those of the turn in progress. The server runs them as the request begins."""
    blocks = list(kept)
    for turn in request.turns_from_last():
        in_turn = blocks_in(turn)
        if turn.get("role") == "user" and any(b.get("type") != "tool_result" for b in in_turn):
            break
        blocks += in_turn
    answered = {str(block.get("tool_use_id")) for block in blocks}
    calls = (block for block in blocks if str(block.get("type")).endswith("_tool_use"))
    return [call for call in calls if str(call.get("id")) not in answered]


def has_content(block: BlockBuilder) -> bool:
    return bool(block.text) or block.type not in ("text", "thinking")
