"""The rules by which a cut answer was joined when recordings did not yet name each follow-up.

Such a recording holds only the replies. To give the answer that it gave when it was made, replay
has to accept and to turn down just the same ones.
"""

from collections import Counter

from .._core.recovery.continuation import Continuation, blocks_up_to_text, text_in
from .._core.recovery.matchers import ANCHOR_LENGTH, Matcher, anchor_of, occurs_earlier
from .._core.recovery.reply_check import TAGS, ReplyCheck
from .._types.builder import BlockBuilder
from .._wire.errors import AmbiguousContinuation

_PREAMBLE_LENGTH = 200
_END_TAG = TAGS[1]
_QUOTE_MARKS = "\"'`“‘«「『>*"


def continuation(blocks: list[BlockBuilder]) -> Continuation | None:
    """Cut calls too were asked for through the anchor."""
    text = text_in(kept := blocks_up_to_text(blocks))
    if not kept or occurs_earlier(anchor_of(text), text):
        return None
    return Continuation("anchor", len(kept), [], _PreambleMatcher(text), _AnyText(), Counter())


class _AnyText(ReplyCheck):
    def feed(self, piece: str) -> bool:
        return True


class _PreambleMatcher(Matcher):
    """The anchor could come after a short preamble."""

    def __init__(self, kept: str) -> None:
        super().__init__(kept)
        self._anchor = anchor_of(kept)

    def _judge(self, reply: str, last: bool) -> str | None:
        rest = self._after_anchor(reply.lstrip(), last)
        if rest is None:
            return None
        opening = rest[: 2 * len(_END_TAG)].lstrip()
        if opening.startswith(_END_TAG):
            raise AmbiguousContinuation("the reply copies a tag from the request")
        undecided = len(rest) < 2 * len(_END_TAG) and _END_TAG.startswith(opening)
        return None if undecided and not last else rest

    def _after_anchor(self, reply: str, last: bool) -> str | None:
        anchor = self._anchor
        if (rest := self._after_any((anchor, self._kept), reply, last)) is not None:
            return rest
        if not last and anchor.startswith(reply):
            return None
        window = _PREAMBLE_LENGTH + len(anchor)
        found = reply.find(anchor, 0, window)
        if len(anchor) < ANCHOR_LENGTH or (found < 0 and (last or len(reply) >= window)):
            raise AmbiguousContinuation("the reply does not begin with the anchor")
        end = found + len(anchor)
        if found < 0 or (not last and len(reply) < end + window):
            return None
        if anchor.rstrip() in reply[found + 1 : end + window] or anchor.rstrip() in reply[:found]:
            raise AmbiguousContinuation("the reply repeats the anchor")
        if reply[found - 1] in _QUOTE_MARKS:
            raise AmbiguousContinuation("the reply quotes the anchor")
        return reply[end:]
