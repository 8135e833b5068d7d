"""Finding where a reply's text joins the text that was kept.

A matcher is fed the reply's text. It returns `None` while it cannot tell yet, and then, once, the
text that is new. Its verdict does not depend on how the reply was split.
"""

import os.path
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable

from ..._wire.errors import AmbiguousContinuation
from .reply_check import OPENING_LINE, UNFINISHED_OPENING_LINE, open_fence

ANCHOR_LENGTH = 40


def anchor_of(kept: str, length: int = ANCHOR_LENGTH) -> str:
    """The last `length` or so characters, from the start of a word if one is near.

    It never begins with white space, which models do not reproduce at the start of a reply.
    """
    start = max(0, len(kept.rstrip()) - length)
    for at in range(start, max(-1, start - ANCHOR_LENGTH // 2), -1):
        if not kept[at].isspace() and (at == 0 or kept[at - 1].isspace()):
            return kept[at:]
    if kept[start].isspace():
        start = max(0, len(kept[:start].rstrip()) - 1)
    return kept[start:].lstrip()


def occurs_earlier(anchor: str, kept: str) -> bool:
    """If it does, a reply could be going on from the wrong place."""
    return anchor.rstrip() in kept.rstrip()[:-1]


def unique_anchor(kept: str) -> str | None:
    """The anchor, made longer where the text repeats itself; `None` if that does not help."""
    anchors = (anchor_of(kept, ANCHOR_LENGTH * times) for times in (1, 2, 4))
    return next((anchor for anchor in anchors if not occurs_earlier(anchor, kept)), None)


class Matcher(ABC):
    def __init__(self, kept: str) -> None:
        self._kept = kept.lstrip()
        self._pieces: list[str] = []
        self._echoed = 0  # the length of the reply, less its leading white space
        self._starts_over = True  # so far, the reply is the beginning of the kept text

    def feed(self, piece: str, last: bool = False) -> str | None:
        self._pieces.append(piece)
        if self._starts_over:
            new = piece if self._echoed else piece.lstrip()
            self._starts_over = new.startswith(self._kept[self._echoed : self._echoed + len(new)])
            self._echoed += len(new)
            if self._starts_over and self._echoed < len(self._kept) and not last:
                return None
        return self._judge("".join(self._pieces), last)

    def end(self, next_block: str | None) -> str | None:
        """The reply's text is over. `next_block` is the type of the block after it, if any."""
        return self.feed("", last=True)

    @abstractmethod
    def _judge(self, reply: str, last: bool) -> str | None: ...

    @staticmethod
    def _after_any(openings: Iterable[str], reply: str, last: bool) -> str | None:
        """What follows the first of `openings` that `reply` begins with."""
        for opening in openings:
            if reply.startswith(opening):
                return reply[len(opening) :]
            if last and opening.startswith(reply) and len(reply) >= len(opening.rstrip()):
                return ""  # only white space is missing, and nothing follows it
        return None


class AnchorMatcher(Matcher):
    """The reply must begin with the anchor, or with all of the kept text."""

    def __init__(self, kept: str, anchor: str, next_calls: Container[str]) -> None:
        """A reply may instead go straight to a block whose type is in `next_calls`."""
        super().__init__(kept)
        self._anchor = anchor
        self._next_calls = next_calls
        # Asked to repeat code, a model often puts it in a code block of its own.
        self._in_code = bool(open_fence(kept) or open_fence(kept[: -len(anchor)]))

    def end(self, next_block: str | None) -> str | None:
        if next_block in self._next_calls and not self._echoed:
            return ""
        return super().end(next_block)

    def _judge(self, reply: str, last: bool) -> str | None:
        reply = reply.lstrip()
        rest = self._after_any((self._anchor, self._kept), reply, last)
        undecided = self._anchor.startswith(reply)
        if rest is None and self._in_code and not undecided:
            if fence := OPENING_LINE.match(reply):
                code = reply[fence.end() :].lstrip()
                rest = self._after_any([self._anchor], code, last)
                undecided = self._anchor.startswith(code)
            else:
                undecided = bool(UNFINISHED_OPENING_LINE.fullmatch(reply))
        if rest is None and (last or not undecided):
            raise AmbiguousContinuation("the reply does not begin with the anchor")
        return rest


class PrefillMatcher(Matcher):
    """The reply should be just the remainder, after the white space that a prefill cannot hold."""

    def __init__(self, kept: str, first_block: str = "text") -> None:
        """`first_block` is the type of the block with which the prefill begins."""
        super().__init__(kept.rstrip())
        self._first_block = first_block
        self._gap = kept[len(kept.rstrip()) :]
        # A text that may repeat itself from its start looks just like a reply that starts over.
        self._distinct = (
            len(self._kept) >= ANCHOR_LENGTH
            and not occurs_earlier(anchor_of(kept), kept)
            and self._kept[: ANCHOR_LENGTH // 2] not in self._kept[1:]
        )

    def end(self, next_block: str | None) -> str | None:
        # However short, a reply that has only retraced the kept blocks may be starting over.
        if self._starts_over and (self._echoed or next_block == self._first_block):
            raise AmbiguousContinuation("the reply seems to start over")
        return super().end(next_block)

    def _judge(self, reply: str, last: bool) -> str | None:
        echo = len(os.path.commonprefix([reply.lstrip(), self._kept]))  # noqa: RUF071 (not paths)
        if echo >= min(ANCHOR_LENGTH, len(self._kept)):
            ends_in_mid_flow = self._gap or self._kept[-1].isalnum()
            whole = echo == len(self._kept) and not reply[0].isspace()
            if not (whole and self._distinct and ends_in_mid_flow):
                raise AmbiguousContinuation("the reply seems to start over")
            reply = reply[echo:]
        if not last and self._gap and not reply.strip():
            return None
        # The caller has the gap already. Where the reply's differs, the caller's stands.
        return reply[len(self._gap) :] if reply.startswith(self._gap) else reply.lstrip()
