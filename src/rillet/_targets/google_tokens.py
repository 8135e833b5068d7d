"""Google's access tokens, by google-auth."""

import threading
from typing import Any

from .._core.transport_failure import causes
from .._secrets import Secrets
from .._types.errors import APIConnectionError, CredentialsError, Error

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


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

    for cause in causes(error):
        if isinstance(cause, ConnectionError | Timeout) or getattr(cause, "retryable", False):
            # Its text is left out, since the URL in it may hold a secret.
            return APIConnectionError(
                f"The service that issues Google's tokens failed ({type(cause).__name__}).",
                remedy="check_network",
            )
    held = (getattr(credentials, name, "") for name in ("token", "refresh_token", "client_secret"))
    secrets = Secrets(value for value in held if isinstance(value, str))
    # The arguments after the first are the token server's whole response.
    said = secrets.quote(str(error.args[0] if error.args else type(error).__name__)).rstrip(".")
    if isinstance(error, DefaultCredentialsError):
        return CredentialsError(
            f"No usable Google credentials were found ({said}).", remedy="set_google_credentials"
        )
    return CredentialsError(
        f"Google gave no access token ({said}).", remedy="check_google_credentials"
    )
