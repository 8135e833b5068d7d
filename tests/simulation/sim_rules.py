"""What the API refuses in a turn that is sent back. Written apart from the library's own idea."""


def turn_objection(content):
    if not content:
        return "the turn is empty"
    if all(block["type"] == "text" and block["text"].isspace() for block in content):
        return "the turn is only white space"
    if "thinking" in content[-1]["type"]:
        return "the turn ends in thinking"
    for block in content:
        if block["type"] == "text" and not block["text"]:
            return "a text block is empty"
        if block["type"].endswith("tool_use") and not isinstance(block["input"], dict):
            return "a call's input is not an object"
        if "thinking" in block["type"]:
            signature = block.get("signature") or block.get("data") or ""
            if not signature.startswith("first-"):
                return "thinking is unsigned, or bound to a different conversation"
    ids = [block["id"] for block in content if block["type"] == "tool_use"]
    if not all(ids) or len(set(ids)) < len(ids):
        return "a call's id is empty, or repeats"
    calls = [block["id"] for block in content if block["type"] == "server_tool_use"]
    if calls != [block["tool_use_id"] for block in content if "tool_use_id" in block]:
        return "server calls and their results do not pair up"
    return None


def continuation_objection(first, request, thoughts):
    """`first` is the caller's own request; `thoughts` are the thinking blocks ever sent."""
    count = len(first["messages"])
    unchanged = {"messages": request["messages"][:count], "max_tokens": first["max_tokens"]}
    if request | unchanged != {name: first[name] for name in first if name != "thread"}:
        return "the caller's request was changed"
    budget = request.get("thinking", {}).get("budget_tokens", 0)
    if not budget < request["max_tokens"] <= first["max_tokens"]:
        return "max_tokens is more than the caller gave, or leaves no room"
    added = request["messages"][count:]
    roles = [turn["role"] for turn in request["messages"][count - 1 :]]
    if roles not in (["user", "assistant"], ["user", "assistant", "user"]):
        return f"the turns end in {roles}"
    if "output_config" in request or "tool_choice" in request:
        return "the reply is bound to a format or a tool, so it cannot go on from a cut"
    if "thread" in request:
        return "the follow-up would become part of the caller's thread"
    said = added[0]["content"]
    if any(block["type"] == "tool_use" for block in said):
        return "a tool_use has no tool_result after it"
    if any("thinking" in block["type"] and block not in thoughts for block in said):
        return "a thinking block was changed"
    if len(added) == 1:
        if "thinking" in request:
            return "prefill does not go with thinking"
        if said and said[-1].get("text", "")[-1:].isspace():
            return "a prefill ends in white space"
    return turn_objection(said)
