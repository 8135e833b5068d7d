"""The rules by which replies were joined when the older formats of recording were written.

A recording holds only the replies. To give the answer that it gave when it was made, replay has to
accept and to turn down just the same ones.
"""

import re
from collections import Counter

from .._core.continuation import Continuation, blocks_up_to_text, text_in
from .._core.join import (
    ANCHOR_LENGTH,
    TAGS,
    Matcher,
    ReplyCheck,
    anchor_of,
    occurs_earlier,
    open_fence,
    reopens,
)
from .._types.builder import BlockBuilder
from .._wire.errors import AmbiguousContinuation

_WORDS_ABOUT_THE_CUT = (
    ("cut off", "network fault", "interruption", "interrupted", "last message"),
    ("sorry", "apolog"),
)
_PREAMBLE_LENGTH = 200
_END_TAG = TAGS[1]
_QUOTE_MARKS = "\"'`“‘«「『>*"


def format_1_continuation(blocks: list[BlockBuilder]) -> Continuation | None:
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


class Format2Check(ReplyCheck):
    """A sign anywhere in the first 200 characters raised a doubt."""

    def __init__(self, kept: str, anchor: str) -> None:
        super().__init__()
        self._anchor_tells = len(anchor) >= 8
        self._fence = open_fence(kept)
        self._last_line = kept[kept.rfind("\n") + 1 :]
        self._signs = {
            kept.lstrip()[:24].rstrip(): "starts the answer over",
            anchor.rstrip(): "repeats the anchor",
            **dict.fromkeys(TAGS, "copies a tag from the request"),
        }
        lowered = kept.lower()
        self._words = [
            word
            for group in _WORDS_ABOUT_THE_CUT
            if not any(word in lowered for word in group)
            for word in group
        ]

    def feed(self, piece: str) -> bool:
        blank_so_far = not piece.strip() and len(self.text) > _PREAMBLE_LENGTH
        super().feed(piece)
        if blank_so_far:
            return False
        # Bounded, so that the verdict does not depend on how the reply was split.
        enough = _PREAMBLE_LENGTH + max(map(len, self._signs))
        text = self.text[:enough]
        for sign, meaning in self._signs.items():
            if _holds(text, sign):
                raise AmbiguousContinuation(f"the reply {meaning}")
        if any(_holds(text.lower(), word) for word in self._words):
            raise AmbiguousContinuation("the reply talks about the cut")
        if self._fence and reopens(self._fence, self._last_line, text):
            raise AmbiguousContinuation("the reply opens the code block again")
        return len(text) == enough and not self.says_nothing

    def length_to_keep(self) -> int:
        """All but an end that could have become one of the signs."""
        if not self._anchor_tells:
            return 0
        signs = [*self._signs, f"{self._fence}x"] if self._fence else self._signs
        for at in range(len(self.text)):
            tail = self.text[at:]
            begins_sign = any(sign.startswith(tail) for sign in signs)
            begins_word = any(word.startswith(tail.lower()) for word in self._words)
            if (begins_sign or begins_word) and not _inside_word(self.text, at):
                return at if self.text[:at].strip() else 0
        return 0 if self.says_nothing else len(self.text)


def _holds(text: str, sign: str) -> bool:
    """A sign counts from the start of a word only, since an anchor may be a single letter."""
    found = re.finditer(f"(?={re.escape(sign)})", text) if sign in text else ()
    return any(not _inside_word(text, match.start()) for match in found)


def _inside_word(text: str, at: int) -> bool:
    pair = text[at - 1 : at + 1] if at else ""
    return pair.isascii() and pair.isalpha() and pair[1].islower()
