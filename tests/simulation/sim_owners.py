"""Several processes and one journal, on a fake clock, with a seeded scheduler in place of threads.

The store is the real SQLite one. A process can be killed or stalled just before or after any write.
"""

import json
import random
from collections import Counter, deque

from invariants import require

import rillet
from rillet._client.settings import Settings
from rillet._core.steps import Clock, Read, Send, Sleep, Step, TransportFailure
from rillet._journal.sqlite import SQLiteStore
from rillet._journal.worker import TICK_SECONDS, Worker
from rillet._runs import calls
from rillet._stream.state import END, WAIT, Reader
from rillet._tools.execution import RunTools
from rillet._types.http import Headers, Response
from rillet.testing import Reply, Thinking, ToolCall
from rillet.testing._responses import RenderedReply
from rillet.testing._script import answer_to
from rillet.testing._validation import validation_error

LEASE = 10
_MOST_MOVES = 200_000
_QUESTION = {"role": "user", "content": "Settle the order."}
_TURNS = (
    ("First I will charge the card, and then look up where it goes.", "charge:1", "look_up:1"),
    (Thinking("The parcel has to be paid for too."), "charge:2"),
    ("The order is settled: both payments went through, and the parcel leaves on Monday.",),
)
_OTHER_ENDING = "Both payments are made, so the parcel will be on its way early next week."
_SUMMARY = "See the notes under number "


class Killed(BaseException):
    pass


class World:
    def __init__(self, seed, path, compact_at):
        self.rng, self.now, self.compact_at = random.Random(seed), 0.0, compact_at
        self.store = SQLiteStore(path, lambda: self.now)
        self.run_id = f"run-{seed}"
        self.store_is_slow = self.rng.choice((0.1, 0.5, 0.9))
        self.model_disobeys = seed % 2 == 1
        self.drops = self.rng.choice((0, 0, 0.02))
        self.ran, self.asked = Counter(), Counter()
        self.writes = 0
        self.fault = None
        """The number of a write, "before" or "after", and "kill" or "stall"."""
        self.requests = 0
        self.processes = []
        self.summarised = []

    def _unsummarised(self, messages):
        """A summary names the two messages that it replaces, and a request to go on follows it."""
        text = messages[1]["content"][0].get("text", "") if len(messages) > 1 else ""
        if _SUMMARY not in text:
            return messages
        return [messages[0], *self.summarised[int(text.partition(_SUMMARY)[2])], *messages[3:]]

    def reply(self, body):
        require(not validation_error(body), f"the API would refuse: {validation_error(body)}")
        self.requests += 1
        said = json.dumps(self._unsummarised(body["messages"]))
        if "your summary of it" in said:
            if (replaced := body["messages"][1:3]) not in self.summarised:
                self.summarised.append(replaced)
            turn, parts = "summary", [f"{_SUMMARY}{self.summarised.index(replaced)}"]
        else:
            turn = said.count('"role": "user", "content": [{"type": "tool_r')
            parts = [self._part(part) for part in _TURNS[turn]]
        reply, _ = answer_to(body, Reply(*parts, delta_size=16))
        self.asked[turn] += 1
        if self.model_disobeys and turn == len(_TURNS) - 1 and self.asked[turn] > 1:
            reply = Reply(_OTHER_ENDING, delta_size=16)
        events = RenderedReply(reply, body, self.requests).events()
        return deque(b"data: %s\n\n" % json.dumps(event).encode() for event, _ in events)

    def _part(self, part):
        name, _, number = part.partition(":") if isinstance(part, str) else ("", "", "")
        return ToolCall(name, {"number": int(number)}) if number.isdigit() else part

    def tools(self):
        def charge(number: int) -> str:
            self.ran["charge", number] += 1
            return "charged"

        def look_up(number: int) -> str:
            self.ran["look_up", number] += 1
            return "Bergen"

        return [charge, rillet.tool(look_up, idempotent=True)]

    def start(self):
        self.processes.append(Process(self))

    def play(self, until):
        for _ in range(_MOST_MOVES):
            if until():
                return
            if ready := [p for p in self.processes if p.is_alive and not p.is_stalled]:
                self.rng.choice(ready).move()
            is_idle = all(process.is_waiting for process in ready)
            self.now += TICK_SECONDS * (8 if is_idle else 0.3)
        require(False, "the run does not end")

    def all_have_ended(self):
        return not any(process.is_alive for process in self.processes)

    def strike(self, process, when):
        if self.fault and self.fault[:2] == (self.writes, when):
            kind, self.fault = self.fault[2], None
            self.start()
            if kind == "kill":
                raise Killed
            # Stopped in the middle of this write, while the others go on for a long or a short way.
            process.is_stalled, wakes_at = True, self.now + LEASE + self.rng.choice((0.3, 1, 60))
            self.play(until=lambda: self.now > wakes_at)
            process.is_stalled = False

    def check(self):
        finished = [process for process in self.processes if not process.was_killed]
        last = finished[-1]
        ending = last.state.final().text
        require(ending in (_TURNS[-1][0], _OTHER_ENDING), f"a wrong answer: {ending!r}")
        history = {"model": "m", "max_tokens": 9, "messages": last.loop.history.messages}
        require(not validation_error(history), "the API would refuse the history")
        require(
            all(self.ran["charge", number] <= 1 for number in (1, 2)), "a card was charged twice"
        )
        turns = self._unsummarised(history["messages"])
        require((turns != history["messages"]) == bool(self.compact_at), "the summary was lost")
        blocks = [block for turn in turns[1:] for block in turn["content"]]
        results = [block["content"] for block in blocks if block["type"] == "tool_result"]
        require(results[1] == "Bergen", "an idempotent tool was not run again")
        for number, result in ((1, results[0]), (2, results[2])):
            is_true = self.ran["charge", number] if result == "charged" else "may or may" in result
            require(is_true, f"the model was told {result!r}")
        checker = Process(self, reads_text=False)
        self.processes, requests, ran = [*self.processes, checker], self.requests, self.ran.total()
        self.play(self.all_have_ended)
        require((requests, ran) == (self.requests, self.ran.total()), "a finished run did more")
        require(len(checker.loop.log.all_attempts) >= requests, "a request is not in the cost")
        for process in self.processes:
            process.check(checker, "".join(block.get("text", "") for block in blocks))


