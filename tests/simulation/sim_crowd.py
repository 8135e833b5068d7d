"""Many calls at once against rate-limited servers, on a fake clock.

The core runs as it does under a real shell. Only the shell and the servers are made up.
"""

import heapq
import itertools
import json
import math
import random
from datetime import UTC, datetime
from typing import NamedTuple

from support.wire import ASK, saying, sse

import rillet
from rillet._client import calls
from rillet._client.settings import Settings
from rillet._core.steps import Clock, Read, Send, Sleep, Step
from rillet._stream.state import END, Reader
from rillet._types.http import Headers, Response

EPOCH = 1_800_000_000
_ANSWER = sse(*saying("Hi"))


class Reply(NamedTuple):
    after: float
    status: int
    headers: dict


class Arrival(NamedTuple):
    at: float
    caller: int
    status: int


class Server:
    """A token bucket. With `tokens_per_byte` it counts input tokens, and otherwise requests.

    `outage` is a status with the times between which every request gets it. `refuses` may give
    a status and headers for any one request.
    """

    def __init__(
        self,
        rate=math.inf,
        burst=math.inf,
        *,
        headers=False,
        retry_after=True,
        tokens_per_byte=None,
        answers_after=0.3,
        refuses_after=0.005,
        outage=(529, 0, 0),
        lifted_at=math.inf,
        refuses=lambda caller, now: None,
    ):
        vars(self).update(locals())
        self.level, self.level_at, self.spent = burst, 0.0, 0.0
        self.arrivals = []

    def times(self, status):
        return [arrival.at for arrival in self.arrivals if arrival.status == status]

    def ideal(self):
        """The least time in which it could have answered the requests that it did."""
        return max(self.spent - self.burst, 0) / self.rate + self.answers_after

    def receive(self, body, now):
        caller = json.loads(body)["metadata"]["caller"]
        if refusal := self.refuses(caller, now):
            reply = Reply(self.refuses_after, *refusal)
        else:
            reply = self._reply(
                len(body) * self.tokens_per_byte if self.tokens_per_byte else 1, now
            )
        self.arrivals.append(Arrival(now, caller, reply.status))
        return reply

    def _reply(self, cost, now):
        status, begins, ends = self.outage
        if begins <= now < ends:
            return Reply(self.refuses_after, status, {})
        if self.rate == math.inf or now >= self.lifted_at:
            return Reply(self.answers_after, 200, {})
        self.level = min(self.level + (now - self.level_at) * self.rate, self.burst)
        self.level_at = now
        if self.level >= cost:
            self.level, self.spent = self.level - cost, self.spent + cost
            return Reply(self.answers_after, 200, self._limit_headers(now))
        wait = {"retry-after": str(math.ceil((cost - self.level) / self.rate))}
        headers = self._limit_headers(now) | (wait if self.retry_after else {})
        return Reply(self.refuses_after, 429, headers)

    def _limit_headers(self, now):
        if not self.headers:
            return {}
        name = "anthropic-ratelimit-" + ("input-tokens" if self.tokens_per_byte else "requests")
        full_at = math.ceil(EPOCH + now + (self.burst - self.level) / self.rate)
        remaining = round(self.level, -3) if self.tokens_per_byte else self.level
        return {
            f"{name}-limit": str(round(self.rate * 60)),
            f"{name}-remaining": str(int(remaining)),
            f"{name}-reset": datetime.fromtimestamp(full_at, UTC).isoformat(),
        }


class Caller:
    def __init__(self, number, state):
        self.number, self.state = number, state
        self.reader = Reader(state.views.result, is_running=bool)
        self.body = []
        self.sleep = self.outcome = self.ended_at = None
        self.is_frozen = False
        self.then = lambda: None


class Crowd:
    """`servers` maps each base URL to its server. The first is the client's own."""

    def __init__(self, servers, seed=0, **options):
        self.now, self.steps = 0.0, 0
        self.random = random.Random(seed)
        self.servers = servers if isinstance(servers, dict) else {"http://localhost": servers}
        self.callers = []
        self._agenda, self._order = [], itertools.count()
        self._options = {"api_key": "k", "base_url": next(iter(self.servers)), **options}
        self.settings = self.new_client()

    def new_client(self):
        settings = Settings(self._options)
        settings.clock = Clock(lambda: self.now, lambda: EPOCH + self.now, self.random.random)
        return settings

    def keep_calling(self, name, until, alone=False):
        """One call after another. With `alone`, each is on a client that knows of no other."""
        if self.now < until:
            self.settings = self.new_client() if alone else self.settings
            caller = self.call(self.now, metadata={"caller": name})
            caller.then = lambda: self.keep_calling(name, until, alone)

    def answers_by(self, time):
        ended = (caller for caller in self.callers if caller.ended_at <= time)
        return sum(isinstance(caller.outcome, rillet.Message) for caller in ended)

    def at(self, time, action, *arguments):
        heapq.heappush(self._agenda, (time, next(self._order), action, arguments))

    def call(self, at=0.0, size=0, **fields):
        number = len(self.callers)
        ask = ASK | {"metadata": {"caller": number}, "system": "x" * size} | fields
        self.callers.append(caller := Caller(number, calls.message(self.settings, ask, True)))
        self.at(at, self._go_on, caller)
        return caller

    def calls(self, count, at=0.0, **fields):
        return [self.call(at, **fields) for _ in range(count)]

    def close(self, caller):
        caller.sleep = None
        caller.state.close()
        caller.state.close_flow()

    def run(self):
        while self._agenda:
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        return self

    @property
    def failures(self):
        return [c.outcome for c in self.callers if isinstance(c.outcome, rillet.Error)]

    @property
    def finished_at(self):
        return max(caller.ended_at for caller in self.callers if caller.ended_at is not None)

    def _go_on(self, caller):
        try:
            while (step := caller.state.next_action(caller.reader, "test")) is not END:
                if isinstance(step, Step) and self._begin(caller, step):
                    return
            caller.outcome = caller.state.final()
        except rillet.Error as error:
            caller.outcome = error
        caller.ended_at = self.now
        caller.then()

    def _begin(self, caller, step):
        """Returns whether the step takes time."""
        self.steps += 1
        if isinstance(step, Sleep):
            caller.sleep = step
            # A real timer fires a little late.
            self.at(max(step.until, self.now) + 0.001, self._wake, caller, step)
            if step.wakeup:
                step.wakeup.add_done_callback(lambda _: self.at(self.now, self._wake, caller, step))
        elif isinstance(step, Send):
            # Requests that are sent together overtake each other.
            self.at(self.now + self.random.uniform(0.002, 0.02), self._arrive, caller, step.request)
        else:
            caller.state.advance(caller.body.pop(0) if isinstance(step, Read) else None)
        return isinstance(step, Sleep | Send)

    def _wake(self, caller, step):
        if caller.sleep is step and not caller.is_frozen:
            caller.sleep = None
            self._finish(caller, None)

    def _arrive(self, caller, request):
        reply = self.servers[request.url.partition("/v1")[0]].receive(request.body, self.now)
        caller.body = [_ANSWER if reply.status == 200 else b"{}", b""]
        response = Response(reply.status, Headers(reply.headers.items()))
        self.at(self.now + reply.after, self._finish, caller, response)

    def _finish(self, caller, outcome):
        caller.state.advance(outcome)
        self._go_on(caller)
