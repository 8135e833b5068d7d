"""AWS credentials and signatures, by botocore. All that uses it may block."""

import logging
import threading
from typing import Any

import msgspec

from .._core.transport_failure import causes
from .._secrets import Secrets
from .._types.errors import APIConnectionError, CredentialsError, Error, UsageError
from .._types.http import Request

_signing = threading.local()


def _unless_signing(record: logging.LogRecord) -> bool:
    return not getattr(_signing, "active", False)


# At DEBUG, botocore logs all that it signs, and so the session token.
logging.getLogger("botocore.auth").addFilter(_unless_signing)


def profile_region(profile: str | None) -> str | None:
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        region: str | None = Session(profile=profile).get_config_variable("region")
    except BotoCoreError as error:
        raise UsageError(f"The AWS configuration cannot be read: {error}.") from None
    return region


class Signer:
    """Signs with the given keys, or else with what botocore's usual search finds."""

    def __init__(
        self,
        region: str,
        profile: str | None,
        access_key: str | None,
        secret_key: str | None,
        session_token: str | None,
    ) -> None:
        self._region, self._profile = region, profile
        self._given = (access_key, secret_key, session_token) if access_key else None
        self._lock = threading.Lock()
        self._credentials: Any = None
        self._access_key = access_key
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
        from botocore.credentials import Credentials

        if self._given:
            return Credentials(*self._given)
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
        self._access_key, self._renewable = keys.access_key, credentials.method != "env"
        return keys

    def _search(self) -> Any:
        from botocore.session import Session

        session = Session(profile=self._profile)
        session.set_config_variable("region", self._region)  # where a role is assumed
        return session.get_credentials()


def _fetch_error(error: Exception) -> Error:
    from botocore.exceptions import ConnectionError, HTTPClientError

    for cause in causes(error):
        if isinstance(cause, ConnectionError | HTTPClientError):
            # Its text is left out, since the URL in it may itself be the secret.
            return APIConnectionError(
                f"The service that issues AWS credentials did not answer ({type(cause).__name__}).",
                remedy="check_network",
            )
    said = Secrets([]).quote(str(error)).rstrip(".")
    return CredentialsError(
        f"AWS credentials could not be fetched ({type(error).__name__}: {said}).",
        remedy="check_aws_credentials",
    )
