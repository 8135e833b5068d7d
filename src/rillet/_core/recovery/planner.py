"""Choosing the next request after a failure: a continuation, or the first request again."""

from collections import Counter

import msgspec

from ..._json import Json, as_object
from ..._types.builder import BlockBuilder
from ..._types.errors import APIStatusError, ContextOverflowError
from ..failures import Failure
from ..retry import GiveUp
from ..spec import CallSpec
from .continuation import Continuation, calls_in, can_only_restart, continuation

# The statuses with which a server turns down a request to go on.
_REFUSALS = (400, 413, 422)
_MOST_DOUBTS = 2
_CHARACTERS_PER_TOKEN = 4
# Room for the anchor and a little more.
_LEAST_MAX_TOKENS = 64
_READ_ONLY_TOOLS = ("web_search", "web_fetch", "tool_search", "advisor")


class RecoveryPlanner:
    def __init__(self, spec: CallSpec) -> None:
        self.continuation: Continuation | None = None
        """What the next request asks for; `None` for the whole answer."""
        self._spec = spec
        # Nobody has seen part of an answer that is not streamed, so it can always start again.
        self._mode = spec.recovery if spec.streamed else "restart"
        self._doubts = 0
        self._calls_begun: Counter[str] = Counter()
        self._kept_tokens = 0
        self._container_id: str | None = None
        self._is_follow_up = False

    def next_spec(self, spec: CallSpec) -> CallSpec:
        if (plan := self.continuation) is None:
            return (
                msgspec.structs.replace(spec, follow_up="restart") if self._is_follow_up else spec
            )
        body = spec.body.changed(self._changed_fields(spec.body.fields), add_turns=plan.turns)
        return msgspec.structs.replace(spec, body=body, follow_up=plan.strategy)

    def _changed_fields(self, request: Json) -> Json:
        changed: Json = {}
        if isinstance(most := request.get("max_tokens"), int):
            budget = as_object(request.get("thinking")).get("budget_tokens")
            least = _LEAST_MAX_TOKENS + (budget if isinstance(budget, int) else 0)
            changed["max_tokens"] = min(most, max(most - self._kept_tokens, least))
        if self._container_id and not isinstance(given := request.get("container"), str):
            with_id = as_object(given) | {"id": self._container_id}
            changed["container"] = with_id if given else self._container_id
        return changed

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

    def plan(self, blocks: list[BlockBuilder], unseen: list[Json], begun: bool) -> GiveUp | None:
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
        self._kept_tokens = sum(len(block.text) for block in blocks[:keep]) // _CHARACTERS_PER_TOKEN
        lost = [*(block.fields for block in blocks[keep:]), *unseen]
        if any(map(self._may_have_effects, lost)) and not self._spec.retry.rerun_server_tools:
            return GiveUp(
                "It was not retried, since a server-side tool that may have changed something "
                "would run again.",
                "allow_server_tool_rerun",
            )
        return None

    def _choose(self, blocks: list[BlockBuilder]) -> Continuation | None:
        request = self._spec.body.fields
        if self._mode in ("restart", "off") or self._doubts >= _MOST_DOUBTS or not blocks:
            return None
        if can_only_restart(request):
            return None
        thinks = as_object(request.get("thinking")).get("type", "disabled") != "disabled"
        return continuation(blocks, self._calls_begun, self._mode == "prefill" and not thinks)

    def _may_have_effects(self, block: Json) -> bool:
        """Whether `block` shows a server-side call that is not known to be read-only."""
        kind: str = block["type"]
        if not kind.endswith(("_tool_use", "_tool_result")):
            return False
        name = str(block.get("name")) if kind == "server_tool_use" else kind
        if name.startswith("code_execution"):
            return not _code_only_filters_searches(self._spec.body.fields)
        return not name.startswith(_READ_ONLY_TOOLS)


def _code_only_filters_searches(request: Json) -> bool:
    tools = request.get("tools")
    kinds = [str(as_object(tool).get("type")) for tool in tools] if isinstance(tools, list) else []
    searches = any(kind.startswith(("web_search", "web_fetch")) for kind in kinds)
    return searches and not any(kind.startswith("code_execution") for kind in kinds)


def has_content(block: BlockBuilder) -> bool:
    return bool(block.text) or block.type not in ("text", "thinking")
