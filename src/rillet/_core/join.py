"""Finding where a reply's text joins the text that was kept, and checking what follows the join.

A matcher is fed the reply's text. It returns `None` while it cannot tell yet, and then, once, the
text that is new. A check then sees the first of that text before the reader does. No verdict
depends on how the reply was split.

An answer may be about anything, rivers that are cut off and letters of apology included. So words
raise a doubt only as a remark that stands right at the join.
"""

import os.path
import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable

from .._wire.errors import AmbiguousContinuation

TAGS = ("<anchor>", "</anchor>")
CHECKED_LENGTH = 200

_BEGINNING_LENGTH = 24
# Lines of a table or of code often begin alike, but seldom for this long.
_LONG_BEGINNING_LENGTH = 80
# Any reply may begin with a shorter anchor by chance, as "I was cut off" begins with "I".
_TELLING_ANCHOR_LENGTH = 8
_REMARK_LENGTH = 100

APOLOGY = r"(?:oops|sorry|(?:my )?apologies|i apologi[sz]e|i(?:'m| am) sorry)\b"
_WAS_CUT = r"(?:cut[ -]off|cut short|interrupted|truncated)(?! (?:from|by)\b)"
_REMARK = re.compile(
    rf"{APOLOGY}[^\n]{{0,50}}(?:{_WAS_CUT}|interruption(?! (?:to|in|of)\b)|where i left)"
    r"|(?:(?:it )?(?:looks|seems) (?:like|that) )?my (?:last |previous )?"
    rf"(?:message|response|answer|reply) [^\n.]{{0,25}}{_WAS_CUT}"
    r"|(?:i(?:'ll| will)? |let me )continue (?:writing |with )?my (?:last|previous) "
    r"|(?:continuing|picking up|resuming) (?:from )?where (?:i|we|it) (?:left|was|were|got)",
    re.IGNORECASE,
)
# These are ordinary words too, unless they are set apart from the text before them.
_REMARK_IF_SET_APART = re.compile(
    rf"(?:(?:it )?(?:looks|seems) like )?i (?:was|got) {_WAS_CUT}|continu(?:ed|ing)\W{{0,3}}[\]):]"
    r"|here(?:'s| is) the rest[:.]|(?:sorry|apologies) (?:about|for) that\b",
    re.IGNORECASE,
)
_FIRST_WORDS = (
    "oops sorry apologies my i it let looks seems continuing continued picking resuming here"
)
_LEADS_BACK = re.compile(r"continu|resum|start (?:over|again)|(?:try|begin) again|the rest", re.I)
# A remark in any language has this shape: the sentence breaks off for a new paragraph, and goes on
# in lower case where another should begin. A full stop after a short word may be an abbreviation's.
_BREAK = re.compile(r"[ .…—-]*\n\s*\n")
_NEXT_SENTENCE = re.compile(
    r"(?:(?:[!?]|\w{4}\.)[)\]*_]*\s|[:)\]][*_]*\n)[\s.…]*(\w+)(?![\w.(=/-])"
)
# A shorter line that ends without a mark may well be a title or a greeting.
_WORDS_OF_A_SENTENCE = 5

_FENCE_LINE = re.compile(r"^[ \t]*(`{3,}+|~{3,}+)([^`\n]*)$", re.MULTILINE)
OPENING_LINE = re.compile(r"(?:`{3,}+|~{3,}+)[\w+#.-]{0,30}[ \t]*\r?\n")
UNFINISHED_OPENING_LINE = re.compile(r"[`~]{1,10}[\w+#.-]{0,30}[ \t\r]{0,10}")


def open_fence(text: str) -> str | None:
    """The marks, such as three backticks, of the code block that is open at the end of `text`."""
    fence = None
    for marks, language in _FENCE_LINE.findall(text):
        if fence is None:
            fence = marks
        elif marks.startswith(fence) and not language.strip():
            fence = None
    return fence


def reopens(fence: str, last_line: str, more: str) -> bool:
    """Whether `more`, which follows `last_line`, names a language again before `fence` closes."""
    text, marks = last_line + more, re.escape(fence)
    closing = re.search(rf"^[ \t]*{marks}{fence[0]}*\s*?\n", text, re.MULTILINE)
    end = closing.start() if closing else len(text)
    return bool(re.search(rf"{marks}\w", text[len(last_line) : end]))


class ReplyCheck:
    """This plain one waits only for text that is not blank."""

    def __init__(self) -> None:
        self.text = ""

    @property
    def says_nothing(self) -> bool:
        return not self.text or self.text.isspace()

    def feed(self, piece: str) -> bool:
        """Returns whether enough has been seen."""
        self.text += piece
        return bool(piece.strip())

    def judge(self) -> None:
        """No more text comes before the join. Raises `AmbiguousContinuation`."""

    def length_to_keep(self) -> int:
        """How much of the text so far is sound, if no more comes because of a new cut."""
        return 0


