"""What `rillet doctor` asks of a server, and what it makes of the answers.

A finding holds only our own words, numbers and dates, so it cannot pass on a key or an address.
What the server says goes to `show`.
"""

import re
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import partial
from typing import Literal, NamedTuple

import httpx2

import rillet

from .._http.connections import Connections
from .._json import Json
from .errors import CommandError, ExitCode, cause

_PROMPTS = (
    "Explain in three paragraphs how a river shapes its valley.",
    "Write a Python class for an LRU cache, with docstrings.",
    "请用三段话介绍长江的地理和历史。",
    "Make a Markdown table of twelve European capitals, their rivers and their populations.",
    "Write a ballad of six verses about a lighthouse, with a refrain.",
    "List ten steps for baking bread, each with a sentence on why it matters.",
)
_CALL_PROMPTS = tuple(
    f"Say in a sentence what you will do. Then use your tool to write {file}, in five short lines."
    for file in ("fib.py", "a README.md for a tide-table program", "index.html for a bakery")
)
_TOOL = {
    "name": "write_file",
    "description": "Write a file.",
    "input_schema": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
        "required": ["path", "content"],
    },
}
# 4,200 words, since some models cache nothing under 4,096 tokens.
_CACHED = {
    "type": "text",
    "text": "The old mill by the sea is open to all on each dry day. " * 300,
    "cache_control": {"type": "ephemeral"},
}
_CUT_AFTER = (60, 140, 95, 230, 180)
_SHOWN_CHARACTERS = 30
# Less than any event, so that a cut falls where it is meant to even in a body that came at once.
_SLICE_BYTES = 32
# Text that arrives within this time is one piece. No model writes a large piece that fast.
_PIECE_SECONDS, _LARGE_PIECE = 0.02, 150
_SOON = timedelta(days=90)
_REFUSED = (rillet.BadRequestError, rillet.UnprocessableEntityError, rillet.ContentTooLargeError)
_TURNED_DOWN = ("continuation_rejected", "status_400", "status_413", "status_422")

Status = Literal["ok", "warning", "failed", "unknown"]
Cut = Literal["text", "call", "prefill"]
Verdict = Literal["continued", "missed", "not_counted"]


class Finding(NamedTuple):
    status: Status
    summary: str


class Check(NamedTuple):
    name: str
    run: Callable[[], Finding | None]
    requests: int
    """The most that it sends, apart from retries."""
    request: Json | None = None
    """Its largest, if it is billed."""


class Wire:
    """The way out for every request. It sends none past `limit`, and can cut a response."""

    def __init__(self, base_url: str) -> None:
        self.sent = self.limit = 0
        self.ran_out = self.cuts_next_read = False
        connections = Connections(httpx2.Client, base_url, True, httpx2.Client.close)
        self.client = connections.take(True).client
        self.client.event_hooks = {"request": [self._count], "response": [self._wrap]}

    def _count(self, _: httpx2.Request) -> None:
        self.ran_out = self.sent >= self.limit
        if self.ran_out:
            raise PermissionError
        self.sent += 1

    def _wrap(self, response: httpx2.Response) -> None:
        assert isinstance(response.stream, httpx2.SyncByteStream)
        self.cuts_next_read = False
        response.stream = _CuttableBody(response.stream, self)


class _CuttableBody(httpx2.SyncByteStream):
    def __init__(self, body: httpx2.SyncByteStream, wire: Wire) -> None:
        self._body, self._wire = body, wire

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._body:
            for start in range(0, len(chunk), _SLICE_BYTES):
                yield chunk[start : start + _SLICE_BYTES]
                if self._wire.cuts_next_read:
                    raise httpx2.ReadError("cut on purpose")

    def close(self) -> None:
        self._body.close()


