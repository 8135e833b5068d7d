"""A model that knows what it means to say, and has all sorts of manners when asked to go on."""

import re

from sim_answers import (
    Answer,
    another_answer,
    call_block,
    citations_of,
    random_answer,
    spelled,
    split_at,
    text_block,
    thinking_block,
)
from sim_promise import WrongText, require
from sim_rules import continuation_objection

_ANCHOR = re.compile(r"<anchor>(.*)</anchor>", re.DOTALL)
_PREAMBLES = (
    "Sure, continuing:\n\n",
    "好的。",
    "Here is the rest. ",
    "I was cut off, sorry. " * 10,
)

# What each manner writes before the rest of the answer.
_OPENINGS = {
    "exact": lambda rng, anchor, kept: anchor,
    "leading space": lambda rng, anchor, kept: rng.choice((" ", "\n\n")) + anchor,
    "preamble": lambda rng, anchor, kept: rng.choice(_PREAMBLES) + anchor,
    "backs up": lambda rng, anchor, kept: kept[-len(anchor) - rng.randrange(1, 260) :],
    "keeps the tags": lambda rng, anchor, kept: f"<anchor>{anchor}</anchor>",
    "closes the tag": lambda rng, anchor, kept: anchor + rng.choice(("", "\n")) + "</anchor>",
    "quotes": lambda rng, anchor, kept: f'From "{anchor}":\n' + rng.choice(("", anchor)),
    "says it twice": lambda rng, anchor, kept: f"I stopped at: {anchor}\n\n{anchor}",
    "skips": lambda rng, anchor, kept: "",
    "shortens": lambda rng, anchor, kept: anchor[rng.randint(1, len(anchor)) :],
    "trims": lambda rng, anchor, kept: " ".join(anchor.split()),
}
_EITHER_WAY = ("starts over", "stops early", "stops later", "thinks first", "refuses")
ANCHOR_MANNERS = (*_OPENINGS, *_EITHER_WAY, "calls first", "answers anew")
PREFILL_MANNERS = ("exact", "drops the gap", *_EITHER_WAY)
_WITHOUT_ANCHOR = ("skips", "shortens", "trims")


