"""Checking the first text after the anchor, before the reader is given any of it."""

import re

from ..._wire.errors import AmbiguousContinuation
from .fences import open_fence, reopens

TAGS = ("<anchor>", "</anchor>")
CHECKED_LENGTH = 200

_BEGINNING_LENGTH = 24
# Any reply may begin with a shorter anchor by chance, as "I was cut off" begins with "I".
_TELLING_ANCHOR_LENGTH = 8
# Our request's words. Each group is a sign of trouble only in an answer that has had none of it.
_WORDS_ABOUT_THE_CUT = (
    ("cut off", "network fault", "interruption", "interrupted", "last message"),
    ("sorry", "apolog"),
)


class ReplyCheck:
    """This plain one waits only for text that is not blank."""

    def __init__(self) -> None:
        self.text = ""

    @property
    def says_nothing(self) -> bool:
        return not self.text or self.text.isspace()

    def feed(self, piece: str) -> bool:
        """Returns whether enough has been seen. Raises `AmbiguousContinuation`."""
        self.text += piece
        return bool(piece.strip())

    def length_to_keep(self) -> int:
        """How much of the text so far is sound, if no more comes because of a new cut."""
        return 0


class AnchorReplyCheck(ReplyCheck):
    def __init__(self, kept: str, anchor: str) -> None:
        super().__init__()
        self._anchor_tells = len(anchor) >= _TELLING_ANCHOR_LENGTH
        self._fence = open_fence(kept)
        self._last_line = kept[kept.rfind("\n") + 1 :]
        self._signs = {
            kept.lstrip()[:_BEGINNING_LENGTH].rstrip(): "starts the answer over",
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
        blank_so_far = not piece.strip() and len(self.text) > CHECKED_LENGTH
        super().feed(piece)
        if blank_so_far:
            return False
        # Bounded, so that the verdict does not depend on how the reply was split.
        enough = CHECKED_LENGTH + max(map(len, self._signs))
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
        signs = [*self._signs, *[f"{self._fence}x"] * bool(self._fence)]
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
