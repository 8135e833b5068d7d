"""A real server's answer, through `rillet serve`, to the official SDK."""

import os

import anthropic
import pytest
from proxy_harness import KEY, command
from support.relay import Relay
from support.shells import eventually

URL, MODEL = os.environ.get("RILLET_OLLAMA_URL"), os.environ.get("RILLET_OLLAMA_MODEL")
PROMPT = [{"role": "user", "content": "Tell a long story about a river."}]
ASK = {"model": MODEL, "max_tokens": 48, "messages": PROMPT, "extra_body": {"temperature": 0}}
CUTS = (60, 75, 90, 105, 120)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (URL and MODEL), reason="no Ollama server: run this under .ci/with-ollama"
    ),
]


def ask_through_the_proxy(folder, *flags, cut_after=None):
    """The text that the SDK showed, what passed on the way to the server, and the proxy's log."""
    with (
        Relay(URL, cut_after) as witness,
        command(witness.url, folder, *flags) as proxy,
        anthropic.Anthropic(base_url=proxy.url, api_key=KEY, max_retries=0) as sdk,
        sdk.messages.stream(**ASK) as stream,
    ):
        shown = "".join(stream.text_stream)
        message = stream.get_final_message()
        eventually(lambda: "status=200" in proxy.log())
    assert shown and [shown] == [block.text for block in message.content]
    assert message.stop_reason in ("end_turn", "max_tokens")
    assert message.usage.input_tokens > 0 and message.usage.output_tokens > 0
    return shown, witness.exchanges, proxy.log()


def test_the_sdk_gets_the_words_that_the_server_sent(tmp_path):
    shown, exchanges, _ = ask_through_the_proxy(tmp_path)
    assert [shown] == [exchange.text for exchange in exchanges]


def test_a_cut_answer_is_continued_by_prefill(tmp_path):
    for at in CUTS:  # now and then the model says nothing after the cut
        shown, exchanges, log = ask_through_the_proxy(
            tmp_path, "--recovery", "prefill", cut_after=at
        )
        if len(exchanges) == 2:
            break
    cut, rest = exchanges
    prefill = {"role": "assistant", "content": [{"type": "text", "text": cut.text.rstrip()}]}
    assert rest.request["messages"] == [*PROMPT, prefill]
    assert shown.startswith(cut.text) and shown.split() == (cut.text + rest.text).split()
    assert "requests=2" in log and "failures=dropped" in log


@pytest.mark.parametrize("flags", [[], ["--hold", "all"]], ids=["by default", "hold all"])
def test_a_cut_answer_reaches_the_sdk_whole(tmp_path, flags):
    """So small a model seldom keeps to the anchor, but at temperature 0 a restart repeats it."""
    shown, (cut, *_, last), log = ask_through_the_proxy(tmp_path, *flags, cut_after=CUTS[0])
    assert "failures=dropped" in log
    if last.request == cut.request:
        assert shown == last.text
    else:
        assert shown.startswith(cut.text)
        assert last.text.endswith(cut.text[-20:] + shown.removeprefix(cut.text))
