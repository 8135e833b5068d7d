"""The request body that a saved conversation, a request file and the options add up to."""

import os
import re

from .history import Json
from .input.files import argument_text, json_or_text
from .input.request_file import checked, read_schema
from .options import DEFAULT_BEDROCK_MODEL, DEFAULT_MAX_TOKENS, DEFAULT_MODEL, Options

# Models from 4.6 on decide for themselves how long to think. Earlier ones need a budget.
_NEEDS_THINKING_BUDGET = re.compile(r"(?:haiku|sonnet|opus)-4-5")
_LEAST_THINKING_BUDGET = 1024


def request_body(options: Options, saved: Json, request: Json) -> Json:
    """Each of these beats the one before: the defaults, `saved`, `request`, -o, other options."""
    body = _merged(saved, request) if request else saved
    for field, text in options.option:
        value = argument_text(text, f"The value of -o {field}")
        body = _with_field(body, field, json_or_text(value), remove=not value)
    if options.system is not None:
        system = argument_text(options.system, "The system prompt")
        body = _with_field(body, "system", system, remove=not system)
    if options.schema:
        schema = {"type": "json_schema", "schema": read_schema(options.schema)}
        body = _with_field(body, "output_config.format", schema)

    default = DEFAULT_BEDROCK_MODEL if options.platform == "bedrock" else DEFAULT_MODEL
    model = os.environ.get("ANTHROPIC_MODEL", "").strip() or default
    body = {"model": model, "max_tokens": DEFAULT_MAX_TOKENS, "messages": [], **body}
    given = {"model": options.model, "max_tokens": options.max_tokens}
    body |= {field: value for field, value in given.items() if value}
    if options.thinking:
        body["thinking"] = _thinking(body)
    return checked(body, "The result of -o")


def _merged(saved: Json, request: Json) -> Json:
    """The request's messages follow the saved ones, unless the conversation began with them."""
    history, more = saved.get("messages", []), request.get("messages", [])
    messages = history if history[: len(more)] == more else history + more
    return saved | request | {"messages": messages}


def _with_field(body: Json, path: str, value: object, *, remove: bool = False) -> Json:
    """A copy of `body`. Dots in `path` lead into nested objects."""
    name, _, rest = path.partition(".")
    if rest:
        inner = body[name] if isinstance(body.get(name), dict) else {}
        value = _with_field(inner, rest, value, remove=remove)
        remove = not value
    if remove:
        return {key: other for key, other in body.items() if key != name}
    return body | {name: value}


def _thinking(body: Json) -> Json:
    if _NEEDS_THINKING_BUDGET.search(str(body["model"])) and isinstance(body["max_tokens"], int):
        budget = max(_LEAST_THINKING_BUDGET, body["max_tokens"] // 2)
        return {"type": "enabled", "budget_tokens": budget}
    return {"type": "adaptive", "display": "summarized"}
