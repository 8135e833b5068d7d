"""The target of a relayed call: the caller's own URL and headers, as they came."""

from collections.abc import Iterable
from urllib.parse import parse_qsl

from .._client.route import Route, TargetOptions, fallback_for
from .._core.context import Fallback
from .._core.spec import CallSpec
from .._core.steps import Flow
from .._secrets import Secrets
from .._targets.endpoint import PATHS, Endpoint, credentials_in
from .._types.http import Request
from .headers import OF_ENCODED_BODY, end_to_end

MESSAGES_PATH = PATHS["messages"]


class CallerTarget(Endpoint):
    def __init__(self, url: str, headers: Iterable[tuple[str, str]]) -> None:
        # Not `Endpoint`'s own set-up, which adds headers from the environment.
        self._url = url
        path, _, query = url.partition("?")
        self.base_url = path.removesuffix(MESSAGES_PATH)
        self._query = dict(parse_qsl(query))
        sent: dict[str, str] = {}
        for name, value in end_to_end(headers, OF_ENCODED_BODY):
            sent[name] = f"{sent[name]}, {value}" if name in sent else value
        self._headers = sent
        self.secrets = Secrets(credentials_in(sent, self._query))

    @property
    def signs_the_body(self) -> bool:
        """Whether the credential is good for no other body than the caller's."""
        return str(self._headers.get("authorization")).startswith("AWS4-")

    def fallbacks(self, routes: Iterable[Route]) -> list[Fallback]:
        """What a route leaves unsaid comes from the caller's request."""
        caller = TargetOptions(None, self.base_url, "", None, self._headers, self._query)
        fallbacks = [fallback_for(route, caller, self) for route in routes]
        if self.signs_the_body:  # a signature is good for nothing else
            return [fallback for fallback in fallbacks if fallback.withholds("authorization")]
        return fallbacks

    def prepare(self, spec: CallSpec, deadline: float) -> Flow[Request]:
        yield from ()
        return Request("POST", self._url, self._headers, spec.body.encode(), self.secrets)
