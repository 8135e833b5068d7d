import asyncio
import subprocess
import sys

import anthropic
import httpx2
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.platforms import PlatformServer, platform
from support.shells import eventually, quick_retry
from support.wire import ASK, STORY

import rillet
from rillet.testing import Cut, Reply, Status, ToolCall


@pytest.fixture
def spans(monkeypatch):
    """Gives the finished spans. The provider is patched in, as it can be set only once."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


def own_span(name):
    return trace.get_tracer("test").start_as_current_span(name)


def test_the_calls_span_is_current_only_while_its_request_is_sent(server, spans):
    def note(_):
        current.append(trace.get_current_span().name)

    async def note_async(request):
        note(request)

    async def main():
        async with httpx2.AsyncClient(event_hooks={"request": [note_async]}) as http:
            await server.async_client(http_client=http).messages.create(**ASK)

    current = []
    server.add(Status(529), Reply("Hi"), Reply("Hi"))
    with own_span("job"), httpx2.Client(event_hooks={"request": [note]}) as http:
        for _ in server.client(http_client=http).messages.stream(**ASK).events():
            assert trace.get_current_span().name == "job"
        asyncio.run(main())
    assert current == ["chat m"] * 3


def test_a_call_is_one_span_by_the_conventions(server, connect, spans):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 100, "output_tokens": 9}
    server.add(Reply("Hi", usage=usage))
    message = connect().messages.create(**ASK, output_config={"effort": "low"})
    (span,) = spans()
    assert (span.name, span.kind, span.status.is_ok) == ("chat m", trace.SpanKind.CLIENT, True)
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": "m",
        "gen_ai.request.max_tokens": 100,
        "gen_ai.request.stream": False,
        "gen_ai.request.reasoning.level": "low",
        "gen_ai.response.id": message.id,
        "gen_ai.response.model": "m",
        "gen_ai.response.finish_reasons": ("end_turn",),
        "gen_ai.usage.input_tokens": 105,
        "gen_ai.usage.cache_read.input_tokens": 100,
        "gen_ai.usage.output_tokens": 9,
        "server.address": "127.0.0.1",
        "server.port": int(server.url.rpartition(":")[2]),
        "anthropic.request.id": message.request_id,
        "rillet.attempts": 1,
    }


def test_retries_and_rewinds_are_events(server, connect, spans):
    server.add(Status(529), Cut(after="hills"), Reply(STORY))
    message = connect(recovery="restart").messages.stream(**ASK).get_final_message()
    (span,) = spans()
    assert [(event.name, event.attributes.get("outcome")) for event in span.events] == [
        ("rillet.retry", message.attempts[0].outcome),
        ("rillet.retry", message.attempts[1].outcome),
        ("rillet.rewind", None),
    ]
    assert span.attributes["gen_ai.usage.output_tokens"] == message.total_usage.output_tokens
    assert span.attributes["rillet.usage.incomplete"]
    assert span.attributes["gen_ai.response.time_to_first_chunk"] > 0


def test_a_run_has_spans_for_its_calls_and_tools_with_no_content_and_no_key(server, connect, spans):
    def read(path: str):
        with own_span("disk"):
            return "PRIVATE result"

    async def fail():
        raise OSError("PRIVATE failure")

    calls = ToolCall("read", {"path": "PRIVATE"}), ToolCall("fail"), ToolCall("PRIVATE")
    server.add(Status(500, "PRIVATE"), Reply("PRIVATE", *calls), Status(400, "PRIVATE"))
    client = connect(api_key="PRIVATE-key", default_query={"key": "PRIVATE"})
    with pytest.raises(rillet.BadRequestError):
        client.messages.run_tools(**ASK, system="PRIVATE", tools=[read, fail]).until_done()
    names = {span.context.span_id: span.name for span in spans()}
    tree = [
        (span.name, span.parent and names[span.parent.span_id], span.attributes.get("error.type"))
        for span in spans()
    ]
    assert sorted(tree, key=str) == [
        ("chat m", "invoke_agent", "BadRequestError"),
        ("chat m", "invoke_agent", None),
        ("disk", "execute_tool read", None),
        ("execute_tool fail", "invoke_agent", "OSError"),
        ("execute_tool read", "invoke_agent", None),
        ("invoke_agent", None, "BadRequestError"),
    ]
    assert all(span.status.is_ok == ("error.type" not in span.attributes) for span in spans())
    assert sum("gen_ai.usage.output_tokens" in span.attributes for span in spans()) == 1
    assert "PRIVATE" not in "".join(span.to_json() for span in spans())


def test_the_parent_is_the_span_at_the_call_even_if_another_thread_reads(server, spans):
    server.add(Reply(STORY))
    with own_span("request") as parent:
        stream = server.client().messages.stream(**ASK)
    stream.pause()
    with stream:
        eventually(lambda: len(spans()) == 2)
    assert spans()[1].parent.span_id == parent.get_span_context().span_id


def test_a_closed_stream_ends_its_span(server, connect, spans):
    server.add(Reply(STORY, delay=0.05))
    with connect().messages.run_tools(**ASK) as run:
        next(iter(run.text_stream))
    assert [span.name for span in spans()] == ["chat m", "invoke_agent"]
    assert all(span.attributes["rillet.cancelled"] and span.status.is_ok for span in spans())


def test_it_can_be_turned_off(server, spans):
    server.add(Reply("Hi"))
    server.client(open_telemetry=False).messages.run_tools(**ASK).until_done()
    assert spans() == ()


def test_a_program_without_tracing_never_loads_it(server):
    server.add(Reply("Hi"))
    program = f"""
