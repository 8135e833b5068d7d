"""Claude on Google's Vertex AI."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from .._core.spec import CallSpec
from .._core.steps import Flow, Invoke
from .._json import as_object
from .._types.errors import APIStatusError, CredentialsError, UsageError
from .._types.http import Request, Response
from .._types.remedies import Remedy
from .._wire.error_meaning import ErrorMeaning
from .endpoint import clean_credential, variable
from .google_tokens import GoogleTokens
from .platform import Platform, PlatformTarget, body_version, host_label, is_installed

_HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}
# By Google's name for an error, or else by its status.
_REMEDIES: dict[str | int | None, Remedy] = {
    "FAILED_PRECONDITION": "check_region",
    "RESOURCE_EXHAUSTED": "raise_quota",
    401: "check_google_credentials",
    403: "check_model_access",
    404: "check_region",
}


class Vertex(Platform):
    """Google's Vertex AI, for `platform=`.

    Requests carry `access_token`, which is never renewed, or a token of `credentials` (else of the
    application default credentials), which is. The region comes from `region` or
    `CLOUD_ML_REGION`; the project from `project_id`, `ANTHROPIC_VERTEX_PROJECT_ID` or the
    credentials.
    """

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
        self._base_url = base_url or variable("ANTHROPIC_VERTEX_BASE_URL")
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
        self._owner = self._access_token or account or variable("GOOGLE_APPLICATION_CREDENTIALS")

    def _target(
        self, base_url: str | None, headers: Mapping[str, Any], query: Mapping[str, Any]
    ) -> "VertexTarget":
        host = _HOSTS.get(self._region, f"{self._region}-aiplatform.googleapis.com")
        url = base_url or self._base_url or f"https://{host}/v1"
        return VertexTarget(self, url, headers, query)


class VertexTarget(PlatformTarget[Vertex]):
    name = "Vertex"
    provider = "gcp.vertex_ai"

    def _identity(self) -> Iterable[object]:
        return self._platform._region, self._platform._project, self._platform._owner

    def prepare(self, spec: CallSpec, deadline: float) -> Flow[Request]:
        platform, headers = self._platform, self._headers_for(spec)
        pinned = headers.pop("anthropic-version", None)
        if "authorization" not in headers:  # a gateway in front of Vertex may want its own
            token = platform._access_token or platform._tokens.current()
            token = token or (yield Invoke(platform._tokens.fetch, deadline))
            headers["authorization"] = f"Bearer {clean_credential(token, 'access token')}"
        if not (project := platform._project or platform._tokens.project):
            raise CredentialsError(
                "Vertex needs a project, and the credentials name none.",
                remedy="set_vertex_project",
            )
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
        remedy = _REMEDIES.get(name) or _REMEDIES.get(meaning.status)
        return meaning._replace(type=name, remedy=remedy)

    def renew_credentials(self, request: Request, error: APIStatusError) -> bool:
        is_given = self._platform._access_token or self._headers.get("authorization")
        if error.status_code != 401 or is_given:
            return False
        self._platform._tokens.refuse(request.headers["authorization"].removeprefix("Bearer "))
        return True
