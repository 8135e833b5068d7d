"""A model that knows what it means to say, and behaves in all sorts of ways when asked to go on.

A few wayward replies are, byte for byte, what an obedient model with another answer in mind would
write, so no client could tell. The model then has that answer in mind, and notes it in
`look_alikes`. A reply with an apology, a tag or a doubled anchor is never treated so.
"""

import re
from collections import Counter

from invariants import WrongText, names_of, require
from sim_answers import (
    TOOLS,
    Answer,
    another_answer,
    beginning,
    call_block,
    calls_in,
    citations_of,
    is_speech,
    prose,
    random_answer,
    spelled,
    split_at,
    text_block,
    text_in,
    thinking_block,
)
from sim_behaviours import WITH_ANCHOR, WITHOUT_ANCHOR, Cue
from sim_rules import continuation_objection

_ANCHOR = re.compile(r"<anchor>(.*)</anchor>", re.DOTALL)
_ANY_WAY = ("starts over", "thinks first", "stops early", "refuses")
ANCHOR_BEHAVIOURS = (
    *(*WITH_ANCHOR, *WITHOUT_ANCHOR, *_ANY_WAY, "runs out of tokens", "adds only a line break"),
    *("goes on in other words", "goes straight to its calls", "answers anew"),
)
PREFILL_BEHAVIOURS = ("obeys", "drops the gap", "runs out of tokens", *_ANY_WAY)
CALL_BEHAVIOURS = (
    *("obeys", "says a word first", "writes other input", "adds a call", *_ANY_WAY),
    *("promises and stops", "forgets the first call", "calls another tool"),
)


