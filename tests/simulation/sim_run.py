"""One seed: a random call, read by a random reader, and held to the promise."""

import random

import msgspec
from invariants import Fold, check_answer, check_partial, require
from sim_model import Model
from sim_network import Network
from sim_readers import READERS

import rillet
from rillet._client.arguments import call_spec
from rillet._client.calls import client_context
from rillet._client.settings import Settings
from rillet._core.call import create_message
from rillet._core.steps import Step, TransportFailure
from rillet._stream.state import END, Reader, StreamState
from rillet._types.events import event_from_dict

MODES = ("continue", "prefill", "restart", "off")
HOLDS = ("auto", "all", "nothing")
_MOST_STEPS = 1_000_000
_QUESTION = {"role": "user", "content": "Go on."}
_REQUEST_EXTRAS = (
    ({}, 30),
    ({"thinking": {"type": "adaptive"}}, 8),
    ({"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 1100}, 3),
    ({"output_config": {"format": {"type": "json_schema", "schema": {}}}}, 1),
    ({"tool_choice": {"type": "any"}}, 1),
    ({"thread": {"type": "create"}}, 1),
    ({"messages": [_QUESTION, {"role": "assistant", "content": "Well,"}]}, 1),
)


class Run:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.mode = rng.choices(MODES, (12, 4, 1, 1))[0]
        self.hold = rng.choices(HOLDS, (3, 1, 1))[0]
        self.reader_name = rng.choice(list(READERS))
        self.streamed = rng.random() < 0.97
        self.pausing = rng.choice((0, 0, 0.5, 1))
        self.retry = rillet.Retry(
            rng.choice((1, 3, 3, 3, 9)), rerun_server_tools=rng.random() < 0.5
        )
        self.timeouts = rillet.Timeouts(total=rng.choice((*[None] * 9, 350)))
        extras = rng.choices(*zip(*_REQUEST_EXTRAS, strict=True))[0]
        request = {"model": "simulated", "max_tokens": 2048, "messages": [_QUESTION]} | extras

        self.received = Fold()
        self.model = Model(
            rng, request | ({"stream": True} if self.streamed else {}), self.received
        )
        self.network = Network(rng, self.model, self.streamed)
        self.state = self._begin(request)
        self.reader = READERS[self.reader_name](self.state, self.hold, rng)
        self.met_rewind_error = False

    def _begin(self, request):
        options = {"recovery": self.mode, "retry": self.retry, "timeouts": self.timeouts}
        settings = Settings({"base_url": "http://127.0.0.1", "api_key": "dummy", **options})
        settings.clock = self.network.clock
        context, _ = client_context(settings, request)
        context.log.observers.append(self._observe)
        spec = call_spec(settings, "messages", request, self.streamed)
        spec = msgspec.structs.replace(spec, is_relayed=self.reader_name == "relay")
        return StreamState(context.log, create_message(spec, context), self.hold)

    def _observe(self, event):
        """Folds each event as the core gives it, whatever the reader holds back."""
        require(event_from_dict(event.to_dict()) == event, "an event is not plain data")
        if event.type == "rillet.Restarted" or not event.type.startswith("rillet."):
            self.received.take(event.to_dict())

    def outcome(self):
        """How the call ended. Raises `Broken`."""
        try:
            message = self._read_answer()
        except rillet.Error as error:
            self._check_error(error)
            return "error"
        check_answer(message, self.received, self.model)
        self._check_requests(message.attempts)
        if not self.met_rewind_error:
            self.reader.check_answer(message)
        if len(message.attempts) == 1:
            return "whole at once"
        if self.model.behaviour is None:
            return "restarted"
        return "calls made again" if self.model.was_asked_for_calls else "continued"

    def _read_answer(self):
        try:
            self._read(self.reader.view, self.reader.take)
        except rillet.RewindError as error:
            self.reader.check_rewind_error(error.partial, self.received)
            self.met_rewind_error = True
            self._read(self.state.views.result, None)  # get_final_message(), as it advises
        return self.state.final()

    def _read(self, view, take):
        """What a shell does. A step taken while events wait stands for reading on in a pause."""
        state, reader = self.state, Reader(view, is_running=bool)
        for _ in range(_MOST_STEPS):
            state.paused = bool(state.log.unread) and self.rng.random() < self.pausing
            if (action := state.next_read_ahead()) is END:
                state.paused = False
                action = state.next_action(reader, "simulation")
            if action is END:
                return
            if not isinstance(action, Step):
                take(action)
            elif isinstance(outcome := self.network.perform(action), TransportFailure):
                state.fail(outcome)
            else:
                state.advance(outcome)
        require(False, "the call does not end")

    def _check_error(self, error):
        self._check_requests(error.attempts)
        require(self._may_give_up(error), f"gave up without cause: {error}")
        require(not self.received.stopped, "an error follows message_stop")
        if self.received.fields is None:
            require(error.partial is None, "a partial message before message_start")
            return
        check_partial(error.partial, self.model)
        if not self.met_rewind_error:
            self.reader.check_error(error.partial, self.received)

    def _may_give_up(self, error):
        """Without this, a client that always raised would keep the promise."""
        faults = sum(fault is not None for _, fault in self.network.log)
        faults += sum("does not parse" in cause for cause in [*self.received.causes, error.cause])
        return (
            isinstance(error, rillet.AuthenticationError)
            or faults > self.retry.max_retries
            or len(self.network.log) == self.retry.max_requests
            or (self.mode == "off" and self.streamed and faults and self.received.blocks)
            or (self.timeouts.total and "total timeout" in str(error))
            or (not self.streamed and isinstance(error, rillet.APITimeoutError))
            or (error.remedy == "allow_server_tool_rerun" and self._may_have_run_code())
        )

    def _may_have_run_code(self):
        return not self.retry.rerun_server_tools and self.model.has_run_code

    def _check_requests(self, attempts):
        log = self.network.log
        require(len(attempts) == len(log), "attempts do not match the requests")
        for number in self.model.plainly_obeyed:
            was_rejected = attempts[number].outcome == "continuation_rejected"
            require(log[number][1] or not was_rejected, "an obedient reply was turned down")
        require(not self.network.connected, "the last response was not released")
        redone = any(block.get("name") == "code_execution" for block in self.received.taken_back)
        require(self.retry.rerun_server_tools or not redone, "code that had run was taken back")
        if self.mode in ("restart", "off"):
            require(
                not any(behaviour for behaviour, _ in log), f"{self.mode!r} sent a continuation"
            )