class _Store:
    """The store as one process reaches it."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, name):
        return getattr(self._process.world.store, name)

    def write(self, writes, sync):
        world = self._process.world
        world.writes += 1
        world.strike(self._process, "before")
        rows = world.store.write(writes, sync=False)
        world.strike(self._process, "after")
        return rows


class _Worker(Worker):
    def hurry(self, at_once=True):
        pass


class Process:
    """A shell, whose reader, helper and worker take their steps in any order."""

    def __init__(self, world, reads_text=None):
        self.world = world
        self.is_alive, self.is_stalled, self.was_killed, self.is_waiting = True, False, False, False
        by_turns = len(world.processes) % 2 == world.model_disobeys
        self.reads_text = by_turns if reads_text is None else reads_text
        self.items, self.met_rewind = [], False
        settings = Settings({"base_url": "http://127.0.0.1", "api_key": "dummy", "max_retries": 9})
        settings.clock = Clock(lambda: world.now, lambda: world.now, world.rng.random)
        settings.journal = object.__new__(rillet.Journal)
        self.worker = settings.journal._worker = _Worker(
            _Store(self), LEASE, None, lambda: world.now
        )
        request = {"model": "m", "max_tokens": 999, "messages": [_QUESTION], "tools": world.tools()}
        self.loop = calls.tool_loop(
            settings, request | {"run_id": world.run_id}, compact_at=world.compact_at
        )
        self.state = self.loop.state
        self.state.attach(self._on_journal_change)
        views = self.state.views
        self._reader = Reader(views.text if self.reads_text else views.events, is_running=bool)
        self._step, self._body = None, deque()

    def _on_journal_change(self):
        self.is_waiting = False
        if self.state.take_loss():
            self._step = None
            self.state.fail(TransportFailure("dropped"))

    def move(self):
        rng = self.world.rng
        try:
            if self.is_waiting or rng.random() > self.world.store_is_slow:
                self.worker.tick()
            if rng.random() < 0.5:
                self._read()
            if self._step is None and isinstance(step := self.state.next_read_ahead(), Step):
                self._step = step
            if self._step and rng.random() < 0.7:
                self._perform(self._step)
        except Killed:
            self.is_alive, self.was_killed = False, True

    def _read(self):
        try:
            action = self.state.next_action(self._reader, "reader")
        except rillet.RewindError:
            self.met_rewind, self._reader = True, Reader(self.state.views.result, is_running=bool)
            return
        if isinstance(action, Step):
            self._step = action
        elif action is END:
            self.is_alive = False
        elif action is not WAIT:
            self.items.append(action if self.reads_text else action.to_dict())

    def _perform(self, step):
        world, outcome = self.world, None
        self.is_waiting = isinstance(step, Sleep) and not (step.wakeup and step.wakeup.done())
        if self.is_waiting and world.now < step.until:
            return
        self._step = None
        if isinstance(step, Send):
            self._body = world.reply(json.loads(step.request.body))
            outcome = Response(200, Headers())
        elif isinstance(step, Read):
            step.deadlines.begin_read()
            if world.rng.random() < world.drops:
                self.state.fail(TransportFailure("dropped"))
                return
            outcome = self._body.popleft() if self._body else b""
        elif isinstance(step, RunTools):
            step.executions[0].start()
        self.state.advance(outcome)

    def check(self, checker, text):
        if not self.reads_text:
            whole = checker.items[: len(self.items)] if self.was_killed else checker.items
            require(self.items == whole, "a reader got an event that is not stored")
        elif self.met_rewind or self.was_killed:
            was_rewound = any(event["type"] == "rewind" for event in checker.items)
            is_a_beginning = text.startswith("".join(self.items)) and not self.met_rewind
            require(is_a_beginning or was_rewound, "a reader got text that is not the answer's")
        else:
            require("".join(self.items) == text, "a reader got other text than the answer's")


def simulate(seed, path, fault=None, racers=1, compact_at=None):
    """Raises `Broken`."""
    world = World(seed, path, compact_at)
    world.run_id, world.fault = f"{seed} {fault} {racers}", fault
    try:
        for _ in range(racers):
            world.start()
        world.play(world.all_have_ended)
        world.fault = None
        world.check()
    except rillet.Error as error:
        require(False, f"the run failed: {error!r}")
    finally:
        world.store.rest()
        for process in world.processes:  # or the tests' own exit would wait for the dead
            process.worker._forget_work()
    return world
