import pytest
from support.wire import ASK

from rillet.testing import Reply, ToolCall


@pytest.fixture
def result_of(server):
    """Runs one call of a tool, and gives the result that the server was sent."""
    client = server.client()

    def run(tool, value, **options):
        server.add(Reply(ToolCall(tool.name, value), delta_size=1000), Reply("Done"))
        client.messages.run_tools(**ASK, tools=[tool], **options).until_done()
        return server.requests[-1].body["messages"][-1]["content"][0]

    return run
