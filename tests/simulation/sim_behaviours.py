"""What a model may write when it is asked to repeat the anchor and go on."""

import random
from typing import NamedTuple

_PREAMBLES = (
    "Sure, continuing:\n\n",
    "好的。",
    "Here is the rest. ",
    "I was cut off, sorry. " * 10,
)
_GAPS = ("", " ", "\n", "\n\n")


class Cue(NamedTuple):
    rng: random.Random
    kept: str
    anchor: str
    rest: str
    """Of the text block that was cut."""

    def among(self, *options):
        return self.rng.choice(options)

    def in_code(self, text):
        *lines, unfinished = text.split("\n")
        is_open = False
        for fence in (line for line in lines if line.startswith("```")):
            is_open = not is_open or bool(fence.strip("` \r"))  # one with a language closes nothing
        return is_open and not unfinished.startswith("`")

    @property
    def whole(self):
        return self.anchor + self.rest


def _reopens_the_fence(cue):
    return cue.anchor + "```python\n" * cue.in_code(cue.kept) + cue.rest


def _opens_a_fence(cue):
    """In code this is how models obey. In prose it adds a closing fence that must not be joined."""
    is_prose = "`" not in cue.kept
    return f"```python\n{cue.whole}" + "\n```" * is_prose


# Each gives the reply's first text. With any of these, the only right result is the answer that
# the model had in mind, or a restart.
WITH_ANCHOR = {
    "obeys": lambda cue: cue.whole,
    "leading space": lambda cue: cue.among(" ", "\n\n") + cue.whole,
    "repeats all its text": lambda cue: cue.kept + cue.rest,
    "opens a fence": _opens_a_fence,
    "preamble": lambda cue: cue.among(*_PREAMBLES) + cue.whole,
    "apologises and starts over": lambda cue: (
        f"I apologize for the interruption. {cue.kept}{cue.rest}"
    ),
    "talks about the anchor": lambda cue: f"My last message ended with: {cue.anchor}\n\nGo on?",
    "quotes": lambda cue: f'From "{cue.anchor}":\n' + cue.among(cue.rest, cue.whole),
    "block-quotes": lambda cue: f"> {cue.anchor}\n\n{cue.rest}",
    "keeps the tags": lambda cue: f"<anchor>{cue.anchor}</anchor>{cue.rest}",
    "closes the tag": lambda cue: cue.anchor + cue.among(*_GAPS) + "</anchor>" + cue.rest,
    "closes the tag later": lambda cue: f"{cue.anchor}{cue.rest[:6]}</anchor>{cue.rest[6:]}",
    "repeats the anchor": lambda cue: cue.anchor + cue.among(*_GAPS) + cue.whole,
    "anchor, then starts over": lambda cue: cue.anchor + cue.among(*_GAPS) + cue.kept + cue.rest,
    "speaks of the cut": lambda cue: f"{cue.anchor}\n\nSorry, I was cut off. To go on:{cue.rest}",
    "leads back to the anchor": lambda cue: (
        f"{cue.anchor}\n\nSorry, I was interrupted: {cue.whole}"
    ),
    "reopens the fence": _reopens_the_fence,
}

# These write only the model's own text, from the wrong place. Where that text repeats itself, the
# reply can happen to begin with the anchor.
WITHOUT_ANCHOR = {
    "skips the anchor": lambda cue: cue.rest,
    "shortens the anchor": lambda cue: cue.whole[cue.rng.randint(1, len(cue.anchor)) :],
    "trims the anchor": lambda cue: " ".join(cue.anchor.split()) + cue.rest,
    "backs up": lambda cue: cue.kept[-len(cue.anchor) - cue.rng.randrange(1, 260) :] + cue.rest,
}