class AnchorReplyCheck(ReplyCheck):
    def __init__(self, kept: str, anchor: str) -> None:
        super().__init__()
        self._anchor = anchor.rstrip()
        self._beginning = kept.lstrip()[:_LONG_BEGINNING_LENGTH]
        self._last_line = kept[kept.rfind("\n") + 1 :]
        self._fence = open_fence(kept)
        opening = self._beginning[:_BEGINNING_LENGTH] if self._last_line else self._beginning
        self._repeats = {
            opening.rstrip(): "starts the answer over",
            self._anchor: "repeats the anchor",
        }

    def feed(self, piece: str) -> bool:
        super().feed(piece)
        return bool(piece.strip()) and len(self.text) >= CHECKED_LENGTH + len(self._anchor)

    def judge(self) -> None:
        if doubt := self._doubt():
            raise AmbiguousContinuation(f"the reply {doubt}")

    def _doubt(self) -> str | None:
        # Bounded, so that the verdict does not depend on how the reply was split.
        text = self.text[: CHECKED_LENGTH + len(self._anchor)]
        for sign, meaning in self._repeats.items():
            before, found, _ = text.partition(sign)
            is_telling = len(sign) >= _TELLING_ANCHOR_LENGTH
            leads_back = not re.search(r"\w", before) or _LEADS_BACK.search(before)
            if found and (not before.strip() or (is_telling and leads_back)):
                return meaning
        if len(self._beginning) == _LONG_BEGINNING_LENGTH and self._beginning in text:
            return "starts the answer over"
        if any(tag in text for tag in TAGS):
            return "copies a tag from the request"
        if self._fence and reopens(self._fence, self._last_line, text):
            return "opens the code block again"
        if self._breaks_off(text) and _takes_up_a_sentence(text):
            return "puts a remark in the middle of a sentence"
        # A reply that is nothing but a remark may begin with a short anchor by chance.
        whole = self._anchor + text if len(self._anchor) < _TELLING_ANCHOR_LENGTH else ""
        is_remark = (
            _REMARK.match(whole) or _REMARK_IF_SET_APART.match(whole) or self._is_remark(text)
        )
        return "talks about the cut" if is_remark else None

    def _breaks_off(self, text: str) -> bool:
        """Whether `text` leaves a sentence of prose unfinished, and begins a new paragraph."""
        line, words = self._last_line, self._last_line.split()
        is_prose = not self._fence and line[:1].isalpha() and len(words) >= _WORDS_OF_A_SENTENCE
        return is_prose and words[-1].isalpha() and words[-1].islower() and bool(_BREAK.match(text))

    def _is_remark(self, text: str) -> bool:
        gap, words = _split_gap(text)
        before = self._last_line + gap
        if re.search(r"""(?:^|\s)["'“‘«]\Z""", before):  # someone in the answer says it
            return False
        in_sentence = re.search(r"\w\s*\Z", self._last_line)
        has_capital = words[:1].isupper() and not (gap and words[:2] in ("I ", "I'"))
        is_set_apart = re.search(r"[\n(\[*_]", gap) or (in_sentence and has_capital)
        is_apology = (
            in_sentence and is_set_apart and re.match(rf"{APOLOGY}[.!]", words, re.IGNORECASE)
        )
        return bool(
            _REMARK.match(words)
            or is_apology
            or (is_set_apart and _REMARK_IF_SET_APART.match(words))
        )

    def length_to_keep(self) -> int:
        """All but what could yet have become a reason for doubt."""
        if len(self._anchor) < _TELLING_ANCHOR_LENGTH or self._doubt() or self._may_turn_doubtful():
            return 0
        signs = [*TAGS, f"{self._fence}x"] if self._fence else TAGS
        tails = (self.text[at:] for at in range(len(self.text)))
        unsure = next((tail for tail in tails if any(s.startswith(tail) for s in signs)), "")
        sound = self.text.removesuffix(unsure)
        return len(sound) if sound.strip() else 0

    def _may_turn_doubtful(self) -> bool:
        if self._breaks_off(self.text):
            return True
        gap, words = _split_gap(self.text)
        starts = (self.text[at:] for at in range(len(gap) + 1))
        if any(sign.startswith(start) for start in starts for sign in self._repeats):
            return True
        first, *more = re.split(r"\W", words.lower(), maxsplit=1)
        openers = _FIRST_WORDS.split()
        may_be_opener = first in openers if more else any(w.startswith(first) for w in openers)
        return may_be_opener and len(words) < _REMARK_LENGTH


def _takes_up_a_sentence(text: str) -> bool:
    """Whether `text` is written with capitals, and yet has a sentence that begins without one."""
    gap, words = _split_gap(text)
    is_code = "`" in text or "~~~" in gap
    starts = (word for word in _NEXT_SENTENCE.findall(words) if word.isalpha())
    return words[:1].isupper() and not is_code and any(word.islower() for word in starts)


def _split_gap(text: str) -> tuple[str, str]:
    """The spaces and marks that `text` begins with, and the rest."""
    words = re.sub(r"\A[\W_]+", "", text)
    return text[: len(text) - len(words)], words.replace("’", "'")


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
