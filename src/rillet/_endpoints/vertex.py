"""Claude on Google's Vertex AI."""

import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from .._core.spec import CallSpec
from .._core.steps import Flow, Invoke
from .._json import as_object
from .._types.errors import APIStatusError, CredentialsError, Error, Remedy, UsageError
from .._types.http import Request, Response, Secrets
from .._wire.errors import ErrorMeaning
from .base import clean_credential, variable
from .platform import Platform, PlatformEndpoint, body_version, host_label, is_installed, outage

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}


class GoogleTokens:
    """Tokens of the given credentials, or else of the application default credentials."""

    def __init__(self, credentials: Any) -> None:
        self.project: str | None = getattr(credentials, "project_id", None)
        self._given = self._credentials = credentials
        self._refused: str | None = None
        self._lock = threading.Lock()

    def current(self) -> str | None:
        """The token, if it can be used as it is. This never blocks."""
        credentials = self._credentials
        token = credentials.token if credentials and not credentials.expired else None
        return None if token == self._refused else token

    def refuse(self, token: str) -> None:
        # Of many calls that were refused together, only the first leads to a new token.
        if token == self.current():
            self._refused = token

    def fetch(self) -> str:
        """This may block. Calls that come together share one new token."""
        with self._lock:
            try:
                return self.current() or self._refresh()
            except Exception as error:  # credentials are the user's objects, and raise anything
                failed, self._credentials = self._credentials, self._given
                raise _fetch_error(error, failed) from None

    def _refresh(self) -> str:
        import google.auth
        from google.auth.transport.requests import Request

        if self._credentials is None:
            credentials, self.project = google.auth.default(scopes=[_SCOPE])
            self._credentials = credentials
        self._credentials.refresh(Request())
        self._refused = None
        if not isinstance(token := self._credentials.token, str):
            raise ValueError("the credentials gave no token")
        return token


def _fetch_error(error: Exception, credentials: Any) -> Error:
    from google.auth.exceptions import DefaultCredentialsError
    from requests import ConnectionError, Timeout

    if retryable := outage(error, ConnectionError | Timeout, "Google's tokens"):
        return retryable
    held = (getattr(credentials, name, "") for name in ("token", "refresh_token", "client_secret"))
    secrets = Secrets(value for value in held if isinstance(value, str))
    # The arguments after the first are the token server's whole response.
    said = secrets.quote(str(error.args[0] if error.args else type(error).__name__)).rstrip(".")
    if isinstance(error, DefaultCredentialsError):
        cause = f"No usable Google credentials were found ({said})."
        return CredentialsError(cause, remedy="set_google_credentials")
    cause = f"Google gave no access token ({said})."
    return CredentialsError(cause, remedy="check_google_credentials")


class VertexEndpoint(PlatformEndpoint["Vertex"]):
    provider = "gcp.vertex_ai"
    remedies: Mapping[Remedy, str] = {
        "raise_quota": r"^\d+ RESOURCE_EXHAUSTED",
        "check_region": r"^404|^\d+ FAILED_PRECONDITION",
        "check_google_credentials": "^401",
        "check_model_access": "^403",
    }

    def prepare(self, spec: CallSpec, deadline: float) -> Flow[Request]:
        platform, headers = self._platform, self._headers_for(spec)
        pinned = headers.pop("anthropic-version", None)
        if "authorization" not in headers:  # a gateway in front of Vertex may want its own
            token = platform._access_token or platform._tokens.current()
            token = token or (yield Invoke(platform._tokens.fetch, deadline))
            headers["authorization"] = f"Bearer {clean_credential(token, 'access token')}"
        if not (project := platform._project or platform._tokens.project):
            cause = "Vertex needs a project, and the credentials name none."
            raise CredentialsError(cause, remedy="set_vertex_project")
        version = {"anthropic_version": body_version(spec, pinned, "vertex-2023-10-16")}
        if spec.operation == "count_tokens":
            action, body = "count-tokens:rawPredict", spec.body.changed(version)
        else:
            method = "streamRawPredict" if spec.streamed else "rawPredict"
            action = f"{quote(spec.model or '', safe='@:')}:{method}"
            body = spec.body.changed(version, without=["model"])
        place = f"/projects/{quote(str(project), safe=':')}/locations/{platform._region}"
        path = f"{place}/publishers/anthropic/models/{action}"
        return self._request(spec, path, headers, body.encode())

    def explain(self, meaning: ErrorMeaning, response: Response, body: object) -> ErrorMeaning:
        envelope = as_object(body[0] if body and isinstance(body, list) else body)
        stated = as_object(envelope.get("error")).get("status")
        name = meaning.type or (stated if isinstance(stated, str) else None)
        return self._with_remedy(meaning, name)

    def renew_credentials(self, request: Request, error: APIStatusError) -> bool:
        is_given = self._platform._access_token or self._headers.get("authorization")
        if error.status_code != 401 or is_given:
            return False
        self._platform._tokens.refuse(request.headers["authorization"].removeprefix("Bearer "))
        return True


class Vertex(Platform):
    """Google's Vertex AI, for `platform=`.

    Requests carry `access_token`, which is never renewed, or a token of `credentials` (else of the
    application default credentials), which is. The region comes from `region` or
    `CLOUD_ML_REGION`; the project from `project_id`, `ANTHROPIC_VERTEX_PROJECT_ID` or the
    credentials.
    """

    _endpoint_type = VertexEndpoint

    def __init__(
        self,
        *,
        region: str | None = None,
        project_id: str | None = None,
        access_token: str | None = None,
        credentials: Any = None,
        base_url: Any = None,
    ) -> None:
        if not (region := region or variable("CLOUD_ML_REGION")):
            raise UsageError("Vertex needs a region.", remedy="set_vertex_region")
        self._region = host_label(region, "The Vertex region", "us-east5")
        self._project = project_id or variable("ANTHROPIC_VERTEX_PROJECT_ID")
        host = _HOSTS.get(region, f"{region}-aiplatform.googleapis.com")
        self._base_url = base_url or variable("ANTHROPIC_VERTEX_BASE_URL") or f"https://{host}/v1"
        self._access_token = clean_credential(access_token, "access token")
        if self._access_token and not self._project:
            raise UsageError("Vertex needs a project.", remedy="set_vertex_project")
        if not (self._access_token or all(map(is_installed, ("google.auth", "requests")))):
            raise UsageError(
                'Google credentials need more packages: pip install "rillet[vertex]". '
                "A token in access_token= does not."
            )
        if credentials is not None and not hasattr(credentials, "refresh"):
            raise UsageError(
                "credentials= takes google-auth's credentials. A token goes in access_token=."
            )
        self._tokens = GoogleTokens(credentials)
        account = getattr(credentials, "service_account_email", None)
        owner = self._access_token or account or variable("GOOGLE_APPLICATION_CREDENTIALS")
        self._identity = region, self._project, owner
