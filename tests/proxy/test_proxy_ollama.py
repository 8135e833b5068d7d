"""A real server's answer, through `rillet serve`, to the official SDK."""

import os

import anthropic
import pytest
from proxy_harness import KEY, command
from support.relay import Relay

URL, MODEL = os.environ.get("RILLET_OLLAMA_URL"), os.environ.get("RILLET_OLLAMA_MODEL")
PROMPT = [{"role": "user", "content": "Tell a long story about a river."}]


@pytest.mark.slow
@pytest.mark.skipif(not (URL and MODEL), reason="no Ollama server: run this under .ci/with-ollama")
def test_the_sdk_gets_the_words_that_the_server_sent(tmp_path):
    with (
        Relay(URL) as witness,
        command(witness.url, tmp_path) as proxy,
        anthropic.Anthropic(base_url=proxy.url, api_key=KEY) as sdk,
        sdk.messages.stream(model=MODEL, max_tokens=32, messages=PROMPT) as stream,
    ):
        shown = "".join(stream.text_stream)
        message = stream.get_final_message()
    assert shown and shown == message.content[0].text
    assert [shown] == [exchange.text for exchange in witness.exchanges]
    assert message.stop_reason in ("end_turn", "max_tokens")
    assert message.usage.input_tokens > 0 and message.usage.output_tokens > 0
