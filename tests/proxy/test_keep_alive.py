"""What a relayed call sends while its server is silent, and for how long, on a fake clock."""

import json
import math

import pytest
from proxy_harness import events_in
from support import wire
from support.fake_time import Answer, FakeTime

import rillet
from rillet._client.settings import Policy
from rillet._core.log import Log
from rillet._core.steps import Clock
from rillet._proxy.relay import LostThreads, Relay, StreamBody
from rillet._wire.normalize import Normalizer
from rillet._wire.sse import SSEDecoder


class Timeline:
    def __init__(self, hold="auto"):
        self.now = 0.0
        self._log, self._normalizer = Log(), Normalizer("m")
        policy = Policy({"hold": hold})
        policy.clock = policy.clock._replace(now=lambda: self.now)
        self._body = StreamBody(self._log, policy, takes_fallback_block=False, lost_threads=None)

    def arrive(self, *events):
        self._normalizer.feed(SSEDecoder().feed(wire.sse(*events)))
        self._log.extend(self._normalizer.events)
        self._normalizer.events.clear()
        return events_in(self._body.next() or b"")

    def wait(self):
        self.now = self._body.keep_alive_due
        return self.now, [event["type"] for event in events_in(self._body.keep_alive())]


def test_a_ping_follows_each_silence_of_10_seconds():
    timeline = Timeline()
    assert [timeline.wait(), timeline.wait()] == [(10, ["ping"]), (20, ["ping"])]
    timeline.now = 26
    assert timeline.arrive(wire.START, wire.start(0), wire.text(0, "Hello"))
    assert timeline.wait() == (36, ["ping"])


def test_what_is_held_goes_out_after_240_seconds_without_an_event():
    timeline = Timeline()
    timeline.arrive(wire.START, wire.start(0), wire.text(0, "Hello"))
    timeline.now = 5
    timeline.arrive(wire.text(0, " again"))
    assert not timeline.arrive(wire.stop(0), wire.call(1), wire.fragment(1, '{"a": 1'))
    assert [timeline.wait() for _ in range(23)] == [(at, ["ping"]) for at in range(15, 245, 10)]
    let_go = ["content_block_stop", "content_block_start", "content_block_delta"]
    assert timeline.wait() == (245, let_go)
    assert timeline.arrive(wire.fragment(1, "0"))


def test_hold_all_holds_for_as_long_as_it_takes():
    timeline = Timeline("all")
    assert not timeline.arrive(wire.START, wire.start(0), wire.text(0, "Hello"))
    assert [timeline.wait() for _ in range(360)] == [(at, ["ping"]) for at in range(10, 3610, 10)]


@pytest.mark.parametrize(
    ("streamed", "given", "seconds"),
    [(True, {}, 300), (False, {}, 600), (False, {"read": 300}, 300)],
)
def test_a_call_that_is_not_streamed_may_be_silent_for_as_long_as_the_sdk_waits(
    streamed, given, seconds
):
    shell, policy = FakeTime(Answer([math.inf])), Policy({"max_retries": 0})
    policy.clock = Clock(lambda: shell.now, lambda: shell.now, lambda: 0)
    body = json.dumps(wire.ASK | {"stream": streamed}).encode()
    url = "http://localhost:1/v1/messages"
    relay = Relay(policy, LostThreads(), url, [], body, rillet.Timeouts(**given))
    assert isinstance(shell.error(state=relay.state), rillet.APITimeoutError)
    assert shell.now == seconds