@dataclass
class Checkup:
    client: rillet.Client
    wire: Wire
    model: str
    max_tokens: int
    trials: int
    show: Callable[[str], None] = print
    findings: dict[str, Finding] = field(default_factory=dict)
    settings: Json = field(default_factory=dict)
    """The recommended ones, where they differ from the defaults."""
    departures: dict[str, str] = field(default_factory=dict)
    tallies: dict[Cut, dict[Verdict, int]] = field(default_factory=dict)
    attempts: list[rillet.Attempt] = field(default_factory=list)
    _answered_as: object = None

    def plan(self) -> list[Check]:
        text, call, few = self._request(_PROMPTS[0]), self._call_request(0), -(-self.trials // 2)
        checks = [
            Check("model", self._check_answer, 1, text),
            Check("retirement", self._check_retirement, 1),
            Check("tool", self._check_tool, 1, call),
            Check("cache", self._check_cache, 2, self._cache_request()),
            Check("text", partial(self._check_cuts, "text", self.trials), 2 * self.trials, text),
            Check("call", partial(self._check_cuts, "call", few), 2 * few, call),
            Check("prefill", partial(self._check_cuts, "prefill", few), 2 * few, text),
        ]
        return [check for check in checks if check.requests]

    def run(self, check: Check) -> None:
        """Raises what kept the check from finishing, which is then its finding too."""
        name = check.name
        try:
            if finding := check.run():
                self.findings[name] = finding
        except rillet.Error as error:
            if self.wire.ran_out:
                self.findings[name] = Finding("failed", "Retries used up its requests.")
                problem = f"Retries used up the requests for the {name} check."
                raise CommandError(problem, ExitCode.FAILED) from None
            is_unpaid = error.remedy in ("check_billing", "raise_spend_limit")
            if name == "model" or is_unpaid or not isinstance(error, _REFUSED):
                self.findings[name] = Finding("failed", f"It ended in {_name_of(error)}.")
                raise
            self.show(f"{name}: {cause(error)}")
            self.findings[name] = Finding("warning", "The server refused the request.")
            if name == "cache" and "cache" in error.cause.lower():
                self.settings["cache_control"] = None
        finally:
            if self.departures:
                self.findings["protocol"] = Finding("warning", " ".join(self.departures.values()))

    def _request(self, prompt: str, **more: object) -> Json:
        messages = [{"role": "user", "content": prompt}]
        return {"model": self.model, "max_tokens": self.max_tokens, "messages": messages, **more}

    def _call_request(self, number: int) -> Json:
        prompt = _CALL_PROMPTS[number % len(_CALL_PROMPTS)]
        return self._request(prompt, tools=[_TOOL], max_tokens=2 * self.max_tokens)

    def _cache_request(self) -> Json:
        return self._request("Say OK.", system=[_CACHED], max_tokens=16)

    def _events(self, stream: rillet.Stream) -> Generator[rillet.Event, None, None]:
        try:
            with stream:
                for event in stream.events():
                    if event.type == "notice":
                        self.departures[event.kind] = event.message
                    elif event.type == "retry" and not self._is_provoked(stream):
                        self.show(f"retry in {event.delay:.1f} s: {cause(event.error)}")
                        if _last_outcome(stream) in ("cut", "dropped"):
                            self.departures["cut"] = "A response broke off before its end."
                    yield event
        finally:
            self.attempts += stream.snapshot.attempts

    def _is_provoked(self, stream: rillet.Stream) -> bool:
        return self.wire.cuts_next_read or _last_outcome(stream) in _TURNED_DOWN

    def _answer(self, request: Json) -> rillet.Message:
        for _ in self._events(stream := self.client.messages.stream(**request)):
            pass
        return stream.get_final_message()

    def _check_answer(self) -> None:
        stream, pieces = self.client.messages.stream(**self._request(_PROMPTS[0])), Counter[int]()
        for event in self._events(stream):
            if event.type == "content_block_delta" and event.delta.type == "text_delta":
                pieces[int(time.monotonic() / _PIECE_SECONDS)] += len(event.delta.text)
        message = stream.get_final_message()
        self._answered_as = message.get("model")
        self.findings["model"] = Finding("ok", "The server takes the key, and the model answers.")
        if not message.text.strip():
            advice = " Raise --max-tokens." if message.stop_reason == "max_tokens" else ""
            self.findings["model"] = Finding("warning", f"The model wrote no text.{advice}")
        size = pieces.total() // max(len(pieces), 1)
        count = f"{pieces.total()} characters came in pieces of {size} on average"
        if size > _LARGE_PIECE:
            finding = Finding("warning", f"It is buffered on the way: {count}.")
            self.settings["timeout"] = 900  # such a server is silent while the model writes
        elif len(pieces) > 3:
            finding = Finding("ok", f"It arrives as it is written: {count}.")
        else:
            finding = Finding("unknown", f"The answer was too short to tell: {count}.")
        self.findings["stream"] = finding
        self.findings["protocol"] = Finding("ok", "The server kept to it.")

    def _check_retirement(self) -> Finding:
        client = self.client.with_options(max_retries=0)
        try:
            models = client.models.list(extra_query={"limit": 1000})
        except rillet.Error as error:
            return Finding("unknown", f"The server gave no list of models ({_name_of(error)}).")
        # An alias is answered under the id that is listed.
        names = (self.model, self._answered_as, f"{self.model}:latest")
        if (model := next((model for model in models if model.id in names), None)) is None:
            return Finding("unknown", "The model is not in the server's list.")
        is_ending = model.lifecycle in ("deprecated", "retired")
        fact = f"The model is {model.lifecycle}." if is_ending else "The list gives no date for it."
        with suppress(ValueError):
            day = date.fromisoformat(str(model.retires_at)[:10])
            is_ending |= day - date.today() < _SOON
            fact = f"The model's date of retirement is {day}."
        return Finding("warning", f"{fact} Move to another.") if is_ending else Finding("ok", fact)

    def _check_tool(self) -> Finding:
        calls = self._answer(self._call_request(0)).tool_calls
        sound = [call for call in calls if call.status == "complete" and call.name == _TOOL["name"]]
        if any("path" in (call.input or {}) for call in sound):
            return Finding("ok", "The model made a call, which arrived whole.")
        problem = "a call that cannot be run" if calls else "no call"
        return Finding("warning", f"The model made {problem}.")

    def _check_cache(self) -> Finding:
        self._answer(self._cache_request())
        read = self._answer(self._cache_request()).usage.cache_read_input_tokens
        if isinstance(read, int) and read > 0:
            return Finding("ok", f"A repeated prompt read {read} tokens from it.")
        return Finding("warning", "No hit was reported for a repeated prompt.")

    def _check_cuts(self, cut: Cut, trials: int) -> Finding | None:
        if cut == "call" and "tool" in self.findings and self.findings["tool"].status != "ok":
            return Finding("unknown", "Not tried, for want of a call to cut.")
        if cut == "prefill" and not self._is_poor("text"):
            return None
        tally = self.tallies[cut] = {"continued": 0, "missed": 0, "not_counted": 0}
        for number in range(trials):
            verdict, detail = self._trial(cut, number)
            tally[verdict] += 1
            self.show(f"{cut} {number + 1}, {verdict.replace('_', ' ')}: {detail}")
            self._conclude(cut)  # so far, since the next trial may be refused or interrupted
        return self.findings[cut]

    def _conclude(self, cut: Cut) -> None:
        tally = self.tallies[cut]
        self.findings[cut] = _finding_for(cut, tally)
        if cut == "call":
            return
        self.settings.pop("recovery", None)
        if self._is_poor("text"):
            takes_prefill = cut == "prefill" and tally["continued"] and not self._is_poor(cut)
            self.settings["recovery"] = "prefill" if takes_prefill else "restart"

    def _is_poor(self, cut: Cut) -> bool:
        return cut in self.tallies and self.tallies[cut]["missed"] > self.tallies[cut]["continued"]

    def _trial(self, cut: Cut, number: int) -> tuple[Verdict, str]:
        """Whether the model went on, and the join or the reason.

        It leaves as soon as that is known, so that it pays for no more.
        """
        request = self._request(_PROMPTS[0 if cut == "prefill" else number % len(_PROMPTS)])
        cut_after = _CUT_AFTER[number % len(_CUT_AFTER)]
        if cut == "call":
            request, cut_after = self._call_request(number), cut_after // 6
        retry = rillet.Retry(max(self.client.max_retries, 1), network_delay=0)
        recovery: Literal["prefill", "continue"] = "prefill" if cut == "prefill" else "continue"
        stream = self.client.with_options(recovery=recovery, retry=retry).messages.stream(**request)
        before, after, is_cut = "", "", False
        with closing(self._events(stream)) as events:
            for event in events:
                if event.type == "retry" and is_cut and _last_outcome(stream) in _TURNED_DOWN:
                    return "missed", cause(event.error)
                if event.type == "retry":
                    is_cut |= self.wire.cuts_next_read
                elif event.type == "rewind" and is_cut and cut != "call":
                    return "not_counted", "the text had no end that could be quoted"
                elif is_cut:
                    after += _piece(event, cut)
                    if cut != "call" and len(after) >= _SHOWN_CHARACTERS:
                        break
                elif len(before := before + (piece := _piece(event, cut))) >= cut_after:
                    is_place = cut == "call" or _is_mid_sentence(before, piece, cut)
                    # Calls with no text before them are restarted, which tests nothing.
                    self.wire.cuts_next_read = is_place and bool(stream.snapshot.text.strip())
        if not is_cut:
            return "not_counted", "the answer gave no place for a cut"
        if stream.snapshot.stop_reason == "refusal":
            return "missed", "the model refused to go on"
        # A server that ignores a prefill begins a new answer, which shows in mid-sentence.
        goes_on = cut != "prefill" or bool(re.match(r" ?[a-z0-9]|[,.;:'’-]| [A-Z(]", after))
        join = f"{before[-_SHOWN_CHARACTERS:]!r} + {after[:_SHOWN_CHARACTERS]!r}"
        return "continued" if goes_on else "missed", join


def _is_mid_sentence(text: str, last_piece: str, cut: Cut) -> bool:
    """A cut after the answer's last word would leave the model nothing to add."""
    if last_piece in ("", text):  # the block has ended, or the server sends it in one delta
        return False
    return text[-1].islower() if cut == "prefill" else text.rstrip()[-1:].isalnum()


def _last_outcome(stream: rillet.Stream) -> str:
    return stream.snapshot.attempts[-1].outcome


def _piece(event: rillet.Event, cut: Cut) -> str:
    if event.type != "content_block_delta":
        return ""
    return str(getattr(event.delta, "partial_json" if cut == "call" else "text", None) or "")


def _finding_for(cut: Cut, tally: dict[Verdict, int]) -> Finding:
    if not (counted := tally["continued"] + tally["missed"]):
        return Finding("unknown", "No answer gave a place for a cut.")
    did = {"text": "continued a cut text", "call": "made a cut call again"}
    what = did.get(cut, "continued from a prefill")
    status: Status = "warning" if tally["missed"] else "ok"
    return Finding(status, f"The model {what} {tally['continued']} of {counted} times.")


def _name_of(error: rillet.Error) -> str:
    status = f", HTTP {error.status_code}" if isinstance(error, rillet.APIStatusError) else ""
    return type(error).__name__ + status
