"""Whether a request may make the server run a tool that changes something."""

from .._json import Json, as_object
from .failures import Failure
from .spec import CallSpec, RequestBody, blocks_in

_SEARCHES = ("web_search", "web_fetch")
_READ_ONLY_TOOLS = (*_SEARCHES, "tool_search", "advisor")


def may_repeat_effect(
    spec: CallSpec, kept: list[Json], lost: list[Json], failure: Failure | None
) -> bool:
    """Whether the next request may make the server run a tool with effects once more."""
    request = spec.body
    if failure is None or failure.may_have_run:
        if failure and not spec.streamed and _declares_effects(request):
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
