"""One seed: a random call, read through a random view, and held to the promise."""

import random

from sim_model import Model
from sim_network import Network
from sim_promise import Fold, WrongText, check_answer, check_partial, require

import rillet
from rillet._client import calls
from rillet._client.settings import Settings
from rillet._core.steps import Step, TransportFailure
from rillet._stream.state import END, Reader
from rillet._stream.views import EventView
from rillet._types.builder import MessageBuilder

MODES = ("continue", "prefill", "restart", "off")
VIEWS = ("event", "text", "sdk_event")
_MOST_STEPS = 1_000_000
_QUESTION = {"role": "user", "content": "Go on."}
_REQUEST_EXTRAS = (
    ({}, 20),
    ({"thinking": {"type": "adaptive"}}, 5),
    ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, 2),
    ({"output_config": {"format": {"type": "json_schema", "schema": {}}}}, 1),
    ({"tool_choice": {"type": "any"}}, 1),
    ({"messages": [_QUESTION, {"role": "assistant", "content": "Well,"}]}, 1),
)


class Run:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.mode = rng.choices(MODES, (5, 3, 1, 1))[0]
        self.view = rng.choice(VIEWS)
        self.streamed = rng.random() < 0.97
        self.pausing = rng.choice((0, 0, 0.5, 1))
        self.retry = rillet.Retry(
            rng.choice((1, 3, 3, 3, 9)), rerun_server_tools=rng.random() < 0.5
        )
        self.timeouts = rillet.Timeouts(total=rng.choice((*[None] * 9, 350)))
        extras = rng.choices(*zip(*_REQUEST_EXTRAS, strict=True))[0]
        request = {"model": "simulated", "max_tokens": 2048, "messages": [_QUESTION]} | extras

        self.model = Model(rng, request | ({"stream": True} if self.streamed else {}))
        self.network = Network(rng, self.model, self.streamed)
        options = {"recovery": self.mode, "retry": self.retry, "timeouts": self.timeouts}
        settings = Settings({"base_url": "http://127.0.0.1", "api_key": "dummy", **options})
        settings.clock = self.network.clock
        self.session = calls.message(settings, request, self.streamed)
        self.network.held = self._held
        self.fold = Fold()
        self.delivered = []
        self.shown = ""
        self.view_refused = False
        self._tap_events()

    def _held(self):
        """The caller's blocks, once it has read all that is queued."""
        inbox, builder = self.session.inbox, MessageBuilder()
        for event in [*self.delivered, *inbox.queue]:
            builder.apply(event)
        return builder.build().to_dict()["content"]

    def _tap_events(self):
        """Every view folds the events that it takes, so one run checks the view and the events."""
        librarys_fold = self.session.inbox.delivered.apply

        def tapped(event):
            self.fold.take(event.to_dict())
            self.delivered.append(event)
            librarys_fold(event)

        self.session.inbox.delivered.apply = tapped

    def outcome(self):
        """How the call ended. Raises `Broken`."""
        try:
            return self._judge()
        except WrongText:
            if self.model.may_have_fooled:
                return "fooled"
            raise

    def _judge(self):
        try:
            message = self._read_answer()
        except rillet.Error as error:
            self._check_error(error)
            return "error"
        check_answer(message, self.fold, self.model)
        self._check_requests(message.attempts)
        if self.view != "event" and not self.view_refused:
            require(self.shown == message.text, f"the {self.view} view showed {self.shown!r}")
        if len(message.attempts) == 1:
            return "whole at once"
        return "continued" if self.model.manner else "restarted"

    def _read_answer(self):
        try:
            self._read(self.view)
        except rillet.RewindError as error:
            require(self.view != "event", "events() refused a rewind")
            require(error.partial.text == self.shown, "a refused rewind's partial was not shown")
            require(self.shown, "a rewind was refused before any text was shown")
            self.view_refused = True
            self._read("event")  # as its message advises
        return self.session.final()

    def _read(self, view_name):
        """What a shell does. A step taken while events wait stands for reading on in a pause."""
        state, queue = self.session, self.session.inbox.queue
        views = {
            "event": EventView(state.inbox),
            "text": state.text_view,
            "sdk_event": state.sdk_view,
        }
        reader = Reader(views[view_name], is_running=bool)
        for _ in range(_MOST_STEPS):
            state.paused = bool(queue) and self.rng.random() < self.pausing
            if (action := state.next_read_ahead()) is END:
                state.paused = False
                action = state.next_action(reader, "simulation")
            if action is END:
                return
            if not isinstance(action, Step):
                self._show(action)
            elif isinstance(outcome := self.network.perform(action), TransportFailure):
                state.fail(outcome)
            else:
                state.advance(outcome)
        require(False, "the call does not end")

    def _show(self, item):
        if isinstance(item, str):
            self.shown += item
        elif item is not None and item.type == "text":
            self.shown += item.text
            require(item.snapshot == self.fold.blocks[item.index]["text"], "a wrong snapshot")

    def _check_error(self, error):
        self._check_requests(error.attempts)
        require(self._may_give_up(error), f"gave up without cause: {error}")
        require(not self.fold.stopped, "an error follows message_stop")
        if self.fold.fields is None:
            require(error.partial is None, "a partial message before message_start")
            return
        partial = error.partial
        check_partial(partial, self.model)
        if self.view != "event" and not self.view_refused:
            require(partial.text == self.shown, "the partial message is not what the view showed")
        if partial.to_dict() != self.fold.message():
            # Where the text view is ahead of a restart, or refused it, its older text stands.
            left_behind = self.view == "text" and (
                self.view_refused or self.shown != self.fold.text
            )
            require(left_behind and partial.text == self.shown, "the events do not fold to partial")

    def _may_give_up(self, error):
        """Without this, a client that always raised would keep the promise."""
        faults = sum(fault is not None for _, fault in self.network.log)
        return (
            isinstance(error, rillet.AuthenticationError)
            or faults > self.retry.max_retries
            or (self.mode == "off" and self.streamed and faults and self.fold.blocks)
            or (self.timeouts.total and "total timeout" in str(error))
            or (not self.streamed and isinstance(error, rillet.APITimeoutError))
            or (not self.retry.rerun_server_tools and self._may_have_run_code())
        )

    def _may_have_run_code(self):
        blocks = (block for answer in self.model.answers for block in answer.blocks)
        return any(block.get("name") == "code_execution" for block in blocks)

    def _check_requests(self, attempts):
        log, runs = self.network.log, self.fold.code_runs
        require(len(attempts) == len(log), "attempts do not match the requests")
        require(not self.network.connected, "the last response was not released")
        require(self.retry.rerun_server_tools or len(set(runs)) == len(runs), "code ran twice")
        if self.mode in ("restart", "off"):
            require(not any(manner for manner, _ in log), f"{self.mode!r} sent a continuation")
