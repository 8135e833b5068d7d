"""Finding where a continuation's text joins the text that was kept.

A matcher is fed the reply's text. It returns `None` while it must hold the text back, then,
once, what follows the joint. Its verdict does not depend on how the reply was split.
"""

import os.path
from abc import ABC, abstractmethod

from ..._wire.errors import AmbiguousContinuation

ANCHOR_LENGTH = 40
# How much chat may come before the anchor, and how far past it a second one is looked for.
_PREAMBLE_LENGTH = 200
END_TAG = "</anchor>"
"""What follows the anchor in the request. A model that copies it is echoing, not going on."""
_END_TAG_WINDOW = 2 * len(END_TAG)
_QUOTE_MARKS = "\"'`“‘«「『>*"


def anchor_of(kept: str) -> str:
    """The last 40 or so characters, from the start of a word if one is near.

    It never begins with white space, which models do not reproduce at the start of a reply.
    """
    start = max(0, len(kept.rstrip()) - ANCHOR_LENGTH)
    for at in range(start, max(-1, start - ANCHOR_LENGTH // 2), -1):
        if not kept[at].isspace() and (at == 0 or kept[at - 1].isspace()):
            return kept[at:]
    if kept[start].isspace():
        start = max(0, len(kept[:start].rstrip()) - 1)
    return kept[start:].lstrip()


def repeats_itself(kept: str) -> bool:
    """Whether the anchor occurs earlier too, so that a reply could be continuing from there."""
    return anchor_of(kept).rstrip() in kept.rstrip()[:-1]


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


class AnchorMatcher(Matcher):
    def __init__(self, kept: str) -> None:
        super().__init__(kept)
        self._anchor = anchor_of(kept)

    def _judge(self, reply: str, last: bool) -> str | None:
        rest = self._after_anchor(reply.lstrip(), last)
        if rest is None:
            return None
        opening = rest[:_END_TAG_WINDOW].lstrip()
        if opening.startswith(END_TAG):
            raise AmbiguousContinuation("the reply copies the tag after the anchor")
        undecided = len(rest) < _END_TAG_WINDOW and END_TAG.startswith(opening)
        return None if undecided and not last else rest

    def _after_anchor(self, reply: str, last: bool) -> str | None:
        for repeated in (self._anchor, self._kept):
            if reply.startswith(repeated):
                return reply[len(repeated) :]
            if last and repeated.startswith(reply) and len(reply) >= len(repeated.rstrip()):
                return ""  # only white space is missing, and nothing follows it
        if not last and self._anchor.startswith(reply):
            return None
        return self._after_preamble(reply, last)

    def _after_preamble(self, reply: str, last: bool) -> str | None:
        anchor = self._anchor
        if len(anchor) < ANCHOR_LENGTH:  # so short a text could be in a preamble by chance
            raise AmbiguousContinuation("the reply does not begin with the anchor")
        window = _PREAMBLE_LENGTH + len(anchor)
        found = reply.find(anchor, 0, window)
        if found < 0:
            if last or len(reply) >= window:
                raise AmbiguousContinuation("the reply has no anchor")
            return None
        end = found + len(anchor)
        if not last and len(reply) < end + window:
            return None
        if anchor.rstrip() in reply[found + 1 : end + window] or anchor.rstrip() in reply[:found]:
            raise AmbiguousContinuation("the reply has the anchor twice")
        if reply[found - 1] in _QUOTE_MARKS:
            raise AmbiguousContinuation("the reply quotes the anchor instead of going on from it")
        return reply[end:]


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
            and not repeats_itself(kept)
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