import sys, rillet
rillet.Client(base_url="{server.url}", api_key="dummy").messages.run_tools(**{ASK}).until_done()
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "rillet._tools.loop" in loaded
    assert "opentelemetry" not in loaded


def through_the_sdk(server):
    http = httpx2.Client(transport=rillet.Transport(retry=quick_retry()))
    sdk = anthropic.Anthropic(base_url=server.url, api_key="dummy", http_client=http)
    with sdk, sdk.messages.stream(**ASK) as stream:
        return stream.get_final_message()


def through_the_async_sdk(server):
    async def main():
        http = httpx2.AsyncClient(transport=rillet.AsyncTransport(retry=quick_retry()))
        sdk = anthropic.AsyncAnthropic(base_url=server.url, api_key="dummy", http_client=http)
        async with sdk, sdk.messages.stream(**ASK) as stream:
            return await stream.get_final_message()

    return asyncio.run(main())


@pytest.mark.parametrize("ask", [through_the_sdk, through_the_async_sdk])
def test_under_the_transport_tokens_are_counted_once(server, spans, ask):
    server.add(Cut(after="hills"), Reply(STORY))
    message = ask(server)
    (ours,) = [span for span in spans() if span.instrumentation_scope.name == "rillet"]
    (counting,) = [span for span in spans() if "gen_ai.usage.output_tokens" in span.attributes]
    assert counting.attributes["gen_ai.usage.output_tokens"] == message.usage.output_tokens
    assert ours.parent.span_id == counting.context.span_id
    assert not [name for name in ours.attributes if name.startswith("gen_ai.usage.")]
    assert [event.name for event in ours.events] == ["rillet.retry"]
    assert ours.events[0].attributes["input_tokens"] > 0


@pytest.mark.parametrize(
    ("name", "provider"),
    [("Bedrock", "aws.bedrock"), ("Vertex", "gcp.vertex_ai"), ("Foundry", "anthropic")],
)
def test_a_span_names_the_platform_that_answered(server, spans, name, provider):
    server.add(Status(529), Status(529))
    with PlatformServer(Reply("One"), Reply("Two")) as cloud:
        cloud.client(platform=platform(name)).messages.create(**ASK)
        route = rillet.Route(platform=platform(name), base_url=cloud.url)
        server.client(failover=[route]).messages.create(**ASK)
    assert [span.attributes["gen_ai.provider.name"] for span in spans()] == [provider] * 2
