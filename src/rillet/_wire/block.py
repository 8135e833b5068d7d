"""What is known of one block while its response is read."""

from .._json import Json, dump_json
from .._types.blocks import takes_input

CALL = "call"
GROWING_FIELD = {"text": "text", "thinking": "thinking", CALL: "partial_json"}


class WireBlock:
    def __init__(self, index: int, start: Json) -> None:
        self.index = index
        self.start = start
        self.kind: str = CALL if takes_input(start) else start["type"]
        self.closed = False
        self.implied = False  # opened by us, for a delta that had no block
        self.signed = bool(start.get("signature"))
        self.high_surrogate = ""
        self.first_piece = ""
        self.started_again = False
        self.fragments: list[str] | None = [] if start["type"] == "tool_use" else None
        """A client call's input so far, to tell a repeat of it from another call."""

    def is_repeated_by(self, start: Json) -> bool:
        if self.closed and self.signed:  # more thinking would void the signature
            return False
        if self.kind not in GROWING_FIELD:
            return start == self.start
        return bool(
            start["type"] == self.start["type"]
            and start.get("id") == self.start.get("id")
            and start.get("name") in (None, "", self.start.get("name"))
        )

    @property
    def input_text(self) -> str:
        whole = self.start.get("input")
        return "".join(self.fragments or ()) or (dump_json(whole).decode() if whole else "")

    @property
    def input_may_be_whole(self) -> bool:
        """A cheap test, as some gateways start the block again before each fragment."""
        if self.fragments:
            return self.fragments[-1].rstrip()[-1:] in ("}", "")
        return bool(self.start.get("input"))