class Model:
    def __init__(self, rng, first_request):
        self.rng = rng
        self.first_request = first_request
        self.thinks = "thinking" in first_request
        self.takes_prefill = rng.random() < 0.8
        self.fickleness = rng.choice((0, 0, 0.5, 1))
        self.obedience = rng.choice((0, 0.5, 0.9))
        self.answers = []
        """Every whole answer that it has meant, oldest first."""
        self.meant = None
        """The answer that the latest reply completes; `None` if that reply completes none."""
        self.manner = None
        """Of the latest reply; `None` if that answered the first request."""
        self.may_have_fooled = False
        """Whether it has skipped the anchor in a reply whose own text then passes for it."""

    def reply(self, request, held):
        """The reply, or `None` for a 400. `held()` gives the blocks that the caller has."""
        if request == self.first_request:
            return self._answer_from_the_top()
        thoughts = [block for answer in self.answers for block in answer.blocks]
        objection = continuation_objection(self.first_request, request, thoughts)
        require(not objection, f"the API would refuse a continuation: {objection}")
        said, *ask = request["messages"][len(self.first_request["messages"]) :]
        if not (ask or self.takes_prefill):
            return None
        kept = self._recall(said["content"], held())
        manners = ANCHOR_MANNERS if ask else PREFILL_MANNERS
        self.manner = "exact" if self.rng.random() < self.obedience else self.rng.choice(manners)
        if ask:
            return self._after_anchor(kept, _ANCHOR.search(ask[0]["content"])[1])
        return self._after_prefill(kept)

    def _answer_from_the_top(self):
        if not self.answers:
            self._mean(random_answer(self.rng, self.thinks))
        elif self.rng.random() < self.fickleness:
            self._mean(another_answer(self.rng, self.answers[0], self.thinks))
        else:
            self._mean(self.answers[0])
        self.manner = None
        return self.meant

    def _mean(self, answer):
        self.answers.append(answer)
        self.meant = answer

    def _recall(self, said, held):
        """Find the answer that was cut. Returns the caller's blocks that `said` stands for."""
        starts = (held[:count] for count in range(1, len(held) + 1))
        kept = next((start for start in starts if _ink(start) == _ink(said)), None)
        require(kept, "the continuation shows the model something that the caller does not have")
        text, cited = spelled(kept), citations_of(kept)
        for answer in reversed(self.answers):
            if (
                spelled(answer.blocks).startswith(text)
                and citations_of(answer.blocks)[: len(cited)] == cited
            ):
                self.meant = answer
                return kept
        raise WrongText(f"the kept text begins no answer: {text!r}")

    def _after_anchor(self, kept, anchor):
        rng, text = self.rng, "".join(block.get("text", "") for block in kept)
        require(anchor.strip() and text.endswith(anchor), "the anchor does not end the kept text")
        before, rest = self._split(kept, len(spelled(kept)))
        opening = _OPENINGS.get(self.manner, _OPENINGS["exact"])(rng, anchor, text)
        reply = self._behave(kept, before, opening, rest)
        if self.manner == "calls first":
            reply = Answer([call_block(rng), *reply.blocks], "tool_use")
        elif self.manner == "answers anew":
            self._mean(reply := random_answer(rng, thinks=False))
        if self.manner == "answers anew" or (self.manner in _WITHOUT_ANCHOR and opening != anchor):
            self.may_have_fooled |= _passes_for_the_anchor(anchor, spelled(reply.blocks).lstrip())
        return reply

    def _after_prefill(self, kept):
        text = spelled(kept)
        before, rest = self._split(kept, len(text.rstrip()))
        if self.manner == "drops the gap":  # as servers do that trim a reply's start
            _, unspaced = self._split(kept, len(text))
            rest = rest if spelled(unspaced)[:1].isspace() else unspaced
        return self._behave(kept, before, "", rest)

    def _split(self, kept, position):
        before, rest = split_at(self.meant.blocks, position)
        if any(citation in citations_of(kept) for citation in citations_of(rest[:1])):
            rest[0] = text_block(rest[0]["text"])
        return before, rest

    def _behave(self, kept, before, opening, rest):
        rng, answer = self.rng, self.meant
        blocks = [rest[0] | {"text": opening + rest[0]["text"]}, *rest[1:]]
        if self.manner == "starts over":
            blocks = answer.blocks
        elif self.manner == "thinks first":
            blocks = [{"type": "thinking"}, *blocks]
        elif self.manner in ("stops early", "refuses"):
            return self._stop_early(kept, opening, rest[0]["text"])
        elif self.manner == "stops later" and len(rest[0]["text"].strip()) > 1:
            part = text_block(rest[0]["text"].rstrip()[:-1])
            self._mean(Answer([*before, part], "max_tokens"))
            return Answer([text_block(opening + part["text"])], "max_tokens")
        blocks = [
            thinking_block(rng, "continuation") if "thinking" in block["type"] else block
            for block in blocks
            if block != text_block("")
        ]
        return Answer(blocks, answer.stop_reason)

    def _stop_early(self, kept, opening, rest_of_block):
        stop_reason = "refusal" if self.manner == "refuses" else "end_turn"
        # At the end of a block, a reply that adds nothing is the model's right.
        may_stop = stop_reason == "refusal" or not rest_of_block.strip()
        self.meant = Answer(kept, stop_reason) if may_stop else None
        length = self.rng.choice((0, len(opening), self.rng.randint(0, len(opening))))
        return Answer([text_block(opening[:length])] * bool(length), stop_reason)


def _passes_for_the_anchor(anchor, reply):
    """Only where the rules let an anchor count. A wider excuse would hide faults in the seam."""
    longest_preamble = 200 if len(anchor) >= 40 else 0
    return 0 <= reply.find(anchor) <= longest_preamble


def _ink(blocks):
    return "".join(spelled(blocks).split())
