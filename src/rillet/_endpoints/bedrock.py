"""Claude on Amazon Bedrock."""

import base64
import logging
import threading
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

from .._core.spec import CallSpec, Translator
from .._core.steps import Flow, Invoke
from .._json import Json, as_object, dump_json
from .._types.errors import APIStatusError, CredentialsError, Error, Remedy, UsageError
from .._types.http import Request, Response, Secrets
from .._wire.body import Document
from .._wire.errors import ErrorMeaning
from .._wire.eventstream import EventStreamTranslator
from .base import clean_credential, variable
from .platform import Platform, PlatformEndpoint, body_version, host_label, is_installed, outage

_signing = threading.local()


def _unless_signing(record: logging.LogRecord) -> bool:
    return not getattr(_signing, "active", False)


# At DEBUG, botocore logs all that it signs, and so the session token.
logging.getLogger("botocore.auth").addFilter(_unless_signing)


class Signer:
    """Signs with the given keys, or else with what botocore's usual search finds."""

    def __init__(self, region: str, profile: str | None, given_keys: list[str]) -> None:
        self._region, self._profile, self._given_keys = region, profile, given_keys
        self._lock = threading.Lock()
        self._credentials: Any = None
        self._access_key = ""
        self._renewable = False

    def sign(self, request: Request) -> Request:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        keys = self._current_keys()
        signed = AWSRequest(request.method, request.url, request.headers, request.body)
        _signing.active = True
        try:
            SigV4Auth(keys, "bedrock", self._region).add_auth(signed)
        finally:
            _signing.active = False
        headers = {name.lower(): value for name, value in signed.headers.items()}
        signature = headers["authorization"].rpartition("=")[2]
        used = [keys.access_key, keys.secret_key, keys.token or "", signature]
        secrets = Secrets([*request.secrets.values, *used])
        return msgspec.structs.replace(request, headers=headers, secrets=secrets)

    def refuse(self, request: Request) -> bool:
        """Search again next time. Returns whether that may find other keys."""
        # Of many calls that were refused together, only the first leads to a search.
        if f"={self._access_key}/" in request.headers["authorization"]:
            self._credentials = None
        return self._renewable

    def _current_keys(self) -> Any:
        try:
            with self._lock:
                credentials = self._credentials = self._credentials or self._search()
            # This renews temporary credentials that are about to expire.
            keys = credentials and credentials.get_frozen_credentials()
        except Exception as error:  # botocore lets KeyError, RuntimeError and others through
            self._credentials = None
            raise _fetch_error(error) from None
        if not keys:
            raise CredentialsError("No AWS credentials were found.", remedy="set_aws_credentials")
        self._access_key = keys.access_key
        self._renewable = credentials.method not in ("explicit", "env")
        return keys

    def _search(self) -> Any:
        from botocore.credentials import Credentials
        from botocore.session import Session

        if self._given_keys:
            return Credentials(*self._given_keys)
        session = Session(profile=self._profile)
        session.set_config_variable("region", self._region)  # where a role is assumed
        return session.get_credentials()


def _fetch_error(error: Exception) -> Error:
    from botocore.exceptions import ConnectionError, HTTPClientError

    said = Secrets([]).quote(str(error)).rstrip(".")
    cause = f"AWS credentials could not be fetched ({type(error).__name__}: {said})."
    refusal = CredentialsError(cause, remedy="check_aws_credentials")
    return outage(error, ConnectionError | HTTPClientError, "AWS credentials") or refusal


class BedrockEndpoint(PlatformEndpoint["Bedrock"]):
    provider = "aws.bedrock"
    takes_top_level_mark = False
    own_headers: Mapping[str, str] = {"accept": "application/json"}
    remedies: Mapping[Remedy, str] = {
        "use_inference_profile": r"^400 .*on-demand throughput",
        "check_aws_credentials": (
            r"^401|^400 (ExpiredToken|IncompleteSignature)"
            r"|^403 .*(ExpiredToken|UnrecognizedClient|signature|(security|bearer) token|API key)"
        ),
        "check_model_access": r"^403",
        "check_region": r"^404|^400 .*model identifier is invalid",
        "raise_quota": r"^400 ServiceQuotaExceeded",
    }

    def prepare(self, spec: CallSpec, deadline: float) -> Flow[Request]:
        headers = self._headers_for(spec)
        action, body = _action_and_body(spec, headers)
        path = f"/model/{quote(spec.model or '', safe=':;')}/{action}"
        if key := self._platform._api_key:
            return self._request(spec, path, headers | {"authorization": f"Bearer {key}"}, body)
        unsigned = self._request(spec, path, headers, body)
        signed: Request = yield Invoke(partial(self._platform._signer.sign, unsigned), deadline)
        return signed

    def translator(self, spec: CallSpec, response: Response) -> Translator | None:
        if spec.operation == "count_tokens":
            return _CountTranslator()
        content_type = response.headers.get("content-type", "")
        return EventStreamTranslator(content_type) if spec.streamed else None

    def explain(self, meaning: ErrorMeaning, response: Response, body: object) -> ErrorMeaning:
        stated = response.headers.get("x-amzn-errortype") or as_object(body).get("__type", "")
        # The name may have a namespace before it, and a URL after it.
        name = str(stated).partition(":")[0].rpartition("#")[2] or meaning.type
        return self._with_remedy(meaning, name)

    def renew_credentials(self, request: Request, error: APIStatusError) -> bool:
        blamed = error.remedy == "check_aws_credentials" and not self._platform._api_key
        return blamed and self._platform._signer.refuse(request)


