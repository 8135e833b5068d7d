"""The conversation that an agent sends before its question."""

from functools import cache
from typing import Any

TOOL_TURNS = 200
_LINE = '    total = add(total, read("café/{turn}.txt"))  # line {line}\n'


@cache
def history_of(size: int) -> list[dict[str, Any]]:
    """About `size` bytes of JSON, in calls and their results. It ends with an assistant turn."""
    if not size:
        return []
    turns: list[dict[str, Any]] = [{"role": "user", "content": "Review this repository."}]
    for turn in range(TOOL_TURNS):
        call_id, path = f"toolu_{turn:04}", f"src/module_{turn}.py"
        said = {"type": "text", "text": f"Next I will read {path}."}
        call = {"type": "tool_use", "id": call_id, "name": "read", "input": {"path": path}}
        lines = (_LINE.format(turn=turn, line=n) for n in range(size // TOOL_TURNS // 60))
        result = {"type": "tool_result", "tool_use_id": call_id, "content": "".join(lines)}
        turns.append({"role": "assistant", "content": [said, call]})
        turns.append({"role": "user", "content": [result]})
    return [*turns, {"role": "assistant", "content": "I have read it all."}]
