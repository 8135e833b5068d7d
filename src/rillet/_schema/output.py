"""Structured output: a type as the request's output format, and the answer as a value of it."""

from collections.abc import Mapping
from itertools import dropwhile, takewhile
from typing import Any

from .._core.steps import Flow
from .._json import Json
from .._types.blocks import TextBlock
from .._types.errors import OutputError, Remedy, UsageError
from .._types.message import CUT_SHORT, DISCARDED, SERVER_GOES_ON, Message, set_parsed_output
from .convert import decode, for_msgspec, json_schema, making_schema_of
from .rewrite import standard_schema, strict_schema
from .validation import read_json

_MAX_CAUSE = 1000


class OutputFormat:
    def __init__(self, kind: Any) -> None:
        """Raises `UsageError` for a type that the API cannot be asked for."""
        if isinstance(kind, Mapping | str):
            raise UsageError(
                "output_format= takes a type, such as a dataclass. A schema goes in "
                'output_config={"format": {"type": "json_schema", "schema": ...}}.'
            )
        self._name = kind.__name__ if isinstance(kind, type) else repr(kind)
        with making_schema_of(f"The output format {self._name}"):
            self._kind = for_msgspec(kind)
            self._strict = strict_schema(standard_schema(json_schema(self._kind)))

    def request(self, arguments: Mapping[str, Any]) -> Json:
        """`arguments`, with the schema in place of `output_format`."""
        fields = {name: value for name, value in arguments.items() if name != "output_format"}
        extra = fields["extra_body"] = dict(fields.get("extra_body") or {})
        config = dict(extra.pop("output_config", None) or fields.get("output_config") or {})
        if config.get("format"):
            raise UsageError("Give output_format= or a format in output_config=, not both.")
        config["format"] = {"type": "json_schema", "schema": self._strict}
        return fields | {"output_config": config}

    def parsing(self, flow: Flow[Message]) -> Flow[Message]:
        message = yield from flow
        self.parse(message)
        return message

    def parse(self, message: Message) -> None:
        """Sets `parsed_output`, unless the answer is still to come. Raises `OutputError`."""
        reason = message.stop_reason
        if reason in DISCARDED:
            raise _error(message, f"The model gave no usable answer: its stop reason is {reason}.")
        if reason in CUT_SHORT:
            cause = f"The answer was cut short: its stop reason is {reason}."
            raise _error(message, cause, "raise_max_tokens" if reason == "max_tokens" else None)
        if reason in SERVER_GOES_ON or message.tool_calls:
            return
        try:
            schema = standard_schema(json_schema(self._kind, for_reading=True))
            data = read_json(_last_text(message), schema, is_typed=True, corrects_case=True)
            set_parsed_output(message, decode(data, self._kind))
        except Exception as error:  # a model's own validator may raise anything
            cause = f"The answer is not a valid {self._name}: {str(error)[:_MAX_CAUSE]}"
            raise _error(message, cause) from error


def _last_text(message: Message) -> str:
    """The last run of text blocks. Text before a server tool's call is not the answer."""
    backward = dropwhile(lambda block: block.type != "text", reversed(message.content))
    run = list(takewhile(lambda block: block.type == "text", backward))
    return "".join(block.text for block in reversed(run) if isinstance(block, TextBlock))


def _error(message: Message, cause: str, remedy: Remedy | None = None) -> OutputError:
    error = OutputError(cause, remedy=remedy)
    error.partial = message
    return error