class Model:
    def __init__(self, rng, first_request, received):
        """`received` is the fold of what the client has, by which the model knows the cut."""
        self.rng = rng
        self.first_request = first_request
        self.received = received
        self.thinks = "thinking" in first_request
        self.takes_prefill = rng.random() < 0.8
        self.fickleness = rng.choice((0, 0.5, 1, 1))
        self.obedience = rng.choice((0, 0.5, 0.9))
        self.answers = []
        """Every whole answer that it has meant, oldest first."""
        self.meant = None
        """The answer that the latest reply completes; `None` if that reply completes none."""
        self.behaviour = None
        """In the latest reply; `None` if that answered the first request."""
        self.was_asked_for_calls = False
        self.has_run_code = False
        self.look_alikes = set()
        self.requests = 0
        """Set by the network: how many requests came before this one."""
        self.plainly_obeyed = set()
        """The requests whose replies no client may turn down."""

    def reply(self, request):
        """The reply, or `None` for a 400."""
        reply = self._reply(request)
        self.has_run_code |= (
            any(b.get("name") == "code_execution" for b in reply.blocks) if reply else False
        )
        return reply

    def _reply(self, request):
        if request == self.first_request:
            return self._answer_from_the_top()
        thoughts = [block for answer in self.answers for block in answer.blocks]
        objection = continuation_objection(self.first_request, request, thoughts)
        require(not objection, f"the API would refuse a continuation: {objection}")
        said, *ask = request["messages"][len(self.first_request["messages"]) :]
        self.was_asked_for_calls = bool(self.received.calls_begun)
        if self.was_asked_for_calls:
            require(ask, "a prefill cannot bring back a call that had begun")
            return self._after_cut_calls(said["content"], ask[0]["content"])
        if not (ask or self.takes_prefill):
            return None
        kept = self._recall(said["content"])
        if ask:
            return self._after_anchor(kept, _ANCHOR.search(ask[0]["content"])[1])
        return self._after_prefill(kept)

    def _choose(self, behaviours):
        obeys = self.rng.random() < self.obedience
        self.behaviour = "obeys" if obeys else self.rng.choice(behaviours)
        return self.behaviour

    def _answer_from_the_top(self):
        if not self.answers:
            self._mean(random_answer(self.rng, self.thinks))
        elif self.rng.random() < self.fickleness:
            self._mean(another_answer(self.rng, self.answers[0], self.thinks))
        else:
            self._mean(self.answers[0])
        self.behaviour = None
        return self.meant

    def _mean(self, answer):
        self.answers.append(answer)
        self.meant = answer

    def _recall(self, said):
        """Find the answer that was cut. Returns the client's blocks that `said` stands for."""
        held = self.received.blocks
        starts = (held[:count] for count in range(1, len(held) + 1))
        kept = next((start for start in starts if _ink(start) == _ink(said)), None)
        require(kept, "the continuation shows the model something that the caller does not have")
        self._find_answer(kept)
        return kept

    def _find_answer(self, kept):
        text, cited = spelled(kept), citations_of(kept)
        for answer in reversed(self.answers):
            if (
                spelled(answer.blocks).startswith(text)
                and citations_of(answer.blocks)[: len(cited)] == cited
            ):
                self.meant = answer
                return
        raise WrongText(f"the kept text begins no answer: {text!r}")

    def _split(self, kept, position):
        before, rest = split_at(self.meant.blocks, position)
        if any(citation in citations_of(kept) for citation in citations_of(rest[:1])):
            rest[0] = text_block(rest[0]["text"])
            before[-1] = before[-1] | {"citations": citations_of(kept)[len(citations_of(before)) :]}
        return before, rest

    def _after_prefill(self, kept):
        text = spelled(kept)
        before, rest = self._split(kept, len(text.rstrip()))
        if self._choose(PREFILL_BEHAVIOURS) == "drops the gap":  # as servers do that trim a reply
            _, unspaced = self._split(kept, len(text))
            rest = rest if spelled(unspaced)[:1].isspace() else unspaced
        return self._go_on(kept, before, "", rest)

    def _after_anchor(self, kept, anchor):
        rng, text, behaviour = self.rng, text_in(kept), self._choose(ANCHOR_BEHAVIOURS)
        require(anchor.strip() and text.endswith(anchor), "the anchor does not end the kept text")
        before, rest = self._split(kept, len(spelled(kept)))
        if behaviour == "obeys" and not _reads_as_wayward(text, anchor, rest):
            self.plainly_obeyed.add(self.requests)
        if behaviour == "goes on in other words":
            rest = [text_block(" " + prose(rng, 60)), *rest[1:]]
            self._mean(Answer(before + rest, self.meant.stop_reason))
        if write := (WITH_ANCHOR | WITHOUT_ANCHOR).get(behaviour):
            first = rest[0] | {"text": write(Cue(rng, text, anchor, rest[0]["text"]))}
            reply = self._signed_anew([first, *rest[1:]], self.meant.stop_reason)
        elif behaviour == "adds only a line break":
            return self._stop_early(kept, anchor + "\n", added="\n")
        elif behaviour == "goes straight to its calls":
            reply = Answer(calls_in(rest) or [call_block(rng)], "tool_use")
        elif behaviour == "answers anew":
            reply = random_answer(rng, thinks=False)
        else:
            return self._go_on(kept, before, anchor, rest)
        if behaviour not in WITH_ANCHOR:
            self._note_look_alike(kept, before, anchor, reply)
        return reply

    def _note_look_alike(self, kept, before, anchor, reply):
        """The reply was not written from the anchor on, but it may read as if it had been."""
        blocks = [block for block in reply.blocks if "thinking" not in block["type"]]
        count = next((at for at, block in enumerate(blocks) if "text" not in block), len(blocks))
        opening = text_in(blocks[:count])
        begins = (start for start in (anchor, text_in(kept).lstrip()) if _begins(opening, start))
        if start := next(begins, None):
            _, after = split_at(blocks, len(opening) - len(opening.lstrip()) + len(start))
        elif not opening.strip() and blocks[count:] and self._has_closed(kept):
            after = blocks[count:]
        else:
            return
        other = Answer(before + after, reply.stop_reason)
        if spelled(other.blocks) != spelled(self.meant.blocks):
            self.look_alikes.add("began with the anchor by chance" if start else "went to a call")
        self._mean(other)

    def _has_closed(self, kept):
        return len(kept) - 1 not in self.received.open

    def _go_on(self, kept, before, opening, rest):
        answer, first = self.meant, rest[0]["text"]
        blocks = [rest[0] | {"text": opening + first}, *rest[1:]]
        if self.behaviour == "starts over":
            blocks = answer.blocks
        elif self.behaviour == "thinks first":
            blocks = [{"type": "thinking"}, *blocks]
        elif self.behaviour in ("stops early", "refuses"):
            length = self.rng.choice((0, len(opening), self.rng.randint(0, len(opening))))
            return self._stop_early(kept, opening[:length])
        elif self.behaviour == "runs out of tokens" and len(first.strip()) > 1:
            part = text_block(first.rstrip()[:-1])
            self._mean(Answer([*before, part], "max_tokens"))
            return Answer([text_block(opening + part["text"])], "max_tokens")
        return self._signed_anew(blocks, answer.stop_reason)

    def _signed_anew(self, blocks, stop_reason):
        blocks = [
            thinking_block(self.rng, "continuation") if "thinking" in block["type"] else block
            for block in blocks
            if block != text_block("")
        ]
        return Answer(blocks, stop_reason)

    def _stop_early(self, kept, text, added=""):
        whole, self.meant = self.meant, None
        kept_as_meant = beginning(whole.blocks, len(spelled(kept)))
        if self.behaviour == "refuses":
            self.meant = Answer([dict(block) for block in kept], "refusal")
        elif self._has_closed(kept) and len(self.received.blocks) == len(kept):
            # Nothing that the client has seen says that more was due.
            self._mean(Answer([*kept_as_meant, text_block(added)], "end_turn"))
            if spelled(whole.blocks) != spelled(kept_as_meant):
                self.look_alikes.add("ended after a whole block")
        stop_reason = "refusal" if self.behaviour == "refuses" else "end_turn"
        return Answer([text_block(text)] * bool(text), stop_reason)

    def _after_cut_calls(self, said, ask):
        rng, due, held = self.rng, self.received.calls_begun, self.received.blocks
        named = Counter(re.findall("|".join(TOOLS), ask))
        require(named == due and "<anchor>" not in ask, f"{ask!r} does not ask for {due}")
        kept = held[: held.index(calls_in(held)[0])] if calls_in(held) else held
        require(_ink(kept) == _ink(said), "the follow-up does not show the text before the calls")
        self._find_answer(kept)
        answer, calls = self.meant, calls_in(self.meant.blocks)
        before = beginning(answer.blocks, len(spelled(kept)))
        calls = [call_block(rng, name=name) for name in (due - names_of(calls)).elements()] + calls
        blocks = self._call_reply(self._choose(CALL_BEHAVIOURS), answer, calls)
        stop_reason = "tool_use" if calls_in(blocks) else "end_turn"
        if answer.stop_reason == "max_tokens" and blocks[-1:] == calls[-1:]:
            stop_reason = "max_tokens"
        made = [block for block in blocks if not is_speech(block)]
        if self.behaviour == "refuses":
            self.meant, stop_reason = Answer(before, "refusal"), "refusal"
        elif due - names_of(made):
            self.answers.append(Answer(before + made, stop_reason))  # a partial may hold its start
            self.meant = None
        else:
            self._mean(Answer(before + made, stop_reason))
            if self.behaviour in ("forgets the first call", "calls another tool"):
                self.look_alikes.add("made other calls of the same names")
        return self._signed_anew(blocks, stop_reason)

    def _call_reply(self, behaviour, answer, calls):
        rng = self.rng
        match behaviour:
            case "says a word first":
                return [text_block("Writing it now."), *calls]
            case "thinks first":
                return [{"type": "thinking"}, *calls]
            case "starts over":
                return [*filter(is_speech, answer.blocks), *calls]
            case "writes other input":
                return [call_block(rng, name=call["name"]) for call in calls]
            case "adds a call":
                return [call_block(rng), *calls]
            case "promises and stops":
                return [text_block("One moment.")]
            case "stops early" | "refuses":
                return []
            case "forgets the first call":
                return calls[1:]
            case "calls another tool":
                (other,) = set(TOOLS) - {calls[0]["name"]}
                return [call_block(rng, name=other), *calls[1:]]
        return calls


def _reads_as_wayward(kept, anchor, rest):
    """The answer itself may repeat the anchor or its beginning at the cut, or hold our tags."""
    more = text_in(rest)
    words = re.sub(r"\A\W+", "", more)
    repeats = (anchor.rstrip(), kept.lstrip()[:24].rstrip())
    return (
        any(sign in more[: len(more) - len(words) + len(sign)] for sign in repeats)
        or (len(kept.lstrip()) >= 80 and kept.lstrip()[:80] in more)
        or any(mark in more[:400] for mark in ("anchor>", "`"))
        or words.startswith("sorry")
        or not rest[0]["text"].strip()
        or citations_of(rest[:1])
    )


def _begins(text, start):
    return text.lstrip().startswith(start)


def _ink(blocks):
    return "".join(spelled(blocks).split())
