"""For type checkers; it is never run. Each ignored line is a slip that they must catch."""
# pyright: reportUnnecessaryTypeIgnoreComment=error, reportUnusedExpression=false
# ruff: noqa: B018

from dataclasses import dataclass
from typing import Any, assert_type

import rillet


@dataclass
class Trip:
    city: str


def fields(message: rillet.Message) -> None:
    message.txet  # type: ignore[attr-defined]
    message.usage.input_tokns  # type: ignore[attr-defined]
    assert_type(message.total_usage.incomplete, bool)
    assert_type(message.attempts[0].duration, float | None)
    assert_type(message["a_new_field"], Any)
    message.to_dict(mode="json", exclude_none=True)
    for block in message.content:
        block.text  # type: ignore[union-attr]
        if block.type == "text":
            assert_type(block, rillet.TextBlock)
            block.txet  # type: ignore[attr-defined]
        elif block.type == "tool_use":
            assert_type(block.input, dict[str, Any] | None)
            block.caller
        elif block.type == "web_search_tool_result":
            assert_type(block.tool_use_id, str)
        elif block.type == "fallback":
            block.to


def events(stream: rillet.Stream) -> None:
    for event in stream:
        if event.type == "text":
            assert_type(event, rillet.TextEvent)
        elif event.type == "retry":
            assert_type(event, rillet.RetryEvent)
            event.dealy  # type: ignore[attr-defined]
        elif event.type == "content_block_delta":
            assert_type(event.replayed, bool | None)
            if event.delta.type == "text_delta":
                assert_type(event.delta.text, str)
            elif event.delta.type == "signature_delta":
                assert_type(event.delta.signature, str)


def calls(client: rillet.Client, request: dict[str, Any]) -> None:
    messages = client.messages
    message = messages.create(model="m", max_tokens=1, messages=[], context_management={})
    assert_type(message, rillet.Message)
    messages.create(model="m", max_tokens="1", messages=[])  # type: ignore[call-overload]
    assert_type(messages.parse(**request, output_format=Trip).parsed_output, Trip)
    assert_type(messages.parse(**request, output_format=list[Trip]).parsed_output, list[Trip])
    with messages.stream(**request, output_format=Trip) as parsed:
        assert_type(parsed.get_final_message(), rillet.Message[Trip])
        parsed.get_final_message().parsed_output.ctiy  # type: ignore[attr-defined]
    with messages.stream(**request) as plain:
        events(plain)
        plain = messages.create(model="m", max_tokens=1, messages=[], stream=True)
        plain.get_final_message().txet  # type: ignore[attr-defined]
    run = messages.run_tools(model="m", max_tokens=1, messages=[])
    fields(run.get_final_message())


async def async_calls(client: rillet.AsyncClient, request: dict[str, Any]) -> None:
    assert_type((await client.messages.parse(**request, output_format=Trip)).parsed_output, Trip)
    async with client.messages.run_tools(**request, output_format=Trip) as run:
        assert_type((await run.get_final_message()).parsed_output, Trip)