class Bedrock(Platform):
    """Amazon Bedrock, for `platform=`.

    Requests carry `api_key` (else `AWS_BEARER_TOKEN_BEDROCK`), or are signed with AWS credentials:
    those given here, else those that botocore finds. The region comes from `aws_region`,
    `AWS_REGION`, `AWS_DEFAULT_REGION` or the profile.
    """

    _endpoint_type = BedrockEndpoint

    def __init__(
        self,
        aws_secret_key: str | None = None,
        aws_access_key: str | None = None,
        aws_region: str | None = None,
        aws_profile: str | None = None,
        aws_session_token: str | None = None,
        api_key: str | None = None,
        *,
        base_url: Any = None,
    ) -> None:
        access_key = clean_credential(aws_access_key, "AWS access key")
        secret_key = clean_credential(aws_secret_key, "AWS secret key")
        session_token = clean_credential(aws_session_token, "AWS session token")
        key = api_key or variable("AWS_BEARER_TOKEN_BEDROCK")
        self._api_key = clean_credential(key, "Bedrock API key")
        keys = list(filter(None, [access_key, secret_key, session_token]))
        if self._api_key and (keys or aws_profile):
            source = "api_key=" if api_key else "AWS_BEARER_TOKEN_BEDROCK"
            raise UsageError(f"Bedrock has both AWS credentials and a key in {source}. Drop one.")
        if keys and not (access_key and secret_key):
            raise CredentialsError("Bedrock needs aws_access_key= and aws_secret_key= together.")
        if not (self._api_key or is_installed("botocore")):
            raise UsageError(
                'Signing for Bedrock needs one more package: pip install "rillet[bedrock]". '
                "A Bedrock API key, in api_key= or AWS_BEARER_TOKEN_BEDROCK, does not."
            )
        region = _region(aws_region, aws_profile)
        domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
        default_url = f"https://bedrock-runtime.{region}.{domain}"
        self._base_url = base_url or variable("ANTHROPIC_BEDROCK_BASE_URL") or default_url
        self._signer = Signer(region, aws_profile, keys)
        found = variable("AWS_ACCESS_KEY_ID") or variable("AWS_PROFILE")
        self._identity = region, self._api_key or access_key or aws_profile or found


def _region(given: str | None, profile: str | None) -> str:
    region = given or variable("AWS_REGION") or variable("AWS_DEFAULT_REGION")
    if not region and is_installed("botocore"):
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session

        try:
            region = Session(profile=profile).get_config_variable("region")
        except BotoCoreError as error:
            raise UsageError(f"The AWS configuration cannot be read: {error}.") from None
    if not region:
        raise UsageError("Bedrock needs a region.", remedy="set_aws_region")
    return host_label(region, "The AWS region", "us-east-1")


def _action_and_body(spec: CallSpec, headers: dict[str, str]) -> tuple[str, bytes]:
    """Takes out of `headers` those that Bedrock reads from the body."""
    fields, pinned = spec.body, headers.pop("anthropic-version", None)
    added: Json = {"anthropic_version": body_version(spec, pinned, "bedrock-2023-05-31")}
    listed = fields.get("anthropic_beta", [])
    betas = [beta.strip() for beta in headers.pop("anthropic-beta", "").split(",") if beta.strip()]
    if betas and isinstance(listed, list):
        added["anthropic_beta"] = listed + [b for b in dict.fromkeys(betas) if b not in listed]
    profile = headers.pop("anthropic-user-profile-id", None)
    if spec.operation == "count_tokens":
        # Even to count, Bedrock wants a `max_tokens`, and one above the thinking budget.
        budget = as_object(fields.get("thinking")).get("budget_tokens")
        enough = max(1024, budget + 1 if isinstance(budget, int) else 0)
        added["max_tokens"] = fields.get("max_tokens", enough)
    elif profile:
        added["user_profile_id"] = fields.get("user_profile_id", profile)
    body = spec.body.changed(added, without=("model", "stream")).encode()
    if spec.operation == "count_tokens":
        return "count-tokens", b'{"input":{"invokeModel":{"body":"%s"}}}' % base64.b64encode(body)
    return "invoke-with-response-stream" if spec.streamed else "invoke", body


class _CountTranslator:
    def __init__(self) -> None:
        self._document = Document()

    def feed(self, chunk: bytes) -> Iterable[bytes]:
        self._document.feed(chunk)
        return ()

    def end(self) -> bytes:
        return dump_json({"input_tokens": self._document.finish("inputTokens", int)["inputTokens"]})
