"""The ways in which a response fails. The core recovers, or makes errors of them."""

from .._json import Json


class ResponseError(Exception):
    """`evidence` is the server's own text. It stays apart until credentials are taken out."""

    def __init__(self, what: str, evidence: bytes = b"") -> None:
        super().__init__(what)
        self.evidence = evidence


class IncompleteResponse(ResponseError):
    """The response stopped making sense, or stopped, before its answer was complete."""


class NotAnAPIResponse(ResponseError):
    """The body is not from a Messages API."""


class TooLarge(ResponseError):
    """An event or a message is past its limit."""


class InStreamError(ResponseError):
    """The server sent an error under HTTP 200."""

    def __init__(self, body: Json) -> None:
        super().__init__("the server reported an error")
        self.body = body


class AmbiguousContinuation(ResponseError):
    """The reply to a request to go on cannot be joined to the answer with confidence."""
